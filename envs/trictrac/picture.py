"""The board as a Matplotlib picture."""

from typing import Any

import jax
from matplotlib.figure import Figure
from matplotlib.patches import Circle, FancyArrowPatch, Polygon, Rectangle

from . import notation
from .board import CORNER, FIELDS, OFF, THEIR_CORNER
from .plays import GO
from .terminal import tally_text
from .turns import Turn

WIDTH, HEIGHT, BAR = 12.5, 9.4, 0.5
PILE_HEIGHT, SPACING = 5, 0.82
WOOD, FELT, ARROW = "#6b4528", "#2f6650", "#ffc933"
POINTS = "#d8c8a0", "#a5533c"
# By seat: the name, the checker and the ink on it.
COLOURS = ("White", "#fafafa", "#1c1c1c"), ("Black", "#1c1c1c", "#fafafa")


def draw(turn: Turn, action: Any = None, axes: Any = None) -> Figure:
    """The board as the mover sees it, with arrows for `action`. A notebook shows the result.

    Args:
        turn: One game's `state.turn`.
        action: A legal action, if one is to be shown.
        axes: Where to draw, by default on a new figure.
    """
    turn = jax.device_get(turn)
    axes = axes or Figure(figsize=(6, 5.4), layout="constrained").subplots()
    _table(axes)
    position = turn.position
    seats = int(position.player), 1 - int(position.player)
    for field, count in enumerate(position.board.tolist(), 1):
        _pile(axes, field, abs(count), *COLOURS[seats[count < 0]][1:])
    names = [COLOURS[seat][0] for seat in seats]
    title = f"{names[0]} rolled {turn.dice.high}-{turn.dice.low}"
    if action is not None:
        _arrows(axes, turn, int(action))
        title += f": {notation.write(int(action), turn.dice)}"
    axes.set_title(title, fontsize=11)
    tallies = map(tally_text, names, (position.mover, position.opponent))
    axes.text(WIDTH / 2, -1.0, "\n".join(tallies), ha="center", va="top", fontsize=9)
    return axes.figure


def _place(field: int, depth: float) -> tuple[float, float]:
    """The point `depth` in from the rim on a field's axis. Both talons are on the left."""
    column = min(field, OFF - field)
    return column - 0.5 + BAR * (column > 6), depth if field <= CORNER else HEIGHT - depth


def _depth(nth: int) -> float:
    return (min(nth, PILE_HEIGHT) - 0.5) * SPACING


def _table(axes: Any) -> None:
    axes.add_patch(Rectangle((-0.3, -0.7), WIDTH + 0.6, HEIGHT + 1.4, color=WOOD))
    for left in (0, 6 + BAR):
        axes.add_patch(Rectangle((left, 0), 6, HEIGHT, color=FELT))
    for field in range(1, FIELDS + 1):
        (x, y), tip = _place(field, 0), _place(field, 3.9)
        axes.add_patch(Polygon([(x - 0.45, y), (x + 0.45, y), tip], color=POINTS[field % 2]))
        weight = "bold" if field in (CORNER, THEIR_CORNER) else "normal"
        _label(axes, _place(field, -0.37), field, color="white", weight=weight)
    axes.set(xlim=(-0.3, WIDTH + 0.3), ylim=(-2.0, HEIGHT + 0.7), aspect="equal")
    axes.set_axis_off()


def _pile(axes: Any, field: int, count: int, colour: str, ink: str) -> None:
    for nth in range(1, min(count, PILE_HEIGHT) + 1):
        centre = _place(field, _depth(nth))
        axes.add_patch(Circle(centre, SPACING / 2, facecolor=colour, edgecolor="#777777"))
    if count > PILE_HEIGHT:
        _label(axes, _place(field, _depth(count)), count, color=ink, weight="bold")


def _arrows(axes: Any, turn: Turn, action: int) -> None:
    counts = [0, *turn.position.board.tolist(), 0]
    steps = [] if action == GO else notation.joined(notation.steps_of(action, turn.dice))
    for source, landing in steps:
        start = _place(source, _depth(counts[source]))
        counts[source] -= 1
        counts[landing] += 1
        end = (-0.3, HEIGHT / 2) if landing == OFF else _place(landing, _depth(counts[landing]))
        arrow = FancyArrowPatch(start, end, arrowstyle="-|>", mutation_scale=16, shrinkA=7)
        axes.add_patch(arrow).set(color=ARROW, linewidth=2, zorder=4)


def _label(axes: Any, at: tuple[float, float], number: int, **style: str) -> None:
    axes.text(*at, str(number), ha="center", va="center", fontsize=8, **style)
