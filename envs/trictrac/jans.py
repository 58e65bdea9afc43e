"""The jans: what a roll scores, judged on the board before the play."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .board import (
    BOARD,
    CHECKERS,
    CORNER,
    FULL,
    RETURN_JAN,
    SMALL_JAN,
    TALON,
    THEIR_CORNER,
    Dice,
    Side,
    Word,
    bit,
    covers,
    meets,
    only_if,
    size,
    span,
)
from .plays import HIGH_SOURCE, Plays, nearest_jan

SMALL_TABLE = SMALL_JAN | RETURN_JAN


class Jan(NamedTuple):
    """The points for each way of making a jan, by a simple roll and by a double."""

    title: str
    simple: int
    double: int
    to_mover: bool = True

    def worth(self, dice: Dice) -> Any:
        return self.simple + (self.double - self.simple) * dice.double


JANS = {
    "hit_small": Jan("hit in a small jan", 4, 6),
    "hit_big": Jan("hit in a big jan", 2, 4),
    "false_hit_small": Jan("false hit in a small jan", 4, 6, to_mover=False),
    "false_hit_big": Jan("false hit in a big jan", 2, 4, to_mover=False),
    "hit_corner": Jan("hit on the corner", 4, 6),
    "fill": Jan("filling a jan", 4, 6),
    "conserve": Jan("conserving a jan", 4, 6),
    "exit": Jan("first off the board", 4, 6),
    "helpless": Jan("unplayable die", 2, 2, to_mover=False),
    "six_tables": Jan("six tables", 4, 4),
    "two_tables": Jan("two tables", 4, 6),
    "contre_two_tables": Jan("contre two tables", 4, 6, to_mover=False),
    "mezeas": Jan("mezeas", 4, 6),
    "contre_mezeas": Jan("contre mezeas", 4, 6, to_mover=False),
}


class Hits(NamedTuple):
    """The fields on which a blot would be hit: by each die, by both, and falsely by both."""

    high: Word
    low: Word
    both: Word
    false: Word


def ways(board: jax.Array, dice: Dice, roll: jax.Array, plays: Plays) -> dict[str, jax.Array]:
    """In how many ways each of JANS is made by the mover's `roll`-th roll of the setting."""
    own, theirs = Side.of(board), Side.of(-board)
    their_corner_empty = ~meets(theirs.one, bit(THEIR_CORNER))
    two_tables, mezeas = _two_tables(board, own, dice), _mezeas(board, dice)
    jan = nearest_jan(own)
    full_now = own.filled(jan) == FULL
    found = {
        **_hit_ways(hits(own.one, theirs.two, dice), theirs.blots),
        "hit_corner": their_corner_empty & _reaches_their_corner(own, dice),
        "fill": only_if(plays.ends_full & ~full_now, _fill_ways(own, jan, dice, plays.legal)),
        "conserve": plays.ends_full & full_now,
        "exit": plays.exits,
        "helpless": only_if(~plays.exits, 2 - plays.dice_used),
        "six_tables": (roll == 3) & _six_tables(board, own, theirs, dice),
        "two_tables": two_tables & their_corner_empty,
        "contre_two_tables": two_tables & ~their_corner_empty,
        "mezeas": mezeas & their_corner_empty,
        "contre_mezeas": mezeas & ~their_corner_empty,
    }
    return {name: count.astype(jnp.int32) for name, count in found.items()}


def points(found: dict[str, Any], dice: Dice) -> tuple[Any, Any]:
    """What the `ways` found are worth to the mover, and to the opponent."""
    # As a reduction, this is computed once. XLA would copy a chain of sums into each of its users.
    scored = jnp.stack([found[name] * jan.worth(dice) for name, jan in JANS.items()])
    to_mover = np.array([jan.to_mover for jan in JANS.values()])
    return scored.sum(where=to_mover), scored.sum(where=~to_mover)


def hits(own: Word, walls: Word, dice: Dice) -> Hits:
    """`walls` are the fields with two or more opposing checkers, where a hit cannot pause."""
    by_both = own << (dice.high + dice.low)
    walled = (walls << dice.high) & (walls << dice.low)
    by_low = only_if(dice.high != dice.low, own << dice.low)
    return Hits(own << dice.high, by_low, by_both & ~walled, by_both & walled)


def _hit_ways(reached: Hits, blots: Word) -> dict[str, jax.Array]:
    found: dict[str, jax.Array] = {}
    for table, targets in (("small", blots & SMALL_TABLE), ("big", blots & ~SMALL_TABLE)):
        high, low, both, false = (size(fields & targets) for fields in reached)
        found |= {f"hit_{table}": high + low + both, f"false_hit_{table}": false}
    return found


def _reaches_their_corner(own: Side, dice: Dice) -> jax.Array:
    """From a held corner, whose own two checkers must stay."""
    corner = bit(CORNER)
    free = Side(own.one & (~corner | own.three), own.two & (~corner | own.four), 0, 0)
    return meets(own.two, corner) & free.aims_at(THEIR_CORNER, dice)


def _fill_ways(own: Side, jan: Word, dice: Dice, legal: jax.Array) -> jax.Array:
    """For a jan that the legal plays fill. With two checkers missing there is one way."""
    gap, spares = jan & ~own.two, own.one & ~jan | own.three
    before_high, before_low = (gap >> dice.high) & BOARD, (gap >> dice.low) & BOARD
    before_both = (before_high >> dice.low) & BOARD

    def has_play(high_source: Word, low_sources: Word) -> jax.Array:
        return meets(HIGH_SOURCE, high_source) & meets(legal, low_sources)

    by_high = has_play(before_high & spares, ~0).any()
    by_low = meets(legal, before_low & spares).any() & ~dice.double
    chained = (has_play(before_both, before_low) | has_play(before_high, before_both)).any()
    return jnp.where(own.filled(jan) == FULL - 1, by_high.astype(jnp.int32) + by_low + chained, 1)


def _six_tables(board: jax.Array, own: Side, theirs: Side, dice: Dice) -> jax.Array:
    landings = bit(TALON + dice.high) | bit(TALON + dice.low)
    spread = (board[TALON - 1] == CHECKERS - 4) & covers(own.one | landings, span(2, 7))
    return spread & ~meets(theirs.one, landings)


def _two_tables(board: jax.Array, own: Side, dice: Dice) -> jax.Array:
    """The only two checkers out of the talon could go one to each corner."""
    out = own.one & ~bit(TALON)
    one_way = out == bit(CORNER - dice.high) | bit(THEIR_CORNER - dice.low)
    other_way = out == bit(CORNER - dice.low) | bit(THEIR_CORNER - dice.high)
    return (board[TALON - 1] == CHECKERS - 2) & (one_way | other_way)


def _mezeas(board: jax.Array, dice: Dice) -> jax.Array:
    """The only two checkers out of the talon hold the corner, and a die shows 1."""
    return (board[TALON - 1] == CHECKERS - 2) & (board[CORNER - 1] == 2) & (dice.low == 1)
