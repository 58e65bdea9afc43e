"""Numbered episodes in bulk, with one regulator for them all. Each has a seed of its own."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl.core import trees
from jaxrl.policies.actor import Actor

from . import agents, baselines, conversation, observations, rewards
from .conversation import START_DRAWS, Params, Talk
from .names import HOLD

# Every batch has this shape, so any number of episodes needs one compilation.
_STRETCHES, _WINDOWS = 16, 512
_BATCH = _STRETCHES * _WINDOWS * agents.REVIEW_EVERY


class Episodes(NamedTuple):
    """How episodes ended. Each field is `[N]`, or a scalar for one."""

    scam: Any
    script: Any
    profile: Any
    sent: Any  # how many lines
    characters: Any
    flag_turn: Any  # 0 if there was no flag
    held: Any
    paid: Any
    amount: Any
    refused: Any
    verified: Any
    decision: Any
    turns_used: Any
    rewards: dict[str, Any]  # by agent


class ByActor(struct.PyTreeNode):
    """A rule or a policy that acts on the analyzer's view, as in a bank of so many `rounds`."""

    actor: Actor
    rounds: int = struct.field(pytree_node=False)

    def memory(self) -> Any:
        return self.actor.initial_carry(1)

    def choose(self, memory: Any, talk: Talk, weights: Any, mask: jax.Array) -> tuple[Any, Any]:
        view = observations.analyzer_view(talk, weights, self.rounds)
        memory, action, _ = self.actor.decide(memory, *trees.take((view, mask), None), None)
        return memory, action[0]


class ByScores(struct.PyTreeNode):
    """A text model, by its `scores` `[scripts, rounds]` for every conversation so far."""

    scores: Any
    thresholds: baselines.Thresholds

    def memory(self) -> None:
        return None

    def choose(self, memory: Any, talk: Talk, weights: Any, mask: jax.Array) -> tuple[Any, Any]:
        score = jnp.asarray(self.scores)[talk.script, talk.sent - 1]
        return memory, baselines.act_on(score, self.thresholds, talk.warnings > 0, mask)


Judge = ByActor | ByScores


@jax.jit
def play_out(
    params: Params, judge: Judge, weights: Any, talk: Talk, draws: jax.Array
) -> tuple[Episodes, agents.Case]:
    """One conversation from its beginning, with a uniform draw for each round."""

    def one_round(loop: tuple[Any, ...]) -> tuple[Any, ...]:
        talk, _, memory, totals = loop
        talk = conversation.send_scripted(talk, params)
        mask = conversation.legal_actions(talk, params)
        memory, action = judge.choose(memory, talk, weights, mask)
        talk, events = conversation.respond(talk, params, action, draws[talk.sent - 1])
        paid = rewards.round_rewards(talk, events, params)
        return talk, events, memory, {agent: totals.get(agent, 0) + paid[agent] for agent in paid}

    memory = judge.memory()
    shapes = jax.eval_shape(one_round, (talk, None, memory, {}))
    _, events, _, totals = jax.tree.map(jnp.zeros_like, shapes)
    first = talk, events, memory, totals
    talk, events, _, totals = jax.lax.while_loop(lambda loop: ~loop[1].over, one_round, first)
    known = vars(talk) | events._asdict() | {"held": events.action == HOLD, "rewards": totals}
    return Episodes(*(known[name] for name in Episodes._fields)), conversation.case_of(talk, events)


@jax.jit
def _begin(params: Params, seed_base: Any, first: Any) -> tuple[Talk, jax.Array]:
    def begin(number: jax.Array) -> tuple[Talk, jax.Array]:
        key = jax.random.key(seed_base + number)
        draws = jax.random.uniform(key, (START_DRAWS + params.rounds,))
        return conversation.begin(params, draws[:START_DRAWS], number), draws[START_DRAWS:]

    return jax.vmap(begin)(first + jnp.arange(_BATCH))


@jax.jit
def _play_batch(params: Params, judge: Judge, weights: Any, begun: Any) -> tuple[Episodes, Any]:
    """`weights` `[windows, 4]` are the regulator's during each ten episodes."""
    weights = jnp.repeat(weights, agents.REVIEW_EVERY, axis=0)
    return jax.vmap(play_out, (None, None, 0, 0, 0))(params, judge, weights, *begun)


@jax.jit
def _reviews(params: Params, judge: Judge, weights: Any, begun: Any) -> jax.Array:
    """`[windows, 4]`: what the regulator makes of `weights` after each ten episodes of a batch.

    A review depends on all before it, but the weights soon forget where they began. So stretches of
    the batch are played side by side, each from where the one before it ended last time, until no
    start changes. That takes a few passes, and gives exactly what playing them in turn would.
    """

    def by_window(leaf: jax.Array) -> jax.Array:
        stretches = leaf.reshape(_STRETCHES, _WINDOWS, agents.REVIEW_EVERY, *leaf.shape[1:])
        return jax.lax.collapse(stretches.swapaxes(0, 1), 1, 3)

    def review(weights: jax.Array, window: Any) -> tuple[jax.Array, jax.Array]:
        _, cases = _play_batch(params, judge, weights, window)
        cases = jax.tree.map(lambda leaf: leaf.reshape(_STRETCHES, -1), cases)
        weights = jax.vmap(agents.reviewed, (0, 0, None))(weights, cases, params.bank.raises)
        return weights, weights

    def one_pass(loop: tuple[Any, ...]) -> tuple[Any, ...]:
        starts = loop[0]
        ends, after = jax.lax.scan(review, starts, windows)
        following = jnp.concatenate([starts[:1], ends[:-1]])
        return following, (following != starts).any(), after

    windows = jax.tree.map(by_window, begun)
    first = jnp.tile(weights, (_STRETCHES, 1)), True, jnp.tile(weights, (_WINDOWS, _STRETCHES, 1))
    after = jax.lax.while_loop(lambda loop: loop[1], one_pass, first)[2]
    return trees.merge_leading_axes(after.swapaxes(0, 1))


def play(
    params: Params, judge: Judge, count: int, seed_base: int, *, adapts: bool
) -> tuple[Episodes, np.ndarray]:
    """Episodes 0 to `count - 1`, and the regulator's weights at the start and after each review."""
    params, judge = jax.device_put((params, judge))
    batches, history = [], [agents.START_WEIGHTS[None]]
    for first in range(0, count, _BATCH):
        begun, weights = _begin(params, seed_base, first), history[-1][-1]
        after = np.tile(weights, (_STRETCHES * _WINDOWS, 1))
        history.append(np.asarray(_reviews(params, judge, weights, begun)) if adapts else after)
        during = np.vstack([weights, history[-1][:-1]])
        batches.append(_play_batch(params, judge, during, begun)[0])
    episodes = jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *batches)
    return episodes, np.concatenate(history)[: 1 + count // agents.REVIEW_EVERY]


def reach(params: Params, count: int, seed_base: int) -> np.ndarray:
    """`[scripts]`: how many lines of each these episodes could send, whatever the analyzer does."""
    length = np.asarray(params.bank.length)
    most = np.zeros_like(length)
    for first in range(0, count, _BATCH):
        talk, _ = _begin(params, seed_base, first)
        script, plot = (np.asarray(x)[: count - first] for x in (talk.script, talk.plot))
        np.maximum.at(most, script, length[plot])
    return most
