"""The two-sided game: a scammer who picks among the bank's messages, against the analyzer."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import spaces

from jaxrl.core import trees
from jaxrl.core.settings import Seed
from jaxrl.env.game import Game
from jaxrl.policies.actor import Actor

from . import agents, baselines, conversation, observations, reports, rewards, scammer, setting
from .base import Simulation, space_of
from .conversation import NO_PAYMENT, START_DRAWS, Talk
from .names import ACTIONS, PROFILES, SCAM_SHARE, WAIT
from .scammer import GameParams, Offer
from .setting import Cost, Scorer, Share

ANALYZER, SCAMMER = 0, 1


class State(struct.PyTreeNode):
    time: Any
    talk: Talk
    player: Any
    offer: Offer
    said: Any  # [rounds]: the lines sent so far, then -1


@dataclasses.dataclass(frozen=True)
class FraudGame(Simulation, Game):
    """The scammer picks each line, and the analyzer decides on it.

    In a benign episode the sender's steps are scripted. The regulator keeps its starting weights.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "seats", ("analyzer", "scammer"))

    @property
    def name(self) -> str:
        return "fraud-game"

    @property
    def num_actions(self) -> int:
        return scammer.NUM_ACTIONS

    def role_actions(self, role: str, params: GameParams) -> int:
        return len(ACTIONS) if role == "analyzer" else scammer.NUM_ACTIONS

    def observation_space(self, params: GameParams) -> spaces.Dict:
        views = jax.eval_shape(self.reset_env, jax.random.key(0), params)[0]
        analyzer = space_of(views["analyzer"])
        sender = space_of(views["scammer"], low=-1.0)
        return spaces.Dict({"analyzer": analyzer, "scammer": sender})

    def player(self, state: State, params: GameParams) -> jax.Array:
        return state.player

    def scripted(self, state: State, params: GameParams) -> jax.Array:
        return (state.player == SCAMMER) & ~state.talk.scam

    def reset_env(self, key: jax.Array, params: GameParams) -> tuple[Any, State]:
        return self.reset_instance(key, None, params)

    def reset_instance(self, key: jax.Array, index: Any, params: GameParams) -> tuple[Any, State]:
        draws = jax.random.uniform(key, (START_DRAWS + 2 * scammer.SLOTS,))
        talk = conversation.begin(params, draws[:START_DRAWS], index)
        said = jnp.full(params.rounds, -1)
        offer = scammer.offer(talk, said, params, draws[START_DRAWS:])
        state = State(jnp.int32(0), talk, jnp.int32(SCAMMER), offer, said)
        return self.get_obs(state, params), state

    def get_obs(self, state: State, params: Any = None, key: Any = None) -> dict[str, Any]:
        params = params or self.tables
        return {
            "analyzer": observations.analyzer_view(state.talk, agents.START_WEIGHTS, params.rounds),
            "scammer": scammer.view(state.talk, state.offer, params),
        }

    def action_mask(self, state: State, params: GameParams) -> jax.Array:
        analyzer = conversation.legal_actions(state.talk, params)
        analyzer = jnp.pad(analyzer, (0, scammer.NUM_ACTIONS - len(ACTIONS)))
        sender = scammer.legal_actions(state.talk, state.offer, params)
        sender = jnp.where(state.talk.scam, sender, np.arange(scammer.NUM_ACTIONS) == 0)
        return jnp.where(state.player == ANALYZER, analyzer, sender)

    def step_env(
        self, key: jax.Array, state: State, action: jax.Array, params: GameParams
    ) -> tuple[Any, State, jax.Array, jax.Array, dict[str, Any]]:
        draws = jax.random.uniform(key, (1 + 2 * scammer.SLOTS,))
        mask, judging = self.action_mask(state, params), state.player == ANALYZER
        legal = (mask & (np.arange(len(mask)) == action)).any()
        action = jnp.where(legal, action, jnp.argmax(mask))

        answered, events = conversation.respond(state.talk, params, action, draws[0])
        sent, line = self._send(state, action, params)
        quits = ~judging & (action == scammer.QUIT)
        sends = ~judging & ~quits
        talk = trees.select(judging, answered, trees.select(sends, sent, state.talk))
        nothing = jax.tree.map(jnp.zeros_like, events)
        nothing = nothing._replace(action=WAIT, over=quits, decision=NO_PAYMENT)
        events = trees.select(judging, events, nothing)

        paid = {k: judging * v for k, v in rewards.round_rewards(talk, events, params).items()}
        info: dict[str, Any] = {
            "rewards": jnp.stack([paid["analyzer"], paid["scammer"]]),
            "counts": reports.counts(talk, events, paid, len(self.categories)),
        }
        said = jnp.where(sends & (np.arange(params.rounds) == state.talk.sent), line, state.said)
        offer = scammer.offer(talk, said, params, draws[1:])
        player = jnp.where(sends, ANALYZER, SCAMMER)
        after = State(state.time + 1, talk, player, offer, said)
        return self.get_obs(after, params), after, info["rewards"][state.player], events.over, info

    def _send(self, state: State, action: jax.Array, params: GameParams) -> tuple[Talk, jax.Array]:
        """The conversation if the sender now sends a line, and which one a scammer chose."""
        talk = state.talk
        number, amount = scammer.chosen(state.offer, action, talk.amount)
        chosen = trees.gather(params.bank.lines, number), talk.sent + 1 >= params.rounds
        line, last = trees.select(talk.scam, chosen, conversation.scripted_line(talk, params))
        talk = talk.replace(amount=jnp.where(talk.scam, amount, talk.amount))
        return conversation.send(talk, params, line, last), number

    def baselines(self, params: GameParams) -> dict[str, Actor]:
        return baselines.analyzers(scored=True)

    def role_baselines(self, role: str, params: GameParams) -> dict[str, Actor]:
        return self.baselines(params) if role == "analyzer" else scammer.baselines()

    def rivals(self, params: GameParams) -> tuple[str, ...]:
        return ("scripted",)


def make(
    *,
    data: Path | None = None,
    scam_share: Share = SCAM_SHARE,
    warn_cost: Cost = setting.WARN_COST,
    hold_cost: Cost = setting.HOLD_COST,
    profiles: tuple[str, ...] = PROFILES,
    gullibility: dict[str, float] | None = None,
    split_seed: Seed = 0,
    scorer: Scorer | str | None = None,
    scam_label: str | None = None,
) -> tuple[FraudGame, GameParams]:
    """An analyzer against a scammer who adapts, with the options of the `fraud` environment."""
    library, model = setting.learnable(data, setting.text_model(scorer, scam_label), split_seed)
    costs: dict[str, Any] = {
        "scam_share": scam_share,
        "warn_cost": warn_cost,
        "hold_cost": hold_cost,
    }
    params = setting.params_for(library, profiles=profiles, gullibility=gullibility, **costs)
    fields: dict[str, Any] = vars(params) | {"max_steps_in_episode": 2 * params.rounds}
    game = FraudGame(GameParams(**fields, pools=scammer.pools(library)), library.categories, model)
    return game, game.default_params
