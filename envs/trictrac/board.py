"""The board, and sets of its fields as words of bits.

A board is int8 `[24]` in the mover's view: own checkers count positive and the opponent's negative,
and the mover travels from field 1 to field 24 and then off. In an int32 word, bit f stands for
field f, so that a shift moves every checker at once.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

FIELDS = 24
CHECKERS = 15
TALON, CORNER, THEIR_CORNER, HOME, OFF = 1, 12, 13, 19, 25
NUMBERS = np.arange(1, FIELDS + 1, dtype=np.int32)
START = np.array([CHECKERS, *[0] * (FIELDS - 2), -CHECKERS], np.int8)
# The first fields of the jans that a player can fill: the small, the big and the return jan.
JAN_STARTS = np.array([1, 7, HOME], np.int32)
FULL = 12

Word = Any


def bit(field: Any) -> Word:
    return 1 << field


def span(first: Any, last: Any) -> Word:
    """The fields from `first` to `last`, both included."""
    return (2 << last) - (1 << first)


BOARD = span(1, FIELDS)
SMALL_JAN, BIG_JAN, THEIR_BIG_JAN, RETURN_JAN = (span(first, first + 5) for first in (1, 7, 13, 19))


class Dice(NamedTuple):
    high: Any
    low: Any

    @property
    def double(self) -> Any:
        return self.high == self.low


class Side(NamedTuple):
    """The fields on which a player has at least one, two, three and four checkers."""

    one: Word
    two: Word
    three: Word
    four: Word

    @classmethod
    def of(cls, counts: jax.Array) -> "Side":
        """From a board for the mover, or from its negative for the opponent."""
        return cls(*(jnp.where(counts >= n, bit(NUMBERS), 0).sum() for n in (1, 2, 3, 4)))

    @property
    def blots(self) -> Word:
        return self.one & ~self.two

    def moved(self, source: Word, landing: Word) -> "Side":
        """After one step. The source's fourth checker is taken to be its last."""
        more, fewer = (*self[1:], 0), (BOARD, *self[:-1])
        levels = zip(self, more, fewer, strict=True)
        return Side(*(now & ~(source & ~above) | landing & below for now, above, below in levels))

    def aims_at(self, field: int, dice: Dice) -> jax.Array:
        """Whether each die could bring a checker of its own to `field`."""
        sources = bit(field - dice.high) | bit(field - dice.low)
        return covers(jnp.where(dice.double, self.two, self.one), sources)

    def filled(self, jan: Word) -> jax.Array:
        """How many of a jan's 12 places, two to a field, are taken."""
        return size(self.one & jan) + size(self.two & jan)


def only_if(condition: Any, fields: Word) -> Word:
    return jnp.where(condition, fields, 0)


def meets(fields: Word, others: Word) -> jax.Array:
    return (fields & others) != 0


def covers(fields: Word, others: Word) -> jax.Array:
    return (fields & others) == others


def size(fields: Word) -> jax.Array:
    return jax.lax.population_count(fields)


def rearmost(fields: Word) -> Word:
    return fields & -fields


def flip(board: Any) -> Any:
    """The board as the other player sees it."""
    return -board[..., ::-1]


def checkers_left(board: jax.Array) -> jax.Array:
    return jnp.maximum(board, 0).sum(dtype=jnp.int32)


def can_fill(board: jax.Array) -> jax.Array:
    """bool `[3]`: whether the mover still has the checkers behind to fill each jan."""
    nth = np.arange(1, 7)
    reach = (JAN_STARTS[:, None] + nth - 1)[..., None] >= NUMBERS
    behind = jnp.where(reach, jnp.maximum(board, 0), 0).sum(axis=-1, dtype=jnp.int32)
    return (behind >= 2 * nth).all(axis=-1)
