"""What the player to move sees: one float32 vector, with every part in about [0, 1]."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from . import jans
from .board import (
    FIELDS,
    FULL,
    JAN_STARTS,
    NUMBERS,
    Dice,
    Side,
    bit,
    can_fill,
    flip,
    span,
)
from .turns import HOLES_TO_WIN, POINTS_PER_HOLE, Tally, Turn

LAYOUT = {
    "own_checkers": (4, FIELDS),
    "their_checkers": (4, FIELDS),
    "exposure": (FIELDS,),
    "dice": (2, 6),
    "own_jans": (3, 3),
    "their_jans": (3, 3),
    "tallies": (2, 4),
    "turn": (2,),
}
_ENDS = list(itertools.accumulate(map(math.prod, LAYOUT.values())))
SIZE = _ENDS[-1]
FACES = np.arange(1, 7, dtype=np.int32)
# `exposure` is divided by this, so that 1 stands for 4 points a roll.
EXPOSURE_UNIT = 4 * 36
_PILE_UNIT = 4
# No value is further from 0, whatever a roll scores.
BOUND = 16.0

_ROLLS = Dice(*(FACES[side][:, None] for side in np.tril_indices(6)))


def observe(turn: Turn) -> jax.Array:
    """float32 `[SIZE]`, as LAYOUT lists it. docs/trictrac.md describes each part."""
    position, board = turn.position, turn.position.board
    parts = {
        "own_checkers": _checkers(board),
        "their_checkers": _checkers(-board),
        "exposure": exposure(board) / EXPOSURE_UNIT,
        "dice": jnp.stack(turn.dice)[:, None] == FACES,
        "own_jans": _jans(board),
        "their_jans": _jans(flip(board)),
        "tallies": jnp.stack([*_tally(position.mover), *_tally(position.opponent)]),
        "turn": jnp.stack([turn.may_go, turn.owed / POINTS_PER_HOLE]),
    }
    return jnp.concatenate([parts[name].astype(jnp.float32).ravel() for name in LAYOUT])


def part(obs: Any, name: str) -> Any:
    """One part of observations `[*B, SIZE]`, in its shape from LAYOUT."""
    end, shape = _ENDS[list(LAYOUT).index(name)], LAYOUT[name]
    return obs[..., end - math.prod(shape) : end].reshape(*obs.shape[:-1], *shape)


def own_counts(obs: jax.Array) -> jax.Array:
    """The mover's checkers on each field, int32 `[*B, 24]`."""
    one, two, three, pile = jnp.moveaxis(part(obs, "own_checkers"), -2, 0)
    return jnp.round(one + two + three + pile * _PILE_UNIT).astype(jnp.int32)


def dice_of(obs: jax.Array) -> Dice:
    faces = jnp.where(part(obs, "dice") > 0.5, FACES, 0).sum(axis=-1)
    return Dice(faces[..., 0], faces[..., 1])


def exposure(board: jax.Array) -> jax.Array:
    """int32 `[24]`: what a lone checker on each field would give away, summed over all 36 rolls.

    False hits count against the opponent, so the sum can be negative.
    """
    theirs = flip(board)
    reached = jans.hits(Side.of(theirs).one, Side.of(-theirs).two, _ROLLS)
    fields = NUMBERS[::-1]
    high, low, both, false = ((word >> fields) & 1 for word in reached)
    small, big = (jans.JANS[name].worth(_ROLLS) for name in ("hit_small", "hit_big"))
    worth = np.where(bit(fields) & jans.SMALL_TABLE, small, big) * np.where(_ROLLS.double, 1, 2)
    return ((high + low + both - false) * worth).sum(axis=0)


def _checkers(counts: jax.Array) -> jax.Array:
    """`[4, 24]`: at least one, two and three checkers, and how many more than three."""
    level = np.arange(4, dtype=np.int8)[:, None]
    above = jnp.maximum(counts - level, 0)
    return jnp.where(level < 3, jnp.minimum(above, 1), above / _PILE_UNIT)


def _jans(board: jax.Array) -> jax.Array:
    """`[3, 3]`: whether each jan can still be filled, how full it is, and whether wholly."""
    filled = Side.of(board).filled(span(JAN_STARTS, JAN_STARTS + 5))
    return jnp.stack([can_fill(board), filled / FULL, filled == FULL])


def _tally(tally: Tally) -> list[jax.Array]:
    rolls = jnp.minimum(tally.rolls, 4) / 4
    return [tally.points / POINTS_PER_HOLE, tally.holes / HOLES_TO_WIN, tally.bredouille, rolls]
