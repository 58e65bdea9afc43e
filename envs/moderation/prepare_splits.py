"""Deals whole threads into parts that hold the same mix of messages."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse


def deal_threads(
    thread: np.ndarray, kind: np.ndarray, shares: Sequence[float], rng: np.random.Generator
) -> np.ndarray:
    """The part `[N]` of each message, given its thread `[N]` and its kind `[N]` (small integers).

    Threads are shuffled, and each goes to the part that is furthest behind its share of the kinds
    in that thread. No part is empty if there are as many threads as parts.
    """
    thread = np.unique(thread, return_inverse=True)[1]
    counts = sparse.csr_matrix((np.ones(len(thread)), (thread, kind)))
    sizes, totals = np.bincount(thread), np.bincount(kind)
    # Long threads go first, so that short ones can even out what they leave.
    order = np.lexsort((rng.random(len(sizes)), -np.floor(np.log2(sizes))))
    held = np.zeros((len(shares), len(totals)))
    capacity = np.outer(shares, totals)
    part = np.empty(len(sizes), np.int8)
    for index in order:
        entries = slice(counts.indptr[index], counts.indptr[index + 1])
        kinds, count = counts.indices[entries], counts.data[entries]
        chosen = (((held[:, kinds] + count / 2) / capacity[:, kinds]) @ count).argmin()
        held[chosen, kinds] += count
        part[index] = chosen
    for empty in np.setdiff1d(np.arange(len(shares)), part):
        donors = order[part[order] == np.bincount(part).argmax()]
        part[donors[-1]] = empty
    return part[thread]


def cut_threads(thread: np.ndarray, limit: int) -> np.ndarray:
    """Renumbers sorted threads `[N]`, cutting those over `limit` into near-equal pieces."""
    _, starts, thread, sizes = np.unique(
        thread, return_index=True, return_inverse=True, return_counts=True
    )
    pieces = -(-sizes // limit)
    position = np.arange(len(thread)) - starts[thread]
    return (np.cumsum(pieces) - pieces)[thread] + position * pieces[thread] // sizes[thread]


def number_users(thread: np.ndarray, user: np.ndarray) -> np.ndarray:
    """Numbers the authors `[N]` of each sorted thread from 0, in order of first message."""
    pair = thread.astype(np.int64) * (int(user.max()) + 1) + user
    _, first, pair = np.unique(pair, return_index=True, return_inverse=True)
    arrivals = np.cumsum(np.isin(np.arange(len(thread)), first))
    return arrivals[first[pair]] - arrivals[np.searchsorted(thread, thread)]
