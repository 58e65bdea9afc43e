"""A turn from the roll to the next player, and the marking of points and holes."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl.core import trees

from . import jans, plays
from .board import START, Dice, checkers_left, flip

POINTS_PER_HOLE = 12
HOLES_TO_WIN = 12


class Tally(struct.PyTreeNode):
    """One player's standing, as scalars.

    Attributes:
        bredouille: The other player has not scored since this one left zero points.
        rolls: How many were made in this setting, that is, since the board was last set up.
    """

    points: Any
    holes: Any
    bredouille: Any
    rolls: Any

    @classmethod
    def fresh(cls, holes: Any = 0) -> "Tally":
        return cls(jnp.int32(0), jnp.int32(holes), jnp.bool_(True), jnp.int32(0))


class Position(struct.PyTreeNode):
    """A game between two rolls, as the `player` (0 or 1) to move sees it."""

    board: jax.Array
    player: jax.Array
    mover: Tally
    opponent: Tally

    @classmethod
    def start(cls) -> "Position":
        return cls(jnp.asarray(START), jnp.int32(0), Tally.fresh(), Tally.fresh())

    @property
    def over(self) -> jax.Array:
        return jnp.maximum(self.mover.holes, self.opponent.holes) >= HOLES_TO_WIN

    @property
    def leader(self) -> jax.Array:
        """The player with more holes, who is the winner once the game is `over`."""
        return jnp.where(self.mover.holes > self.opponent.holes, self.player, 1 - self.player)

    def turned(self) -> "Position":
        """As the other player sees it."""
        return Position(flip(self.board), 1 - self.player, self.opponent, self.mover)


class Turn(struct.PyTreeNode):
    """A decision to be made: the dice are rolled and the mover's points are marked.

    Attributes:
        legal: The set of legal plays `[25]`.
        may_go: The roll won a hole, so the mover may go instead of playing.
        scored: The mover's points for this roll.
        owed: The opponent's points for it, which are marked after the play.
    """

    position: Position
    dice: Dice
    legal: jax.Array
    may_go: jax.Array
    scored: jax.Array
    owed: jax.Array

    @property
    def mask(self) -> jax.Array:
        return plays.as_mask(self.legal, self.may_go)

    def allows(self, action: jax.Array) -> jax.Array:
        return jnp.where(action == plays.GO, self.may_go, plays.includes(self.legal, action))


def throw(key: jax.Array) -> Dice:
    # One draw for both dice. The remainder's bias is below one in a hundred million.
    first, second = jnp.divmod((jax.random.bits(key, dtype=jnp.uint32) % 36).astype(jnp.int32), 6)
    return Dice(jnp.maximum(first, second) + 1, jnp.minimum(first, second) + 1)


def mark(scorer: Tally, other: Tally, points: jax.Array) -> tuple[Tally, Tally]:
    """Add points. Twelve make a hole, or two if the other player did not score meanwhile."""
    dozens, rest = jnp.divmod(scorer.points + points, POINTS_PER_HOLE)
    won = dozens > 0
    holes = jnp.where(won, 2 * dozens - ~scorer.bredouille, 0)
    interrupted = (points > 0) & (other.points > 0)
    return (
        scorer.replace(points=rest, holes=scorer.holes + holes, bredouille=scorer.bredouille | won),
        other.replace(
            points=jnp.where(won, 0, other.points), bredouille=other.bredouille & ~interrupted | won
        ),
    )


def begin(position: Position, dice: Dice) -> Turn:
    """Count the roll, evaluate its jans and mark the mover's points."""
    mover = position.mover.replace(rolls=position.mover.rolls + 1)
    legal = plays.legal_plays(position.board, dice)
    scored, owed = jans.points(jans.ways(position.board, dice, mover.rolls, legal), dice)
    marked, opponent = mark(mover, position.opponent, scored)
    position = position.replace(mover=marked, opponent=opponent)
    return Turn(position, dice, legal.legal, marked.holes > mover.holes, scored, owed)


def first_turn(dice: Dice) -> Turn:
    """`begin` on the starting position, where no roll scores."""
    position = Position.start()
    position = position.replace(mover=position.mover.replace(rolls=jnp.int32(1)))
    nothing = jnp.int32(0)
    return Turn(position, dice, plays.opening_plays(dice), jnp.bool_(False), nothing, nothing)


def finish(turn: Turn, action: jax.Array) -> Position:
    """Carry out a legal action. The result is in the view of whoever rolls next."""
    return trees.select(action == plays.GO, _go(turn.position), _play(turn, action))


def _go(position: Position) -> Position:
    """Only the holes are kept, and the same player rolls again."""
    mover, opponent = Tally.fresh(position.mover.holes), Tally.fresh(position.opponent.holes)
    return Position(jnp.asarray(START), position.player, mover, opponent)


def _play(turn: Turn, action: jax.Array) -> Position:
    board = plays.after_play(turn.position.board, turn.dice, action)
    opponent, mover = mark(turn.position.opponent, turn.position.mover, turn.owed)
    position = Position(board, turn.position.player, mover, opponent)
    return trees.select(checkers_left(board) == 0, _set_up_again(position), position.turned())


def _set_up_again(position: Position) -> Position:
    """After the last checker is off, the scores stand and the same player rolls again."""
    mover, opponent = (t.replace(rolls=jnp.int32(0)) for t in (position.mover, position.opponent))
    return Position(jnp.asarray(START), position.player, mover, opponent)
