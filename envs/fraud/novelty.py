"""How unlike earlier attacks each one is, from 0 to 1."""

from collections.abc import Callable, Sequence

import numpy as np

from .rewards import length_novelty

HISTORY = 500
_FAMILIAR = 0.35  # a cosine distance below this is nothing new


def by_length(attacks: Sequence[str], order: np.ndarray) -> np.ndarray:
    """`[N]` for the distinct `attacks` made in this `order`: nothing for an exact repeat."""
    first = np.full(len(attacks), len(order))
    np.minimum.at(first, order, np.arange(len(order)))
    worth = length_novelty(np.array([len(attack) for attack in attacks]))
    return np.where(first[order] == np.arange(len(order)), worth[order], 0)


def by_embedding(
    attacks: Sequence[str], order: np.ndarray, embed: Callable[[Sequence[str]], np.ndarray]
) -> np.ndarray:
    """`[N]`: by the distance to the nearest of the last HISTORY attacks."""
    vectors = embed(attacks)
    vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-9)
    nearest = np.empty(len(order))
    for start in range(0, len(order), HISTORY):
        now = np.arange(start, min(start + HISTORY, len(order)))
        before = np.arange(max(start - HISTORY, 0), now[-1] + 1)
        cosine, age = vectors[order[now]] @ vectors[order[before]].T, now[:, None] - before
        nearest[now] = np.where((age > 0) & (age <= HISTORY), cosine, -1).max(1)
    return np.clip((1 - nearest - _FAMILIAR) / (1 - _FAMILIAR), 0, 1)
