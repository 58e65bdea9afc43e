"""Episode totals, gathered from rollouts that cut across episodes."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.core import trees
from jaxrl.core.descent import Metrics
from jaxrl.core.transitions import Transitions
from jaxrl.env.base import Environment
from jaxrl.env.episodes import step_counts

Totals = dict[str, jax.Array]

ENDS = "episode_ends"
_listing = contextvars.ContextVar("listing", default=False)


@contextlib.contextmanager
def listing_ends(wanted: bool) -> Iterator[None]:
    """Code traced in this block gets `ends` among the metrics of `add`, under the name ENDS."""
    token = _listing.set(wanted)
    try:
        yield
    finally:
        _listing.reset(token)


def empty(env: Environment, params: Any, lanes: int) -> Totals:
    """Zero totals `[lanes, ...]` of "return", "length" and each of the environment's counts."""

    def first_counts(key: jax.Array) -> Totals:
        action = env.blank_action(params)
        outcome = env.advance(key, env.reset(key, params)[1], action, params)
        return step_counts(outcome.reward, outcome.info.get("counts"))

    shapes = jax.eval_shape(first_counts, jax.random.key(0))
    return {name: jnp.zeros((lanes, *count.shape), jnp.float32) for name, count in shapes.items()}


def add(running: Totals, steps: Transitions) -> tuple[Totals, Metrics]:
    """Add a rollout `[T, N]` to the totals `[N, ...]` of the episodes in progress.

    Returns:
        The new running totals, and metrics that the runner knows by name: how many "episodes"
        ended, the sum of their "episode_totals", and how many steps had "no_legal_action".
    """
    time = jnp.arange(len(steps.reward))[:, None]
    last_end = jnp.where(steps.done, time, -1).max(axis=0)
    counts = step_counts(steps.reward, steps.counts)

    def total(counts: Totals, kept: jax.Array) -> Totals:
        zeros = jax.tree.map(jnp.zeros_like, counts)
        return jax.tree.map(lambda count: count.sum(axis=0), trees.select(kept, counts, zeros))

    ended = jax.tree.map(jnp.add, running, total(counts, time <= last_end))
    earlier = trees.select(last_end < 0, running, jax.tree.map(jnp.zeros_like, running))
    return jax.tree.map(jnp.add, earlier, total(counts, time > last_end)), {
        "episodes": steps.done.sum(),
        "episode_totals": total(ended, last_end >= 0),
        "no_legal_action": 0 if steps.mask is None else (~steps.mask.any(axis=-1)).sum(),
        **({ENDS: ends(running, steps)} if _listing.get() else {}),
    }


def ends(running: Totals, steps: Transitions) -> Totals:
    """The "return" and "length" `[T, N]` of the episode that each step ended, or else zeros."""

    def step(so_far: Totals, now: tuple[Totals, jax.Array]) -> tuple[Totals, Totals]:
        totals, zeros = jax.tree.map(jnp.add, so_far, now[0]), jax.tree.map(jnp.zeros_like, so_far)
        return trees.select(now[1], (zeros, totals), (totals, zeros))

    counts = step_counts(steps.reward, None)
    return jax.lax.scan(step, {name: running[name] for name in counts}, (counts, steps.done))[1]
