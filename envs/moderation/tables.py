"""The environments' params: tables built on the host from a chat log and shared by all lanes."""

import hashlib
import warnings
from typing import Any

import jax
import numpy as np
from flax import struct
from scipy.special import ndtri

from jaxrl.core.errors import UserError

from . import generate
from .community import SLOTS
from .dataset import SPLITS, ChatLog

LABELS = ("benign", "toxic")


class Threads(struct.PyTreeNode):
    """Every thread of a log, and the split to play.

    Attributes:
        user, score, language: `[messages + longest thread]`, padded so that a slice as long as the
            longest thread can start at any message.
        thread_start, thread_length: `[threads]`, ordered by split.
        split_start, split_size: `[3]`, ranges of threads.
        embeddings: `[rows, size]`. Message `i` reads row `i % rows`.
    """

    user: Any
    score: Any
    language: Any
    thread_start: Any
    thread_length: Any
    split_start: Any
    split_size: Any
    embeddings: Any
    split: Any
    max_steps_in_episode: Any


class ScoreBank(struct.PyTreeNode):
    """Scores to resample by label and group, and the split to draw from.

    Attributes:
        scores: `[messages]`.
        start, size: `[3 splits, 2 labels, groups]`, ranges of `scores`, none of them empty.
        group_edges: `[groups - 1]`, the cumulative shares of the groups among users.
    """

    scores: Any
    start: Any
    size: Any
    group_edges: Any
    split: Any
    max_steps_in_episode: Any

    def group_shares(self) -> np.ndarray:
        """`[groups]`, on the host."""
        return np.diff(np.asarray(self.group_edges), prepend=0, append=1)

    def benign_share_from(self, thresholds: np.ndarray) -> np.ndarray:
        """`[groups, thresholds]`: the share of this split's benign scores at or above each."""
        scores, split = np.asarray(self.scores), int(self.split)
        ranges = zip(np.asarray(self.start)[split, 0], np.asarray(self.size)[split, 0], strict=True)
        levels = np.asarray(thresholds, np.float32)
        below = [np.sort(scores[at : at + size]).searchsorted(levels) / size for at, size in ranges]
        return 1 - np.array(below)


def threads_of(log: ChatLog, embeddings: np.ndarray) -> Threads:
    """The log's threads, set to the train split."""
    _, start, length = np.unique(log.thread, return_index=True, return_counts=True)
    by_split = np.argsort(log.split[start], kind="stable")
    split_size = np.bincount(log.split[start], minlength=len(SPLITS))
    padding = (0, int(length.max()))
    return Threads(
        user=np.pad(log.user, padding),
        score=np.pad(log.score, padding),
        language=np.pad(log.language, padding),
        thread_start=start[by_split].astype(np.int32),
        thread_length=length[by_split].astype(np.int32),
        split_start=(np.cumsum(split_size) - split_size).astype(np.int32),
        split_size=split_size.astype(np.int32),
        embeddings=embeddings,
        split=np.int32(0),
        # Out of reach, since a thread's end is a termination and no time limit.
        max_steps_in_episode=np.int32(length.max() + 1),
    )


def label_counts(log: ChatLog) -> np.ndarray:
    """`[3 splits, 2 labels, groups]`: how many labelled messages there are."""
    counts = np.zeros((len(SPLITS), len(LABELS), len(log.groups)), np.int32)
    known = log.label >= 0
    np.add.at(counts, (log.split[known], log.label[known], log.group[known]), 1)
    return counts


def scores_of(log: ChatLog, source: str) -> ScoreBank:
    """The log's labelled scores, set to the train split. `source` names the log in messages.

    Where a group lacks a label in a split, it draws from all groups' scores with that label in the
    same split, so no score ever crosses from one split to another.
    """
    size = label_counts(log)
    pooled = size.sum(-1, keepdims=True)
    for split, label, _ in np.argwhere(pooled == 0):
        raise UserError(
            f"{source} has no message labelled {LABELS[label]} in its {SPLITS[split]} split, and "
            "the 'moderation' environment needs both labels in every split. Prepare the log with "
            "more labelled messages, or train 'moderation-classic', which needs only scores."
        )
    if lacking := [log.groups[group] for group in np.flatnonzero((size == 0).any((0, 1)))]:
        warnings.warn(
            f"{source} lacks benign or toxic messages in some split for: {', '.join(lacking)}. "
            "The other groups' scores from that split stand in for them.",
            stacklevel=2,
        )
    order = np.lexsort((log.group, log.label, log.split))
    start = np.cumsum(size).reshape(size.shape) - size
    return _bank(
        scores=log.score[order[log.label[order] >= 0]],
        start=np.where(size > 0, start, start[..., :1]),
        size=np.where(size > 0, size, pooled),
        group_weights=np.bincount(log.group[log.split == 0], minlength=len(log.groups)),
    )


def simulated_scores(quantiles: int = 8192) -> ScoreBank:
    """Evenly spaced quantiles of the simulated scorer, which add no sampling error of their own.

    They describe a distribution and not a sample, so all three splits share them.
    """
    toxic, group = np.indices((len(LABELS), len(generate.GROUPS), 1))[:2]
    scores = generate.simulated_score(toxic, group, ndtri((np.arange(quantiles) + 0.5) / quantiles))
    start = quantiles * np.arange(toxic.size).reshape(toxic.shape[:2])
    starts = np.stack([start] * len(SPLITS))
    weights = np.array(generate.GROUP_SHARES)
    return _bank(scores.ravel(), starts, np.full_like(starts, quantiles), weights)


def fingerprint(params: Any) -> str:
    """A digest that is equal for params of equal content."""
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(params):
        digest.update(repr(np.shape(leaf)).encode() + np.asarray(leaf).tobytes())
    return digest.hexdigest()


def _bank(
    scores: np.ndarray, start: np.ndarray, size: np.ndarray, group_weights: np.ndarray
) -> ScoreBank:
    return ScoreBank(
        scores=scores,
        start=start.astype(np.int32),
        size=size.astype(np.int32),
        group_edges=(np.cumsum(group_weights)[:-1] / group_weights.sum()).astype(np.float32),
        split=np.int32(0),
        # Out of reach, since the last slot is a termination and no time limit.
        max_steps_in_episode=np.int32(SLOTS + 1),
    )
