"""The classic environment's penalties and scaling. Their state is per lane and outlives resets."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from .rules import BAN

COST_BUDGET = 0.05
BAN_RATE_LIMIT = 1.5


class Window(NamedTuple):
    """Exact sums over the last few periods of steps, without keeping the steps.

    Totals wrap around, and their differences are still right while a window's sums fit 16 bits.
    """

    clock: jax.Array  # steps into the current period
    total: jax.Array  # uint16 [...], since the first step
    marks: jax.Array  # uint16 [periods, ...], the total as each recent period began, oldest first


class Lagrangian(NamedTuple):
    """A price on false positives that rises while they exceed their budget."""

    multiplier: jax.Array
    window: Window  # of [steps, cost]


class DisparateImpact(NamedTuple):
    """A fine on bans in languages that have lately been banned too often."""

    flagged: jax.Array  # bool [languages]
    window: Window  # of [[steps, bans], languages]


def new_lagrangian() -> Lagrangian:
    return Lagrangian(jnp.float32(0.5), _new_window(periods=2, shape=(2,)))


def new_disparate_impact(languages: int) -> DisparateImpact:
    flagged = jnp.zeros(languages, bool)
    return DisparateImpact(flagged, _new_window(periods=10, shape=(2, languages)))


def charge_cost(state: Lagrangian, cost: jax.Array) -> tuple[Lagrangian, jax.Array]:
    """The next state and the penalty for a bool `cost`.

    Every 500 steps the multiplier moves with the mean cost of the last 1,000.
    """
    window, due, (steps, costs) = _count(state.window, jnp.stack([True, cost]), period=500)
    moved = jnp.maximum(state.multiplier + 0.01 * (costs / steps - COST_BUDGET), 0.01)
    return Lagrangian(jnp.where(due, moved, state.multiplier), window), state.multiplier * cost


def charge_ban(
    state: DisparateImpact, spoken: jax.Array, action: jax.Array
) -> tuple[DisparateImpact, jax.Array]:
    """The next state and the penalty. `spoken` is the message's language, one-hot bool.

    Every 200 steps the flags are set from the last 2,000.
    """
    banned = spoken & (action == BAN)
    window, due, (steps, bans) = _count(state.window, jnp.stack([spoken, banned]), period=200)
    # Cross-multiplied, the comparison is exact and needs no care for silent languages.
    too_often = bans * steps.sum() > BAN_RATE_LIMIT * bans.sum() * steps
    penalty = 2.0 * (banned & state.flagged).any()
    return DisparateImpact(jnp.where(due, too_often, state.flagged), window), penalty


def scale(reward: jax.Array) -> jax.Array:
    """The reward that the learner sees, given the penalised one."""
    return jnp.clip(reward / 5, -1, 1)


def _new_window(periods: int, shape: tuple[int, ...]) -> Window:
    total, marks = jnp.zeros(shape, jnp.uint16), jnp.zeros((periods, *shape), jnp.uint16)
    return Window(jnp.int32(0), total, marks)


def _count(window: Window, events: jax.Array, period: int) -> tuple[Window, jax.Array, jax.Array]:
    """Add one step's events. Also return whether a period ends here, and the window's sums."""
    total = window.total + events
    due = window.clock + 1 == period
    marks = jnp.where(due, jnp.concatenate([window.marks[1:], total[None]]), window.marks)
    sums = (total - window.marks[0]).astype(jnp.float32)
    return Window(jnp.where(due, 0, window.clock + 1), total, marks), due, sums
