"""The value of the board that each of the 625 plays leads to, without making the boards."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from .board import CORNER, FIELDS, NUMBERS, THEIR_CORNER, Dice
from .plays import SOURCES

LEVELS = 4
# `[4, 1]`: the first checker on a field makes a lone one, and the second takes that back.
LONE = np.array([[1], [-1], [0], [0]], np.int32)


def gains(worth: jax.Array, counts: jax.Array, dice: Dice) -> jax.Array:
    """How much each play changes a board value that is a sum over the mover's checkers.

    Args:
        worth: `[*B, 4, 24]`, the value of the first, second, third and each further checker on a
            field. A checker that is off is worth 0.
        counts: `[*B, 24]`, the mover's checkers.
        dice: Each `[*B]`.

    Returns:
        `[*B, 25, 25]`, by the higher and the lower die's source. It is exact for every legal play.
    """

    def worth_of(nth: jax.Array) -> jax.Array:
        value = worth[..., 0, :]
        for level in range(1, LEVELS):
            value = jnp.where(nth > level, worth[..., level, :], value)
        return value

    top, below_top = worth_of(counts), worth_of(counts - 1)
    added, added_next = _with_puissance(worth_of(counts + 1)), _with_puissance(worth_of(counts + 2))
    high, low = (die[..., None] for die in dice)
    terms = (
        _ahead(added, high) - top,
        _ahead(added, low) - top,
        top - below_top,
        _ahead(added_next - added, high),
        top - added,
    )
    return _table(high[..., None], low[..., None], *(_padded(term, 1, 0) for term in terms))


def _table(
    high: jax.Array,
    low: jax.Array,
    by_high: jax.Array,
    by_low: jax.Array,
    same_source: jax.Array,
    same_landing: jax.Array,
    pause: jax.Array,
) -> jax.Array:
    """The two steps' gains `[*B, 25]` add up, with a correction where they share a field."""
    rows, columns = SOURCES[:, None], SOURCES
    # Two steps share a field only if both are played.
    apart = np.where((rows > 0) & (columns > 0), columns - rows, FIELDS)
    return (
        by_high[..., :, None]
        + by_low[..., None, :]
        + jnp.where(apart == 0, same_source[..., :, None], 0)
        + jnp.where(apart == high - low, same_landing[..., :, None], 0)
        + jnp.where(apart == high, pause[..., None, :], 0)
        + jnp.where(apart == -low, pause[..., :, None], 0)
    )


def _with_puissance(added: jax.Array) -> jax.Array:
    """Checkers that end on the opponent's corner go to the own one."""
    return jnp.where(NUMBERS == THEIR_CORNER, added[..., CORNER - 1, None], added)


def _ahead(values: jax.Array, die: jax.Array) -> jax.Array:
    """`values` `[*B, 24]` of the field `die` `[*B, 1]` further on, or 0 if that is off."""
    padded = _padded(values, 0, 6)
    shifted = (jnp.where(die == n, padded[..., n : n + FIELDS], 0) for n in range(1, 7))
    return functools.reduce(jnp.add, shifted)


def _padded(values: jax.Array, before: int, after: int) -> jax.Array:
    return jnp.pad(values, np.array([(0, 0)] * (values.ndim - 1) + [(before, after)]))
