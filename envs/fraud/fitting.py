"""Fitting a detector by cross-validation, so that no text is scored by a model that saw it."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.special import expit, logit
from sklearn.metrics import roc_auc_score

from jaxrl.core.errors import UserError

from .detector import STRENGTH, Counts, Detector, balanced, held_out_margins, regress
from .names import FALSE_ALARMS, THRESHOLD
from .scripts import Script, deal, repeats

FOLDS, ROUNDS = 5, 3
STRENGTHS = (3.0, 30.0, 300.0)
MIN_SCRIPTS = 10  # different ones of each label
MAX_CHARACTERS = 4_000_000  # bounds a fit's memory; more text is sampled


@dataclasses.dataclass(frozen=True)
class Fit:
    """A detector, and for each source its scams and benign scripts: `(how many, share flagged)`."""

    detector: Detector
    strength: float
    held_out: dict[str, dict[str, tuple[int, float]]]
    left_out: int


def require_both_labels(scripts: Sequence[Script], where: str) -> None:
    first = np.unique(repeats(scripts), return_index=True)[1]
    scams = sum(scripts[row].scam for row in first)
    if min(scams, len(first) - scams) < MIN_SCRIPTS:
        raise UserError(
            f"{where} has {scams} different scams and {len(first) - scams} benign scripts, and "
            f"learning needs {MIN_SCRIPTS} of each. Add more."
        )


def _sample(scripts: Sequence[Script], groups: np.ndarray, seed: int) -> np.ndarray:
    """The rows to fit to. If there is too much text, the largest groups give way first."""
    rows = np.random.default_rng(seed).permutation(len(scripts))
    rank = np.empty(len(rows), int)
    for member in (groups[rows] == group for group in np.unique(groups)):
        rank[member] = np.arange(member.sum())
    rows = rows[np.argsort(rank, kind="stable")]
    sizes = [min(sum(map(len, scripts[row].texts)), 10_000) for row in rows]
    return np.sort(rows[np.cumsum(sizes) <= MAX_CHARACTERS])


def fit_detector(
    sources: Mapping[str, Sequence[Script]], *, false_alarms: float = FALSE_ALARMS, seed: int = 0
) -> Fit:
    """Fit to whole conversations and their beginnings, with repeated texts removed.

    Each label of each source weighs the same, so that many easy texts do not drown a few hard
    ones. The scores are shifted so that, held out, at most `false_alarms` of the benign scripts of
    every source reach the usual threshold.
    """
    if not 0 <= false_alarms < 1:
        raise UserError(f"The share of false alarms cannot be {false_alarms}. Give one like 0.01.")
    if seed < 0:
        raise UserError(f"The seed cannot be {seed}. Give one from 0.")
    given = [script for scripts in sources.values() for script in scripts]
    require_both_labels(given, " with ".join(sources))
    cells = 2 * np.repeat(np.arange(len(sources)), [len(s) for s in sources.values()])
    cells += [script.scam for script in given]
    kept = np.sort(np.unique(repeats(given), return_index=True)[1])
    kept = kept[_sample([given[row] for row in kept], cells[kept], seed)]
    scripts = [given[row] for row in kept]

    cuts = [
        (row, size)
        for row, script in enumerate(scripts)
        for size in range(1, len(script.messages) + 1)
        if size <= 3 or size == len(script.messages)
    ]
    owner = np.array([row for row, _ in cuts])
    whole = np.diff(owner, append=len(scripts)) > 0
    counts, cell = Counts.of([scripts[row].texts[:size] for row, size in cuts]), cells[kept][owner]
    idf, scam, weight = counts.idf(), cell % 2 == 1, balanced(cell)
    inputs = counts.inputs(idf)
    folds = [deal(scripts, FOLDS, seed + number)[owner] for number in range(ROUNDS)]
    margins = {
        strength: np.stack([held_out_margins(inputs, scam, weight, f, strength) for f in folds])
        for strength in STRENGTHS
    }

    def merit(strength: float) -> float:
        """How well scams are told apart where false alarms are few."""
        areas = [
            roc_auc_score(scam, m, sample_weight=weight, max_fpr=0.05) for m in margins[strength]
        ]
        return float(np.mean(areas))

    strength = max(STRENGTHS, key=merit)
    by_cell = {c: margins[strength][:, whole & (cell == c)] for c in np.unique(cell).tolist()}
    benign = [found for c, found in by_cell.items() if c % 2 == 0]
    cut = max(np.quantile(found, 1 - false_alarms, method="higher") for found in benign) + 1e-6
    held_out: dict[str, dict[str, tuple[int, float]]] = {name: {} for name in sources}
    for c, found in by_cell.items():
        figures = found.shape[1], float(np.mean(found >= cut))
        held_out[list(sources)[c // 2]]["scam" if c % 2 else "benign"] = figures
    weights, bias = regress(inputs, scam, weight, strength)
    detector = Detector(idf, weights, float(bias - cut + logit(THRESHOLD)))
    return Fit(detector, strength, held_out, len(given) - len(scripts))


def message_scores(scripts: Sequence[Script], taught: np.ndarray) -> tuple[Detector, np.ndarray]:
    """A detector of single messages, fitted to the scripts where `taught`, and every text's score.

    A training script is scored by a model that did not see it. A policy would otherwise learn to
    trust the scores more than they deserve on new text.
    """
    labels, given = np.array([script.scam for script in scripts]), np.flatnonzero(taught).tolist()
    rows = [given[row] for row in _sample([scripts[row] for row in given], labels[given], 0)]
    owner = np.repeat(np.arange(len(scripts)), [len(script.messages) for script in scripts])
    fitted, fold = np.isin(owner, rows), np.zeros(len(scripts), int)
    fold[rows] = deal([scripts[row] for row in rows], FOLDS, 0)
    texts = [(text,) for script in scripts for text in script.texts]

    counts, scam = Counts.of([texts[i] for i in np.flatnonzero(fitted)]), labels[owner[fitted]]
    idf, weight = counts.idf(), balanced(scam)
    inputs = counts.inputs(idf)
    detector = Detector(idf, *regress(inputs, scam, weight, STRENGTH))
    scores = np.empty(len(texts))
    scores[fitted] = expit(held_out_margins(inputs, scam, weight, fold[owner[fitted]], STRENGTH))
    scores[~fitted] = detector([texts[i] for i in np.flatnonzero(~fitted)])
    return detector, scores
