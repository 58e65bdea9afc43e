"""A scam detector with no language model: logistic regression on n-grams and the rules' cues."""

import dataclasses
import os
import re
import warnings
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import expit

from jaxrl.core.errors import UserError

from ..text import features
from .cues import find_cues
from .names import CUES
from .scripts import Conversation

FORMAT = 1
STRENGTH = 30.0  # scikit-learn's C
_NGRAM_SCALE, _CUE_SCALE = 0.7, 0.1
_WIDTH = 2 * features.BUCKETS + len(CUES) + 2
_BATCH = 4096


class Counts(NamedTuple):
    """Sparse rows, one for each conversation."""

    pieces: sparse.csr_matrix
    words: sparse.csr_matrix
    cues: sparse.csr_matrix

    @classmethod
    def of(cls, conversations: Sequence[Conversation]) -> "Counts":
        texts = [text for conversation in conversations for text in conversation]
        sizes = np.array([len(conversation) for conversation in conversations])
        starts = np.append(0, np.cumsum(sizes))
        pool = sparse.csr_matrix((np.ones(len(texts), np.float32), np.arange(len(texts)), starts))
        found = find_cues(texts).pooled(sizes)
        cues = np.column_stack([*map(found.has, CUES), found.markers >= 1, found.markers >= 2])
        # Which digits a sum or a number has says nothing, but how many does.
        texts = [re.sub(r"\d", "0", text[: features.MAX_CHARACTERS]) for text in texts]
        pieces, words = features.ngram_counts(texts), features.word_counts(texts)
        return cls(pool @ pieces, pool @ words, sparse.csr_matrix(cues, dtype=np.float32))

    def idf(self) -> np.ndarray:
        return np.stack([features.inverse_frequencies(part) for part in (self.pieces, self.words)])

    def inputs(self, idf: np.ndarray) -> sparse.csr_matrix:
        ngrams = [_NGRAM_SCALE * features.tf_idf(self[part], idf[part]) for part in range(2)]
        return sparse.hstack([*ngrams, _CUE_SCALE * self.cues], format="csr")


@dataclasses.dataclass(frozen=True, eq=False)
class Detector:
    """Call it with conversations, each a sequence of texts, for their scores from 0 to 1."""

    idf: np.ndarray  # [2, buckets]
    weights: np.ndarray
    bias: float

    def __call__(self, conversations: Sequence[Conversation]) -> np.ndarray:
        scores = np.empty(len(conversations))
        for start in range(0, len(conversations), _BATCH):
            inputs = Counts.of(conversations[start : start + _BATCH]).inputs(self.idf)
            scores[start : start + _BATCH] = expit(inputs @ self.weights + self.bias)
        return scores

    def save(self, path: str | os.PathLike[str]) -> None:
        """An existing file is never replaced."""
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with Path(path).open("xb") as file:
            np.savez_compressed(file, format=FORMAT, **vars(self))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Detector":
        if not Path(path).is_file():
            raise UserError(f"There is no detector {path}. Make one with `jaxrl fraud fit`.")
        try:
            with np.load(path, allow_pickle=False) as saved:
                version, bias = int(saved["format"]), float(saved["bias"])
                idf, weights = saved["idf"], saved["weights"]
            fits = idf.shape == (2, features.BUCKETS) and weights.shape == (_WIDTH,)
        except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
            version, fits = FORMAT, False
        if version != FORMAT or not fits:
            raise UserError(
                f"{path} is not a detector of format {FORMAT}. Make one with `jaxrl fraud fit`."
            )
        return cls(idf, weights, bias)


def balanced(groups: np.ndarray) -> np.ndarray:
    """Row weights of mean 1 under which every group weighs the same."""
    _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    return len(groups) / len(sizes) / sizes[group]


def regress(
    inputs: sparse.csr_matrix, scam: np.ndarray, weight: np.ndarray, strength: float
) -> tuple[np.ndarray, float]:
    """The weights and the bias."""
    from sklearn.linear_model import LogisticRegression

    # The dual problem has one unknown for each text, not one for each of half a million buckets.
    model = LogisticRegression(
        C=strength, solver="liblinear", dual=True, tol=1e-2, max_iter=1000, random_state=0
    )
    # scikit-learn drops this solver in 1.12, which pyproject.toml rules out.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        model.fit(inputs, scam, sample_weight=weight)
    return model.coef_[0].astype(np.float32), float(model.intercept_[0])


def held_out_margins(
    inputs: sparse.csr_matrix,
    scam: np.ndarray,
    weight: np.ndarray,
    fold: np.ndarray,
    strength: float,
) -> np.ndarray:
    """Each row's log-odds from a model fitted to the other folds."""
    margins = np.empty(len(scam))
    for held in (fold == number for number in np.unique(fold)):
        weights, bias = regress(inputs[~held], scam[~held], weight[~held], strength)
        margins[held] = inputs[held] @ weights + bias
    return margins
