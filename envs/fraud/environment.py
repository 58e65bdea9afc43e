"""The analyzer's environment: scripted senders, and a regulator that outlives each episode."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import spaces

from jaxrl.core import trees
from jaxrl.core.settings import Seed
from jaxrl.env.base import Outcome
from jaxrl.policies.actor import Actor

from . import agents, baselines, conversation, observations, reports, rewards, setting
from .base import Simulation, space_of
from .conversation import Params, Talk
from .message_bank import encode
from .names import ACTIONS, PROFILES, SCAM_SHARE
from .observations import Observation
from .setting import Cost, Scorer, Share


class State(struct.PyTreeNode):
    time: Any
    talk: Talk
    regulator: agents.Regulator


@dataclasses.dataclass(frozen=True)
class Fraud(Simulation):
    """One step is the analyzer's decision on the latest line, and all that follows from it.

    Each lane has its own regulator. Evaluation starts every episode afresh, which freezes it.
    """

    adapts: bool

    @property
    def name(self) -> str:
        return "fraud-classic" if self.tables.classic else "fraud"

    @property
    def num_actions(self) -> int:
        return len(ACTIONS)

    def observation_space(self, params: Params) -> spaces.Dict:
        return space_of(jax.eval_shape(self.reset_env, jax.random.key(0), params)[0])

    def reset_env(self, key: jax.Array, params: Params) -> tuple[Observation, State]:
        return self.reset_instance(key, None, params)

    def reset_instance(self, key: jax.Array, index: Any, params: Params) -> tuple[Any, State]:
        draws = jax.random.uniform(key, (conversation.START_DRAWS,))
        talk = conversation.send_scripted(conversation.begin(params, draws, index), params)
        state = State(jnp.int32(0), talk, jax.tree.map(jnp.asarray, agents.new_regulator()))
        return self.get_obs(state, params), state

    def get_obs(self, state: State, params: Any = None, key: Any = None) -> Observation:
        rounds = (params or self.tables).rounds
        return observations.analyzer_view(state.talk, state.regulator.weights, rounds)

    def action_mask(self, state: State, params: Params) -> jax.Array:
        return conversation.legal_actions(state.talk, params)

    def step_env(
        self, key: jax.Array, state: State, action: jax.Array, params: Params
    ) -> tuple[Observation, State, jax.Array, jax.Array, dict[str, Any]]:
        talk, events = conversation.respond(state.talk, params, action, jax.random.uniform(key))
        paid = rewards.round_rewards(talk, events, params)
        info = {"counts": reports.counts(talk, events, paid, len(self.categories))}
        regulator = state.regulator
        if self.adapts:
            case = conversation.case_of(talk, events)
            filed = agents.with_case(regulator, case, params.bank.raises)
            regulator = trees.select(events.over, filed, regulator)
        talk = trees.select(events.over, talk, conversation.send_scripted(talk, params))
        state = State(state.time + 1, talk, regulator)
        return self.get_obs(state, params), state, paid["analyzer"], events.over, info

    def carry_over(self, ended: State, fresh: State) -> State:
        return fresh.replace(regulator=ended.regulator)

    def restart_if_done(self, outcome: Outcome, fresh: tuple[Any, Any]) -> tuple[Any, Any]:
        """The first observation was made with a new regulator, so show it the one carried over."""
        view = observations.regulated(fresh[0], outcome.state.regulator.weights)
        return super().restart_if_done(outcome, (view, fresh[1]))

    def baselines(self, params: Params) -> dict[str, Actor]:
        return baselines.analyzers(scored=self.scorer is not None)


def make(
    *,
    data: Path | None = None,
    scam_share: Share = SCAM_SHARE,
    warn_cost: Cost = setting.WARN_COST,
    hold_cost: Cost = setting.HOLD_COST,
    profiles: tuple[str, ...] = PROFILES,
    gullibility: dict[str, float] | None = None,
    regulator: bool = True,
    split_seed: Seed = 0,
    scorer: Scorer | str | None = None,
    scam_label: str | None = None,
) -> tuple[Fraud, Params]:
    """Spotting payment scams among benign conversations, before the victim pays.

    Args:
        data: A template file, a folder of them, or a table of labelled messages.
        scam_share: The share of conversations that are scams.
        warn_cost: What a needless warning costs, in rupees.
        hold_cost: What a needless hold costs.
        profiles: The victims' profiles, which take turns.
        gullibility: For the profiles that are to differ from the usual.
        regulator: Whether the regulator adapts.
        split_seed: Fixes which scripts are held out.
        scorer: A text model, which is given each message alone: a function, a detector's file or
            a Hugging Face classifier. By default a detector is fitted to the training scripts.
        scam_label: The classifier's label for a scam, if its name does not say.
    """
    library, model = setting.learnable(data, setting.text_model(scorer, scam_label), split_seed)
    params = setting.params_for(
        library,
        profiles=profiles,
        gullibility=gullibility,
        scam_share=scam_share,
        warn_cost=warn_cost,
        hold_cost=hold_cost,
    )
    env = Fraud(params, library.categories, model, regulator)
    return env, env.default_params


def make_classic(
    *,
    data: Path | None = None,
    profiles: tuple[str, ...] = PROFILES,
    gullibility: dict[str, float] | None = None,
    consultation: bool = False,
) -> tuple[Fraud, Params]:
    """Chakravyuh's simulation, faults included: every episode is a scam, and flags do nothing.

    Args:
        data: As for `make`. Only its scams are played, and none is held out.
        profiles: As for `make`.
        gullibility: As for `make`.
        consultation: Whether the bank blends the rules' score into its risk.
    """
    library = encode(setting.playable(data, classic=True), classic=True)
    params = setting.params_for(
        library,
        split="all",
        profiles=profiles,
        gullibility=gullibility,
        classic=True,
        consults=consultation,
    )
    env = Fraud(params, library.categories, None, adapts=False)
    return env, env.default_params
