"""A game in the terminal. Everything is shown in the human's numbering of the fields."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxrl.policies.actor import Actor

from . import jans, notation, observations, plays, refusals, turns
from .board import START, Dice
from .turns import Position, Tally, Turn

PILE_HEIGHT = 4
HELP = """\
You are X, and move from 1 to 24 and then off. The first to 12 holes wins.
  1-7 1-6   two steps            1-12    one checker with both dice    22-off   an exit
  go        after winning a hole: start a new setting. Any play holds instead.
  moves     the legal plays      hint    your opponent's choice        quit"""


def board_text(board: Any) -> str:
    """The mover's checkers as X and the opponent's as O. A tall pile ends in its count."""

    def cell(count: int, height: int) -> str:
        if height == PILE_HEIGHT < abs(count):
            return str(abs(count))
        return "XO"[count < 0] if abs(count) >= height else ".  "[height > 1]

    def line(cells: list[str], edge: str = "|") -> str:
        halves = ("".join(f"{cell:>3} " for cell in half) for half in (cells[:6], cells[6:]))
        return edge + edge.join(halves) + edge

    def side(fields: range) -> list[str]:
        counts, heights = [int(board[field - 1]) for field in fields], range(1, PILE_HEIGHT + 1)
        piles = [line([cell(count, height) for count in counts]) for height in heights]
        return [line([*map(str, fields)], " ").rstrip(), f"+{'-' * 24}+{'-' * 24}+", *piles]

    return "\n".join([*side(range(24, 12, -1)), line([""] * 12), *side(range(1, 13))[::-1]])


def tally_text(name: str, tally: Tally) -> str:
    flag = ", bredouille" if tally.bredouille and tally.points else ""
    return f"{name}: {_count(tally.holes, 'hole')}, {_count(tally.points, 'point')}{flag}"


def play(
    opponent: Actor,
    *,
    seat: int,
    seed: int,
    ask: Callable[[str], str] = input,
    say: Callable[[str], None] = print,
) -> int | None:
    """Play one game with a human in `seat`. Returns the winner's seat, or None if they quit."""
    say(HELP)
    position, memory = jax.device_get((Position.start(), opponent.initial_carry(1)))
    for number in itertools.count():
        rolled = _roll(opponent, memory, position, np.uint32(seed), number)
        turn, ways, suggestion, later = jax.device_get(rolled)
        mine = position.player == seat
        memory = memory if mine else later
        names = ("you", "your opponent") if mine else ("your opponent", "you")
        say(f"\n{_standing(position, seat)}\n" if mine else "")
        say(_roll_text(turn.dice, ways, names) + _holes_text(position, turn.position, seat))
        position = turn.position
        if not position.over:
            action = _ask(turn, suggestion, ask, say) if mine else suggestion
            if action is None:
                return None
            before, position = position, jax.device_get(_finish(turn, np.int32(action)))
            say(_play_text(turn, action, position, mine) + _holes_text(before, position, seat))
        if position.over:
            break
    verdict = "You win." if position.leader == seat else "Your opponent wins."
    say(f"\n{_standing(position, seat)}\n{verdict}")
    return int(position.leader)


@jax.jit
def _roll(opponent: Actor, memory: Any, position: Position, seed: Any, number: Any) -> Any:
    """The next turn, its jans, what `opponent` would do in it, and its memory after that."""
    dice_key, choice_key = jax.random.split(jax.random.fold_in(jax.random.key(seed), number))
    turn = turns.begin(position, turns.throw(dice_key))
    legal = plays.legal_plays(position.board, turn.dice)
    ways = jans.ways(position.board, turn.dice, turn.position.mover.rolls, legal)
    seen = observations.observe(turn)[None], turn.mask[None]
    memory, action, _ = opponent.step(memory, *seen, choice_key)
    return turn, ways, action[0], memory


_finish = jax.jit(turns.finish)
_mask = jax.jit(lambda turn: turn.mask)


def _ask(
    turn: Turn, hint: int, ask: Callable[[str], str], say: Callable[[str], None]
) -> int | None:
    """A legal action, or None to quit."""
    legal, dice = np.flatnonzero(_mask(turn)).tolist(), Dice(*map(int, turn.dice))
    if legal == [0]:
        return 0
    choices = sorted(legal, key=lambda action: notation.steps_of(action, dice))
    listed = ", ".join(dict.fromkeys(notation.write(action, dice) for action in choices))
    answers = {"moves": listed, "hint": notation.write(hint, dice), "help": HELP}
    answers["go"] = "You may go only when your own roll has just won a hole."
    while True:
        try:
            text = ask("Play to hold, or go> " if turn.may_go else "Your play> ").strip().lower()
        except EOFError:
            return None
        if text in ("quit", "q", "exit"):
            return None
        if text == "go" and turn.may_go:
            return plays.GO
        if (steps := notation.read(text)) is None:
            say(answers.get(text, f"Write a play such as {_example(legal, dice)}, or help."))
        elif found := set(notation.actions_for(steps, dice)) & set(legal):
            return min(found)
        else:
            say(f"{refusals.why_not(turn.position.board, dice, steps)}\nYou can play: {listed}")


def _example(legal: list[int], dice: Dice) -> str:
    return f"'{notation.write(legal[0], dice)}'"


def _seen_by(position: Position, seat: int) -> Position:
    return position if position.player == seat else position.turned()


def _standing(position: Position, seat: int) -> str:
    seen = _seen_by(position, seat)
    tallies = tally_text("You (X)", seen.mover), tally_text("Opponent (O)", seen.opponent)
    return "\n".join([board_text(seen.board), *tallies])


def _roll_text(dice: Dice, ways: dict[str, Any], names: tuple[str, str]) -> str:
    lines = [f"{names[0].capitalize()} rolled {dice.high}-{dice.low}."]
    for name, jan in jans.JANS.items():
        if count := ways[name]:
            points = f"{count * jan.worth(dice)} points to {names[not jan.to_mover]}"
            lines.append(f"  {jan.title}{f', {count} times' if count > 1 else ''}: {points}")
    return "\n".join(lines)


def _holes_text(before: Position, after: Position, seat: int) -> str:
    old, new = _seen_by(before, seat), _seen_by(after, seat)
    won = {
        "You win": new.mover.holes - old.mover.holes,
        "Your opponent wins": new.opponent.holes - old.opponent.holes,
    }
    return "".join(f"\n  {who} {_count(holes, 'hole')}." for who, holes in won.items() if holes)


def _play_text(turn: Turn, action: int, after: Position, mine: bool) -> str:
    who = "You" if mine else "Your opponent"
    verb = "held and played" if turn.may_go else "played"
    told = {plays.GO: "went", 0: "could play neither die"}.get(
        int(action), f"{verb} {notation.write(action, turn.dice, mirrored=not mine)}"
    )
    return f"{who} {told}." + " The board is set up again." * bool((after.board == START).all())


def _count(number: Any, noun: str) -> str:
    return f"{number} {noun}{'s' * int(number != 1)}"
