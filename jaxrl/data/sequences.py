"""Rows as sequences of one length, for a policy with a memory."""

from typing import NamedTuple

import numpy as np


class Sequences(NamedTuple):
    """Each field is `[sequences, length]`.

    Attributes:
        rows: The row at each place.
        starts: Where the memory is emptied.
        real: False for the padding at a sequence's end.
    """

    rows: np.ndarray
    starts: np.ndarray
    real: np.ndarray


def pack(episode: np.ndarray, longest: int) -> Sequences:
    """Lay whole episodes end to end. One of more than `longest` rows is cut into pieces.

    `episode` `[N]` numbers each row's episode, whose rows are in order but may be interleaved.
    """
    order = np.argsort(episode, kind="stable")
    _, first, sizes = np.unique(episode[order], return_index=True, return_counts=True)
    length = min(longest, int(sizes.max()))
    begins = (np.arange(len(order)) - np.repeat(first, sizes)) % length == 0
    piece_starts = np.flatnonzero(begins)
    piece_sizes = np.diff(piece_starts, append=len(order))
    places, end = [], 0
    for size in piece_sizes.tolist():
        if end % length + size > length:
            end += -end % length
        places.append(end)
        end += size
    place = np.arange(len(order)) + np.repeat(places - piece_starts, piece_sizes)
    # Padding repeats real rows, so that it cannot skew a normaliser.
    rows = np.arange(end + -end % length) % len(order)
    starts, real = np.zeros((2, len(rows)), bool)
    rows[place], starts[place], real[place] = order, begins, True
    return Sequences(*(field.reshape(-1, length) for field in (rows, starts, real)))
