"""Plays as people write them, such as `1-7 1-6`, `1-12` or `22-off`, on the host."""

import re

from .board import FIELDS, OFF, Dice
from .plays import GO, SOURCES, landings

Step = tuple[int, int]


def steps_of(action: int, dice: Dice) -> list[Step]:
    """The `(source, landing)` of each die that a play uses, the rearmost first."""
    sources = divmod(int(action), len(SOURCES))
    both = zip(sources, landings(*sources, dice), strict=True)
    return sorted((source, min(int(landing), OFF)) for source, landing in both if source)


def joined(steps: list[Step]) -> list[Step]:
    """With a chained move as one step."""
    return [(steps[0][0], steps[1][1])] if len(steps) == 2 and steps[0][1] == steps[1][0] else steps


def write(action: int, dice: Dice, *, mirrored: bool = False) -> str:
    """An action in the mover's numbering of the fields, or `mirrored` into the other player's."""

    def name(field: int) -> str:
        return "off" if field == OFF else str(OFF - field if mirrored else field)

    if action == GO:
        return "go"
    return " ".join(f"{name(a)}-{name(b)}" for a, b in joined(steps_of(action, dice))) or "pass"


def read(text: str) -> list[Step] | None:
    """The steps in `text`, with any punctuation between the fields. None if it is no play."""
    words = re.findall(r"[^\W_]+", text.lower())
    if words == ["pass"]:
        return []
    known = {str(field): field for field in range(1, OFF + 1)} | {"off": OFF}
    if len(words) not in (2, 3, 4) or not set(words) <= set(known):
        return None
    fields = [known[word] for word in words]
    # Three fields are one checker's path, so the last step starts at the last field but one.
    steps = [(fields[0], fields[1]), (fields[-2], fields[-1])][: 1 + (len(fields) > 2)]
    return sorted(steps) if all(source <= FIELDS for source, _ in steps) else None


def actions_for(steps: list[Step], dice: Dice) -> list[int]:
    """The actions, legal or not, that make these steps. An exit does not say which die it used."""
    return [a for a in range(GO) if steps in (own := steps_of(a, dice), joined(own))]
