"""Which plays are legal, and what they do to the board.

Action `25 a + b` plays the higher die from field a and the lower from field b, where 0 means that
the die is not played. The order of the two steps does not change the final board, so a play is
legal if either order is. A set of plays is int32 `[25]`: word a has bit b set for each play (a, b).
"""

import functools
import operator
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from .board import (
    BIG_JAN,
    BOARD,
    CORNER,
    FIELDS,
    FULL,
    HOME,
    NUMBERS,
    OFF,
    RETURN_JAN,
    SMALL_JAN,
    TALON,
    THEIR_BIG_JAN,
    THEIR_CORNER,
    Dice,
    Side,
    Word,
    bit,
    can_fill,
    checkers_left,
    covers,
    flip,
    meets,
    only_if,
    rearmost,
    size,
    span,
)

SOURCES = np.arange(FIELDS + 1, dtype=np.int32)
GO = len(SOURCES) ** 2
ACTIONS = GO + 1
UNPLAYED = bit(0)
ANY = BOARD | UNPLAYED
# `[25]`: the field from which each word of a set of plays moves the higher die.
HIGH_SOURCE = bit(SOURCES) & BOARD


class Plays(NamedTuple):
    """The legal plays `[25]`, and what all of them have in common."""

    legal: jax.Array
    exits: jax.Array
    dice_used: jax.Array
    ends_full: jax.Array


def legal_plays(board: jax.Array, dice: Dice) -> Plays:
    """The candidates whose final board is allowed, narrowed by the five duties."""
    chex.assert_shape(board, (FIELDS,))
    allowed = functools.reduce(operator.and_, conditions(board, dice).values())
    legal, due = _narrow(allowed | puissance(board, dice), duties(board, dice))
    dice_used = due["high_die"].astype(jnp.int32) + due["low_die"]
    return Plays(legal, due["last_off"], dice_used, due["full_jan"])


def conditions(board: jax.Array, dice: Dice) -> dict[str, jax.Array]:
    """The sets to which every legal play belongs, unless it takes the corner by puissance."""
    own, theirs = Side.of(board), Side.of(-board).one
    return {
        "steps": _high_die_first(own, theirs, dice) | _low_die_first(own, theirs, dice),
        "not_closed": _ends_outside(closed(board), dice),
        "own_corner": _no_lone_checker_on_corner(board, dice),
    }


def duties(board: jax.Array, dice: Dice) -> dict[str, Word]:
    """The sets to which a play must belong if any can, the most binding first."""
    own = Side.of(board)
    fills_by_puissance = only_if(_puissance_fills(own, dice), puissance(board, dice))
    return {
        "last_off": _takes_last_checker_off(board, dice),
        "high_die": only_if(SOURCES > 0, ANY),
        "low_die": BOARD,
        "full_jan": _ends_with_full_jan(own, dice) | fills_by_puissance,
        "no_excess": _has_no_excess_exit(dice),
    }


def puissance(board: jax.Array, dice: Dice) -> jax.Array:
    """Taking the own corner with a roll that would take the opponent's."""
    own = Side.of(board)
    corners_empty = (board[CORNER - 1] == 0) & (board[THEIR_CORNER - 1] == 0)
    allowed = corners_empty & own.aims_at(THEIR_CORNER, dice) & ~own.aims_at(CORNER, dice)
    return only_if(allowed & (SOURCES + dice.high == THEIR_CORNER), bit(THEIR_CORNER - dice.low))


def opening_plays(dice: Dice) -> jax.Array:
    """`legal_plays` on the starting layout, for a reset that costs next to nothing."""
    chains = only_if(SOURCES == TALON, bit(TALON + dice.high))
    chains |= only_if(TALON + dice.low == SOURCES, bit(TALON))
    short_of_corners = TALON + dice.high + dice.low < CORNER
    return only_if(SOURCES == TALON, bit(TALON)) | only_if(short_of_corners, chains)


def as_mask(plays: jax.Array, may_go: jax.Array) -> jax.Array:
    """A set of plays as bool `[626]`."""
    return by_action(meets(plays[:, None], bit(SOURCES)), jnp.asarray(may_go))


def by_action(table: jax.Array, going: jax.Array) -> jax.Array:
    """`[*B, 626]` from a value for each play `[*B, 25, 25]` and one for going `[*B]`."""
    # Flattened first, the table would be computed in a loop that XLA does not vectorise on a CPU.
    last_row = jnp.broadcast_to(going[..., None, None], (*going.shape, 1, len(SOURCES)))
    return jax.lax.collapse(jnp.concatenate([table, last_row], axis=-2), -2)[..., :ACTIONS]


def includes(plays: jax.Array, action: jax.Array) -> jax.Array:
    """Whether any integer `action` is one of `plays`."""
    high, low = jnp.divmod(action, len(SOURCES))
    return meets(only_if(high == SOURCES, plays), bit(low)).any()


def landings(high_source: Any, low_source: Any, dice: Dice) -> tuple[Any, Any]:
    """Where the two steps end. Two that would reach the opponent's corner take the own one."""
    high, low = high_source + dice.high, low_source + dice.low
    by_puissance = (high == THEIR_CORNER) * (low == THEIR_CORNER) * 1
    return high - by_puissance, low - by_puissance


def after_play(board: jax.Array, dice: Dice, action: jax.Array) -> jax.Array:
    """The board after a legal play, in the same view."""
    sources = jnp.divmod(action, len(SOURCES))
    for source, landing in zip(sources, landings(*sources, dice), strict=True):
        board += ((source > 0) & (landing == NUMBERS)).astype(jnp.int8) - (source == NUMBERS)
    return board


def closed(board: jax.Array) -> Word:
    """Where the mover may not stop: the opponent's corner, and jans that they could still fill."""
    small, big, _ = can_fill(flip(board))
    return bit(THEIR_CORNER) | only_if(small, RETURN_JAN) | only_if(big, THEIR_BIG_JAN)


def nearest_jan(own: Side) -> Word:
    """The only jan that one play could leave full. Fifteen checkers cannot nearly fill two."""
    nearly = FULL - 2
    further = jnp.where(own.filled(BIG_JAN) >= nearly, BIG_JAN, RETURN_JAN)
    return jnp.where(own.filled(SMALL_JAN) >= nearly, SMALL_JAN, further)


def steps(own: Word, theirs: Word, die: Any) -> Word:
    """The fields from which one step of `die` is allowed."""
    inside = own & ~(theirs >> die) & (BOARD >> die)
    exact = own & bit(OFF - die)
    excess = rearmost(own) & ~span(0, OFF - die)
    return inside | only_if(covers(RETURN_JAN, own), exact | excess)


def _after_high_die(own: Side, dice: Dice) -> Side:
    return own.moved(HIGH_SOURCE, (HIGH_SOURCE << dice.high) & BOARD)


def _chained_into_high_die(dice: Dice) -> Word:
    """The lower die's step that lands where the higher die's starts."""
    return (HIGH_SOURCE >> dice.low) & BOARD


def _high_die_first(own: Side, theirs: Word, dice: Dice) -> jax.Array:
    """The higher die or no step, then the lower die or no step."""
    first = meets(steps(own.one, theirs, dice.high) | UNPLAYED, bit(SOURCES))
    return only_if(first, steps(_after_high_die(own, dice).one, theirs, dice.low) | UNPLAYED)


def _low_die_first(own: Side, theirs: Word, dice: Dice) -> jax.Array:
    """The steps of the lower die after which the higher can be played from each field."""
    leaves_a_checker = only_if(meets(own.one, HIGH_SOURCE), ~(HIGH_SOURCE & own.blots))
    supplies = leaves_a_checker | _chained_into_high_die(dice)

    # An exit needs every checker on or past one field, which the first step may see to.
    landing = SOURCES + dice.high
    gate = jnp.where(landing == OFF, HOME, SOURCES)
    behind = own.one & (bit(gate) - 1)
    lone = (size(behind) == 1) & ~meets(behind, own.two)
    clears_the_way = jnp.where(behind == 0, BOARD, only_if(lone, behind & (-bit(gate) >> dice.low)))
    allows = jnp.where(landing < OFF, only_if(~meets(theirs, bit(landing)), BOARD), clears_the_way)
    return steps(own.one, theirs, dice.low) & supplies & allows


def _no_lone_checker_on_corner(board: jax.Array, dice: Dice) -> jax.Array:
    count = board[CORNER - 1].astype(jnp.int32)
    count += (SOURCES + dice.high == CORNER).astype(jnp.int32) - (SOURCES == CORNER)
    leaves, arrives = bit(CORNER), bit(CORNER - dice.low)
    lone = only_if(count == 0, arrives) | only_if(count == 2, leaves)
    return ~(lone | only_if(count == 1, ~(leaves | arrives)))


def _ends_outside(fields: Word, dice: Dice) -> jax.Array:
    """A step may land on one of `fields` only if the other step moves that checker on."""
    high_landing = HIGH_SOURCE << dice.high
    high_is_clear = jnp.where(meets(fields, high_landing), high_landing, ANY)
    return high_is_clear & (~(fields >> dice.low) | _chained_into_high_die(dice))


def _puissance_fills(own: Side, dice: Dice) -> jax.Array:
    spares = Side(own.three, own.four, 0, 0)
    return covers(own.two | bit(CORNER), BIG_JAN) & spares.aims_at(THEIR_CORNER, dice)


def _takes_last_checker_off(board: jax.Array, dice: Dice) -> jax.Array:
    left = checkers_left(board) - (SOURCES + dice.high >= OFF)
    return only_if(left == 0, ANY) | only_if(left == 1, span(OFF - dice.low, FIELDS))


def _ends_with_full_jan(own: Side, dice: Dice) -> jax.Array:
    jan, after = nearest_jan(own), _after_high_die(own, dice)
    missing = FULL - after.filled(jan)
    completes = ((jan & ~after.two) >> dice.low) & BOARD
    return (~jan | after.three) & (only_if(missing == 0, ANY) | only_if(missing == 1, completes))


def _has_no_excess_exit(dice: Dice) -> jax.Array:
    return only_if(SOURCES + dice.high <= OFF, span(0, OFF - dice.low))


def _narrow(plays: jax.Array, filters: dict[str, Word]) -> tuple[jax.Array, dict[str, jax.Array]]:
    """Apply each filter that some play meets, and say which were applied.

    Each word is filtered alone and ranked by the filters it met, so one reduction serves for all.
    """
    rank = jnp.zeros_like(plays)
    for wanted in filters.values():
        met = meets(plays, wanted)
        plays, rank = jnp.where(met, plays & wanted, plays), 2 * rank + met
    best = rank.max()
    applied = {name: meets(best, bit(place)) for place, name in enumerate(reversed(filters))}
    return only_if(rank == best, plays), applied
