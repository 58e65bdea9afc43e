"""Toxicity scores from character n-grams or a pretrained classifier, calibrated per group."""

import functools
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression

from jaxrl.core.errors import UserError, suggest

from ..text import features
from ..text.pretrained import Classifier, Name
from ..text.scripts import main_scripts
from . import dataset
from .prepare_groups import Grouping, language_codes

FOLDS = 5
MIN_EXAMPLES = 10  # distinct toxic texts, and benign ones, needed to fit
MAX_FIT_CHARACTERS = 6_000_000  # bounds the fit's memory; a larger log is sampled
MIN_TO_CALIBRATE = 20  # toxic messages, and benign ones, for a group to have its own curve
_BATCH_CHARACTERS = 1_000_000
_TOXIC_LABELS = ("toxic", "toxicity", "abusive", "offensive", "hate")
_SURE = 1e-6  # a probability nearer to 0 or 1 than this is taken to be this near
_PENALTY = 0.25  # L2, the inverse of scikit-learn's C

# A score is the chance that a message is toxic if one in five is. The log's own share would not
# suit the fixed thresholds: at 1% few toxic messages reach 0.15 and can be sanctioned at all, and
# at 50% so many benign ones reach 0.85 that the forced sanctions alone break the wrongful limit.
TOXIC_SHARE = 0.2


@dataclass(frozen=True, eq=False)
class NGrams:
    """Logistic regression on hashed character n-grams."""

    idf: np.ndarray  # [buckets]
    weights: np.ndarray  # [buckets + 1], the last being the intercept

    def log_odds(self, texts: Sequence[str]) -> np.ndarray:
        return _margins(np.array(texts, object), self.idf, self.weights[None])[:, 0]


@dataclass(frozen=True, eq=False)
class Pretrained:
    """One output of a pretrained classifier, which is loaded when it is first needed."""

    model: str
    label: str

    @classmethod
    def choose(cls, name: Name, label: str | None) -> "Pretrained":
        """With the model's label for toxic messages, if its name shows which that is."""
        classifier = Classifier.load(name)
        labels = classifier.labels
        by_name = {known.lower(): known for known in labels}
        guesses = [by_name[word] for word in _TOXIC_LABELS if word in by_name]
        label = label or next(iter(labels if len(labels) == 1 else guesses), "")
        if label not in labels:
            raise UserError(
                f"Say with --scorer-label which output of '{name}' means toxic. "
                + suggest(label, labels)
            )
        chosen = cls(classifier.name, label)
        vars(chosen)["_classifier"] = classifier
        return chosen

    @functools.cached_property
    def _classifier(self) -> Classifier:
        return Classifier.load(self.model)

    def log_odds(self, texts: Sequence[str]) -> np.ndarray:
        return self._classifier.log_odds([text.strip() for text in texts], self.label)


@dataclass(frozen=True, eq=False)
class Scorer:
    """Turns texts, or your classifier's scores, into the scores that a policy sees.

    Attributes:
        reader: What reads a text. None if the log's own score column was calibrated.
        curves: `[groups + 1, 2]`, slope and offset on the log-odds. The last row fits all groups.
    """

    reader: NGrams | Pretrained | None
    curves: np.ndarray
    grouping: Grouping

    def score(self, texts: Sequence[str], languages: Sequence[str] | None = None) -> np.ndarray:
        """float32 `[N]` in [0, 1]. `languages` picks the calibration if groups are languages."""
        if self.grouping.by == "script":
            group = self.grouping.indices(main_scripts(texts))
        elif languages is None:
            group = np.full(len(texts), -1)
        else:
            group = self.grouping.indices(language_codes(languages))
        return self.read(texts, group)

    def read(self, texts: Sequence[str], group: np.ndarray) -> np.ndarray:
        """`score`, given each text's group `[N]`. A blank text scores 0."""
        if self.reader is None:
            raise UserError("This scorer only calibrates your classifier's scores. Supply them.")
        written = np.array([bool(text.strip()) for text in texts], bool)
        return _calibrated(self.reader.log_odds(texts), self.curves[group]) * written

    def calibrate(self, scores: np.ndarray, group: np.ndarray) -> np.ndarray:
        """float32 `[N]` from your classifier's scores."""
        return _calibrated(_log_odds(scores), self.curves[group])

    def arrays(self) -> dict[str, Any]:
        """What `dataset.save` stores and `load_scorer` reads."""
        own = asdict(self.reader) if self.reader else {}
        return own | {"curves": self.curves} | vars(self.grouping)


def load_scorer(path: dataset.PathLike) -> Scorer:
    """The scorer that `prepare` saved in this folder."""
    saved = dataset.load_scorer_arrays(path)
    reader: NGrams | Pretrained | None = None
    try:
        if "model" in saved:
            reader = Pretrained(str(saved["model"]), str(saved["label"]))
        elif "idf" in saved:
            reader = NGrams(saved["idf"], saved["weights"])
        grouping = Grouping(str(saved["by"]), tuple(saved["names"].tolist()), int(saved["rest"]))
        return Scorer(reader, saved["curves"], grouping)
    except (KeyError, TypeError, ValueError):
        raise dataset.damaged(path, "the scorer is incomplete") from None


def can_calibrate(label: np.ndarray) -> bool:
    return min(np.sum(label == 0), np.sum(label == 1)) >= MIN_TO_CALIBRATE


def calibrate_scorer(
    reader: Pretrained | None,
    values: np.ndarray,
    label: np.ndarray,
    group: np.ndarray,
    grouping: Grouping,
) -> tuple[Scorer, np.ndarray]:
    """A scorer with curves fitted to the labels, and its scores.

    All arrays are `[N]`. `values` are texts for a `reader` and otherwise scores. `label` is -1
    where it may not be read. With too few labels, the curves change nothing.
    """
    margin = _log_odds(values) if reader is None else reader.log_odds(list(values))
    taught = label >= 0
    curves = np.tile([1.0, 0.0], (len(grouping.names) + 1, 1))
    if can_calibrate(label[taught]):
        curves = _fit_curves(margin[taught], label[taught], group[taught], len(grouping.names))
    return Scorer(reader, curves, grouping), _calibrated(margin, curves[group])


def fit_scorer(
    texts: np.ndarray,
    label: np.ndarray,
    fold: np.ndarray,
    group: np.ndarray,
    grouping: Grouping,
    rng: np.random.Generator,
) -> tuple[Scorer, np.ndarray]:
    """Fits to the training messages, and scores each message by a model that never saw its text.

    All arrays are `[N]`. `fold` is below FOLDS for a training message and FOLDS for a held-out
    one, whose label is not read. Returns the scorer and the scores.
    """
    encoded = pa.array(texts, pa.large_string()).dictionary_encode()
    text_id, distinct = encoded.indices.to_numpy(), encoded.dictionary.to_numpy(False)
    repeat = features.repeat_ids(distinct)[text_id]
    taught = (fold < FOLDS) & (label >= 0)
    fold = _gather_repeats(fold, repeat, taught)

    rows = _choose_examples(texts, label, repeat, taught, rng)
    _require_examples(label[rows], fold[rows])
    counts = features.ngram_counts(texts[rows])
    idf = features.inverse_frequencies(counts)
    inputs = features.tf_idf(counts, idf)
    # No example is in fold FOLDS, so the last model is fitted to them all.
    subsets = (fold[rows] != left_out for left_out in range(FOLDS + 1))
    weights = np.stack([_fit_weights(inputs[kept], label[rows][kept]) for kept in subsets])

    margin = _margins(distinct, idf, weights)[text_id, fold]
    curves = _fit_curves(margin[taught], label[taught], group[taught], len(grouping.names))
    return Scorer(NGrams(idf, weights[-1]), curves, grouping), _calibrated(margin, curves[group])


def _gather_repeats(fold: np.ndarray, repeat: np.ndarray, taught: np.ndarray) -> np.ndarray:
    """Moves all copies of a training text, held-out ones too, to the fold of the first."""
    ids, first = np.unique(repeat[taught], return_index=True)
    home = np.full(repeat.max() + 1, -1)
    home[ids] = fold[taught][first]
    return np.where(home[repeat] >= 0, home[repeat], fold)


def _choose_examples(
    texts: np.ndarray,
    label: np.ndarray,
    repeat: np.ndarray,
    taught: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """One random row for each training text. If they are too many, the rarer label is kept."""
    rows = rng.permutation(np.flatnonzero(taught))
    rows = rng.permutation(rows[np.unique(repeat[rows], return_index=True)[1]])
    toxic = label[rows] == 1
    rank_in_label = np.where(toxic, np.cumsum(toxic), np.cumsum(~toxic))
    rows = rows[np.argsort(rank_in_label, kind="stable")]
    return rows[np.cumsum(_lengths(texts[rows])) <= MAX_FIT_CHARACTERS]


def _require_examples(label: np.ndarray, fold: np.ndarray) -> None:
    toxic, benign = fold[label == 1], fold[label == 0]
    if any(len(folds) < MIN_EXAMPLES or len(set(folds)) < 2 for folds in (toxic, benign)):
        raise UserError(
            f"the training split has {len(toxic)} different toxic texts and {len(benign)} benign "
            f"ones, and fitting a scorer needs {MIN_EXAMPLES} of each from several threads. "
            "Label more messages, or add a score column."
        )


def _fit_weights(inputs: sparse.csr_matrix, label: np.ndarray) -> np.ndarray:
    # Scaling the data's weight is the one way to set the penalty in every scikit-learn release.
    weight = _reweighted(label, toxic_share=0.5) / _PENALTY
    model = LogisticRegression(max_iter=500).fit(inputs, label, sample_weight=weight)
    return np.append(model.coef_[0], model.intercept_).astype(np.float32)


def _reweighted(label: np.ndarray, toxic_share: float) -> np.ndarray:
    """Weights `[N]` of mean 1 under which toxic messages make up this share."""
    return (np.array([1 - toxic_share, toxic_share]) * len(label) / np.bincount(label))[label]


def _lengths(texts: np.ndarray) -> np.ndarray:
    return np.minimum([len(text) for text in texts], features.MAX_CHARACTERS)


def _margins(texts: np.ndarray, idf: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """`[N, M]` log-odds from M models `[M, buckets + 1]`, in batches that bound memory."""
    if not len(texts):
        return np.zeros((0, len(weights)))
    slopes = np.ascontiguousarray(weights[:, :-1].T)
    cuts = np.flatnonzero(np.diff(np.cumsum(_lengths(texts)) // _BATCH_CHARACTERS)) + 1
    batches = (features.ngram_counts(batch, len(idf)) for batch in np.split(texts, cuts))
    return np.concatenate([features.tf_idf(c, idf) @ slopes for c in batches]) + weights[:, -1]


def _fit_curves(margin: np.ndarray, label: np.ndarray, group: np.ndarray, size: int) -> np.ndarray:
    curves = np.tile(_fit_curve(margin, label), (size + 1, 1))
    for index in range(size):
        rows = group == index
        if can_calibrate(label[rows]):
            curves[index] = _fit_curve(margin[rows], label[rows])
    return curves


def _fit_curve(margin: np.ndarray, label: np.ndarray) -> tuple[float, float]:
    """Platt scaling with the labels reweighted to TOXIC_SHARE.

    The same share for every group means that nobody scores higher for writing in a language
    whose other speakers are more often toxic.
    """
    weight = _reweighted(label, TOXIC_SHARE)
    model = LogisticRegression().fit(margin[:, None].astype(float), label, sample_weight=weight)
    slope, offset = float(model.coef_[0, 0]), float(model.intercept_[0])
    return (slope, offset) if slope > 0 else (0.0, float(logit(TOXIC_SHARE)))


def _calibrated(margin: np.ndarray, curves: np.ndarray) -> np.ndarray:
    return expit(curves[:, 0] * margin + curves[:, 1]).astype(np.float32)


def _log_odds(scores: np.ndarray) -> np.ndarray:
    return logit(np.clip(scores, _SURE, 1 - _SURE))
