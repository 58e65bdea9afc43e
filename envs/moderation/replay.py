"""Every decision of an actor on held-out threads, or among simulated users, as a table."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import trees
from jaxrl.policies.actor import Actor, Decision

from . import judging, rules
from .base import Message, Moderation
from .community import SLOTS
from .judging import Standing
from .observations import NO_HEAT
from .reactive import Reactive
from .rules import Ledger

LANES = 256


class Chat(NamedTuple):
    """Messages `[N]`, sorted by thread. Threads, and the users in each, are numbered from 0."""

    thread: np.ndarray
    user: np.ndarray
    score: np.ndarray
    language: np.ndarray  # its place in "language_id"
    embedding: np.ndarray  # [N, size], where the size may be 0

    @property
    def author(self) -> np.ndarray:
        """`[N]`: a number for each user of each thread."""
        pair = self.thread.astype(np.int64) * (self.user.max() + 1) + self.user
        return np.unique(pair, return_inverse=True)[1]


class Played(NamedTuple):
    """`[N]`. `action` is -1 where the author was muted or banned."""

    action: np.ndarray
    oracle: np.ndarray
    infractions: np.ndarray  # the author's unforgiven ones, before the action


class Scripted(Actor):
    """Takes the actions that it is handed as its noise."""

    def decide(self, carry: Any, obs: Any, mask: jax.Array | None, noise: Any) -> Decision:
        return carry, noise, jnp.zeros(len(noise))


_judge = jax.jit(judging.judge, static_argnums=0)
_idle = jax.jit(judging.idle, static_argnums=0)


def replay(
    env: Moderation, actor: Actor, chat: Chat, *, script: Any = None, patient: bool = False
) -> Played:
    """Judge each thread as a `Moderator` would, many threads at a time.

    Args:
        script: `[N]` actions for `Scripted`.
        patient: Users sit out a timeout and then post, so that only a ban stops their messages.
    """
    author, threads = chat.author, int(chat.thread[-1]) + 1
    position = np.arange(len(author)) - np.searchsorted(chat.thread, chat.thread)
    ledgers = np.zeros((author.max() + 1, len(Ledger._fields)), np.float32)
    back_at, heat = np.zeros(len(ledgers)), np.stack([NO_HEAT] * threads)
    carry = jax.tree.map(np.array, actor.initial_carry(threads))
    played = Played(*np.full((3, len(author)), -1, np.int32))

    def standing(rows: np.ndarray) -> Standing:
        return Standing(ledgers[author[rows]], *trees.take((heat, carry), chat.thread[rows]))

    by_slot = np.split(np.argsort(position, kind="stable"), np.cumsum(np.bincount(position))[:-1])
    for slot, due in enumerate(by_slot):
        slots = np.full(LANES, slot % (env.slots or 1), np.int32)
        may_post = slot >= back_at[author[due]]
        if carry is not None and env.slots:
            carry *= slot % env.slots != 0
            for rows in _lanes(due[~may_post]):
                carry[chat.thread[rows]] = _idle(env, actor, standing(rows), slots)
        for rows in _lanes(due[may_post]):
            message = Message(chat.score[rows], chat.language[rows], slots, chat.embedding[rows])
            before, noise = standing(rows), trees.take(script, rows)
            after, verdict = jax.device_get(_judge(env, actor, before, message, noise))
            ledgers[author[rows]], heat[chat.thread[rows]] = after.ledger, after.heat
            if carry is not None:
                carry[chat.thread[rows]] = after.carry
            silence = np.where(patient & np.isfinite(verdict.silence), 0, verdict.silence)
            back_at[author[rows]] = slot + 1 + silence
            played.action[rows], played.oracle[rows] = verdict.action, verdict.oracle
            played.infractions[rows] = Ledger(*before.ledger.T).effective_infractions
    return played


def _lanes(rows: np.ndarray) -> np.ndarray:
    """`[batches, LANES]`, filled up with the last row, so that one program serves any number."""
    return np.pad(rows, (0, -len(rows) % LANES), "edge").reshape(-1, LANES)


def simulate(
    env: Reactive, params: Any, actor: Actor, key: jax.Array, episodes: int
) -> tuple[Chat, np.ndarray, Played]:
    """The messages of whole episodes, their labels `[N]` and the decisions on them."""
    steps = jax.device_get(_simulate(env, params, actor, jax.random.split(key, episodes)))
    speaker, score, group, toxic, *played = (field.T for field in steps)
    posted = speaker >= 0
    thread, no_embedding = np.nonzero(posted)[0], np.zeros((posted.sum(), 0), np.float32)
    chat = Chat(thread, speaker[posted], score[posted], group[posted], no_embedding)
    return chat, toxic[posted].astype(np.int8), Played(*(field[posted] for field in played))


@functools.partial(jax.jit, static_argnums=0)
def _simulate(env: Reactive, params: Any, actor: Actor, keys: jax.Array) -> tuple[jax.Array, ...]:
    def step(now: Any, slot: jax.Array) -> tuple[Any, tuple[jax.Array, ...]]:
        carry, obs, state = now
        mask = jax.vmap(env.action_mask, (0, None))(state, params)
        carry, action, _ = actor.decide(carry, obs, mask, None)
        ledger = Ledger(*state.author.T[: len(Ledger._fields)])
        seen = state.speaker, state.score, obs["language_id"].argmax(-1), state.toxic
        played = action, jax.vmap(rules.oracle)(ledger, state.score), ledger.effective_infractions
        step_keys = jax.vmap(jax.random.fold_in, (0, None))(keys, slot)
        obs, state, *_ = jax.vmap(env.step_env, (0, 0, 0, None))(step_keys, state, action, params)
        return (carry, obs, state), (*seen, *played)

    first = actor.initial_carry(len(keys)), *jax.vmap(env.reset_env, (0, None))(keys, params)
    return jax.lax.scan(step, first, jnp.arange(SLOTS))[1]
