"""Why a play is not allowed, in words for the person who tried it."""

from typing import Any

import jax
import numpy as np

from . import notation, plays
from .board import CORNER, HOME, OFF, THEIR_CORNER, Dice
from .notation import Step

REASONS = {
    "not_closed": "You may pass through a jan that your opponent could still fill, but not stop.",
    "own_corner": "Your corner, 12, is taken and given up with two checkers at once.",
    "last_off": "You must take your last checker off when you can.",
    "high_die": "You must play both dice if you can, and otherwise the higher one.",
    "low_die": "You must play every die that you can.",
    "full_jan": "You must fill a jan, or keep it full, when you can.",
    "no_excess": "A die that is too high to exit exactly must be played on the board if it can be.",
}
THEIR_CORNER_REASON = (
    "You may never stop on 13, your opponent's corner. A roll that would take it takes your own "
    "instead, if both are empty and you have no direct way: write both steps to 12."
)


def why_not(board: Any, dice: Dice, steps: list[Step]) -> str:
    """For `steps` that no legal play makes. `board` is in the mover's view."""
    if reason := _missing_checker(board, steps):
        return reason
    if any(landing == THEIR_CORNER for _, landing in notation.joined(steps)):
        return THEIR_CORNER_REASON
    if not (actions := notation.actions_for(steps, dice)):
        return f"That does not fit your roll of {dice.high}-{dice.low}."
    # Of several readings of the steps, explain the one that comes nearest to being legal.
    readings = (_first_broken(board, dice, action) for action in actions)
    _, rule, action = max(readings)
    steps = notation.steps_of(action, dice)
    if _is_puissance(steps, dice):
        return REASONS[rule] if rule == "full_jan" else THEIR_CORNER_REASON
    return _bad_step(board, steps) if rule == "steps" else REASONS[rule]


def _missing_checker(board: Any, steps: list[Step]) -> str | None:
    own = [*np.maximum(board, 0).tolist(), 0]
    for source, landing in steps:
        if not own[source - 1]:
            return f"You have no checker {'left ' * int(board[source - 1] > 0)}on {source}."
        own[source - 1] -= 1
        own[landing - 1] += 1
    return None


def _is_puissance(steps: list[Step], dice: Dice) -> bool:
    return steps == [(THEIR_CORNER - die, CORNER) for die in dice]


@jax.jit
def _broken(board: jax.Array, dice: Dice, action: jax.Array) -> dict[str, jax.Array]:
    """The rules that the legal plays keep and `action` does not."""
    legal, puissance = plays.legal_plays(board, dice).legal, plays.puissance(board, dice)
    conditions = {name: kept | puissance for name, kept in plays.conditions(board, dice).items()}
    return {
        name: (legal & kept).any() & ~plays.includes(kept, action)
        for name, kept in (conditions | plays.duties(board, dice)).items()
    }


def _first_broken(board: Any, dice: Dice, action: int) -> tuple[int, str, int]:
    broken = _broken(board, dice, action)
    return next((n, rule, action) for n, rule in enumerate(("steps", *REASONS)) if broken[rule])


def _bad_step(board: Any, steps: list[Step]) -> str:
    for _, landing in steps:
        if landing < OFF and board[landing - 1] < 0:
            return f"Your opponent is on {landing}. Even one checker blocks a field."
    brought_home = sum(source < HOME <= landing for source, landing in steps)
    if np.maximum(board[: HOME - 1], 0).sum() > brought_home:
        return "No checker may leave until all of yours are on 19 to 24."
    return "A die that is too high to exit exactly takes off only your rearmost checker."
