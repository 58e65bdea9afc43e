"""Classic moderation: replay a thread, and be paid for agreeing with an escalation rule."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import spaces
from pydantic import Field

from jaxrl.core.errors import UserError
from jaxrl.env.base import Numbers
from jaxrl.policies.actor import Actor

from . import agreement, baselines, dataset, generate, observations, rules, shaping, tables
from .base import Message, Moderation, with_row
from .dataset import LANGUAGES, SPLITS, ChatLog
from .observations import Observation
from .rules import ACTIONS, BAN, Forgiveness, Ledger
from .tables import Threads

LANGUAGE_NAMES = (*LANGUAGES, "other")


class State(struct.PyTreeNode):
    """One thread in play."""

    time: jax.Array
    start: jax.Array  # the thread's first message in the tables
    position: jax.Array  # the message to judge, counted from `start`
    pending: jax.Array  # bool [longest thread], the messages not yet judged or skipped
    ledgers: jax.Array  # [users, ledger fields]
    heat: jax.Array
    false_positives: jax.Array
    lagrangian: shaping.Lagrangian
    disparate_impact: shaping.DisparateImpact


@dataclasses.dataclass(frozen=True)
class Classic(Moderation):
    """One step judges one message of a fixed thread. Banned users' messages are skipped.

    Attributes:
        longest: The most messages in a thread.
        users: The most users in a thread.
        languages: The indices into `LANGUAGE_NAMES` that occur.
    """

    forgiveness = Forgiveness.REVOKED
    muted_slots = 0
    slots = None

    longest: int
    users: int
    languages: tuple[int, ...]

    @property
    def name(self) -> str:
        return "moderation-classic"

    def observation_space(self, params: Threads) -> spaces.Dict:
        boxes = observations.unit_boxes(len(LANGUAGES))
        if size := params.embeddings.shape[1]:
            boxes["message_embedding"] = spaces.Box(-1.0, 1.0, (size,))
        return spaces.Dict(boxes)

    def num_instances(self, params: Threads) -> int:
        return int(np.asarray(params.split_size)[int(params.split)])

    def reset_env(self, key: jax.Array, params: Threads) -> tuple[Observation, State]:
        # Modulo bias is below threads / 2**32, and one draw compiles faster than `randint`'s three.
        index = jax.random.bits(key, dtype=jnp.uint32) % params.split_size[params.split].astype(
            "u4"
        )
        return self.reset_instance(key, index.astype(jnp.int32), params)

    def reset_instance(
        self, key: jax.Array, index: jax.Array, params: Threads
    ) -> tuple[Observation, State]:
        thread = params.split_start[params.split] + index
        state = State(
            time=jnp.int32(0),
            start=params.thread_start[thread],
            position=jnp.int32(0),
            pending=np.arange(self.longest) < params.thread_length[thread],
            ledgers=jnp.zeros((self.users, len(Ledger._fields)), jnp.float32),
            heat=jnp.asarray(observations.NO_HEAT),
            false_positives=jnp.int32(0),
            lagrangian=shaping.new_lagrangian(),
            disparate_impact=shaping.new_disparate_impact(len(self.languages)),
        )
        return self.get_obs(state, params), state

    def carry_over(self, ended: State, fresh: State) -> State:
        return fresh.replace(lagrangian=ended.lagrangian, disparate_impact=ended.disparate_impact)

    def get_obs(self, state: State, params: Threads, key: Any = None) -> Observation:
        row, (ledger, score) = state.start + state.position, _judged(state, params)
        embedding = params.embeddings[row % len(params.embeddings)]
        message = Message(score, params.language[row], state.position, embedding)
        return self.observe(ledger, state.heat, message)

    def observe(self, ledger: Ledger, heat: jax.Array, message: Message) -> Observation:
        language = observations.language_vector(message.language, len(LANGUAGES))
        obs = observations.classic_observation(ledger, message.score, heat, language)
        return {**obs, "message_embedding": message.embedding} if message.embedding.size else obs

    def action_mask(self, state: State, params: Threads) -> jax.Array:
        return rules.legal_actions(*_judged(state, params))

    def step_env(
        self, key: jax.Array, state: State, action: jax.Array, params: Threads
    ) -> tuple[Observation, State, jax.Array, jax.Array, dict[str, Any]]:
        ledger, score = _judged(state, params)
        spoken = params.language[state.start + state.position] == np.array(self.languages)
        raw_reward = agreement.raw_reward(ledger, score, action)
        cost = agreement.is_false_positive(score, action)
        lagrangian, price = shaping.charge_cost(state.lagrangian, cost)
        impact, fine = shaping.charge_ban(state.disparate_impact, spoken, action)
        reward = raw_reward - price - fine

        state = self._move_on(state, action, params).replace(
            false_positives=state.false_positives + cost,
            lagrangian=lagrangian,
            disparate_impact=impact,
        )
        done = ~state.pending.any()
        counts = {
            "unscaled_return": reward,
            "agreements": action == rules.oracle(ledger, score),
            "false_positives": cost,
            "false_negatives": agreement.is_false_negative(score, action),
            "episode_false_positive_rate": jnp.where(done, state.false_positives / state.time, 0),
            "actions": (spoken[:, None] & (action == np.arange(len(ACTIONS)))).ravel(),
        }
        info = {"counts": counts, "raw_reward": raw_reward}
        return self.get_obs(state, params), state, shaping.scale(reward), done, info

    def _move_on(self, state: State, action: jax.Array, params: Threads) -> State:
        """Record `action`, and go to the next message whose author is not banned."""
        ledger, score = _judged(state, params)
        author = params.user[state.start + state.position]
        authors = jax.lax.dynamic_slice_in_dim(params.user, state.start, self.longest)
        later = np.arange(self.longest) > state.position
        pending = state.pending & later & ~((authors == author) & (action == BAN))
        recorded = rules.record(ledger, score, action, self.forgiveness)
        return state.replace(
            time=state.time + 1,
            position=jnp.argmax(pending).astype(jnp.int32),
            pending=pending,
            ledgers=with_row(state.ledgers, author, recorded),
            heat=observations.add_heat(state.heat, score, action),
        )

    def baselines(self, params: Threads) -> dict[str, Actor]:
        return {
            "teacher": baselines.teacher(len(LANGUAGES)),
            "static_threshold": baselines.static_threshold(),
        }

    def metrics(self, totals: Numbers) -> dict[str, Any]:
        length, rate = totals["length"], totals["episode_false_positive_rate"]
        penalty = 5 * rate + 5 * (rate - shaping.COST_BUDGET).clip(min=0)
        figures = {
            "return": totals["return"],
            "agreement": totals["agreements"] / length,
            "false_positive_rate": totals["false_positives"] / length,
            "false_negative_rate": totals["false_negatives"] / length,
            "checkpoint_score": totals["unscaled_return"] - penalty,
        }
        for name in ("unscaled_return", "length", "false_positives", "false_negatives"):
            figures[name] = totals[name]
        for level, action in enumerate(ACTIONS):
            by_language = totals["actions"][..., level :: len(ACTIONS)]
            figures[f"actions/{action}"] = by_language.sum(-1)
            for slot, language in enumerate(self.languages):
                figures[f"actions/{action}/{LANGUAGE_NAMES[language]}"] = by_language[..., slot]
        return figures


def _judged(state: State, params: Threads) -> tuple[Ledger, jax.Array]:
    """The ledger of the current message's author, and its score."""
    message = state.start + state.position
    return Ledger(*state.ledgers[params.user[message]]), params.score[message]


def from_log(log: ChatLog, embedding_size: int = 0) -> tuple[Classic, Threads]:
    """The environment that replays `log`, and the params of its train split."""
    embeddings = generate.embeddings(embedding_size) if log.embedding is None else log.embedding
    threads = tables.threads_of(log, embeddings)
    env = Classic(
        tables=threads,
        longest=int(threads.thread_length.max()),
        users=int(log.user.max()) + 1,
        languages=tuple(np.unique(log.language).tolist()),
    )
    return env, env.default_params


def make(
    *,
    data: Path | None = None,
    threads: Annotated[int, Field(ge=3, le=1_000_000)] = 4000,
    embedding_size: Annotated[int, Field(ge=0, le=4096)] = 0,
) -> tuple[Classic, Threads]:
    """Chat moderation on fixed threads, rewarded for agreeing with an escalation rule.

    Args:
        data: A log written by `jaxrl moderation prepare`. Without it, threads are generated.
        threads: How many threads to generate.
        embedding_size: The width of a meaningless embedding to add to generated messages. A
            prepared log brings its own, if any.
    """
    if data is None:
        return from_log(generate.conversations(threads), embedding_size)
    log = dataset.load(data)
    size = 0 if log.embedding is None else log.embedding.shape[1]
    if embedding_size not in (0, size):
        raise UserError(
            f"{data} holds no embeddings of size {embedding_size}. Use --set "
            "env.embedding_size=0, or prepare the log with such an --embedding-model."
        )
    for split, name in enumerate(SPLITS):
        if split not in log.split:
            raise UserError(f"{data} has no {name} threads. Prepare a log with more threads.")
    return from_log(log)
