"""Labelled conversations as the host holds them, and their division into folds."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..text import features

Conversation = tuple[str, ...]


class Message(NamedTuple):
    """One text from the sender. What is None is worked out from the text."""

    text: str
    intent: str | None = None
    asks: bool | None = None  # for money or a secret
    cues: int | None = None
    markers: int | None = None


@dataclasses.dataclass(frozen=True)
class Script:
    """What one sender says.

    Attributes:
        messages: As a recipient would see them.
        classic: The messages of each of the original's two sender turns, if a template says what
            it would add to them.
    """

    id: str
    category: str
    scam: bool
    messages: tuple[Message, ...]
    classic: tuple[tuple[Message, ...], ...] | None = None

    def __post_init__(self) -> None:
        if not self.category.isprintable():  # It will be printed, and may not steer a terminal.
            object.__setattr__(self, "category", repr(self.category)[1:-1])

    @property
    def texts(self) -> Conversation:
        return tuple(message.text for message in self.messages)


def repeats(scripts: Sequence[Script]) -> np.ndarray:
    """`[N]` ids, equal where the longest messages differ only in case, links or non-letters."""
    return features.repeat_ids([max(script.texts, key=len) for script in scripts])


def deal(scripts: Sequence[Script], hands: int, seed: int) -> np.ndarray:
    """`[N]` numbers below `hands`, even within each label and category. Repeats stay together."""
    _, first, group = np.unique(repeats(scripts), return_index=True, return_inverse=True)
    shuffled = np.random.default_rng(seed).permutation(len(first))
    kinds = [(scripts[row].scam, scripts[row].category) for row in first]
    hand = np.empty(len(first), np.int32)
    hand[sorted(shuffled, key=kinds.__getitem__)] = np.arange(len(first)) % hands
    return hand[group]
