"""Whether a log can speak for a policy, and if so what it says."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from jaxrl.evaluation.intervals import Interval
from jaxrl.evaluation.off_policy_estimators import Decisions, chunks, log_weights

BETTER, WORSE, CANNOT_TELL = "better", "worse", "cannot tell"

MIN_EFFECTIVE_SIZE = 30
MAX_UNSUPPORTED = 0.001
# A mean weight is far from 1 if it is out by more than chance explains, or by a half in any case.
WEIGHT_TOLERANCE, WEIGHT_ERRORS, WEIGHT_LIMIT = 0.02, 4.0, 0.5
# Ratios this near 1 differ from it only by the rounding of the logged propensities.
SAME_LOG_RATIO = 1e-3
NEGLIGIBLE_DISCOUNT = 0.01

EXPLORE = (
    "Log some exploration: on 5 to 10% of decisions take a random legal action (or add noise to a "
    "continuous one), and record the probability that each action taken really had."
)
RESEMBLE = (
    "Log more episodes, or log a mixture: let this policy make a random share of the decisions, "
    "and record the probability that each action had under the mixture."
)


class Verdict(NamedTuple):
    answer: str
    reason: str
    advice: str | None = None


@dataclasses.dataclass(frozen=True)
class Weights:
    """Summary of `count` importance weights. `effective_size` is (sum w)^2 / sum w^2."""

    count: int
    mean: float
    effective_size: float

    @classmethod
    @np.errstate(over="ignore")
    def of(cls, log_sums: list[np.ndarray], count: int) -> "Weights":
        total, squares = np.logaddexp.reduce(log_sums)
        size = 0.0 if total == -np.inf else float(np.exp(2 * total - squares))
        return cls(count, float(np.exp(total) / count), min(size, count))

    @property
    def far_from_one(self) -> bool:
        """The weights of a target that the log covers have an expected value of exactly 1."""
        if abs(self.mean - 1) > WEIGHT_LIMIT:
            return True
        error = self.mean * math.sqrt(1 / self.effective_size - 1 / self.count)
        return abs(self.mean - 1) > max(WEIGHT_TOLERANCE, WEIGHT_ERRORS * error)


@dataclasses.dataclass(frozen=True)
class Overlap:
    """How well a log covers the target.

    Attributes:
        unsupported: The share of the target's decisions that the log provably never tries.
        identical: The target gives every logged action the probability that the log gave it.
    """

    decisions: Weights
    episodes: Weights
    unsupported: float
    identical: bool


def _log_sums(log_weight: np.ndarray) -> np.ndarray:
    """The logarithms of sum w and sum w^2."""
    peak = log_weight.max()
    if peak == -np.inf:
        return np.full(2, -np.inf)
    weight = np.exp(log_weight - peak)
    return np.log([weight.sum(), np.square(weight).sum()]) + np.array([peak, 2 * peak])


def overlap(log: Decisions, unsupported: float) -> Overlap:
    """An episode's weight is taken at its end, or where discounting has made the rest moot."""
    assert log.log_ratio is not None
    horizon = len(log.reward)
    if log.gamma < 1:
        horizon = int(math.log(NEGLIGIBLE_DISCOUNT, log.gamma)) if log.gamma else 0
    by_row, by_episode = [], []
    for chunk in chunks(log.bounds):
        ends = np.minimum(chunk.last, chunk.first + horizon)
        by_row.append(_log_sums(log.log_ratio[chunk.rows]))
        by_episode.append(_log_sums(log_weights(log.log_ratio, chunk)[ends]))
    identical = max(log.log_ratio.max(), -log.log_ratio.min()) < SAME_LOG_RATIO
    rows, episodes = Weights.of(by_row, len(log.reward)), Weights.of(by_episode, log.episodes)
    return Overlap(rows, episodes, unsupported, bool(identical))


def doubt(cover: Overlap) -> Verdict | None:
    """The reason, if there is one, why the weighted estimates and their intervals may be wrong."""
    rows, episodes = cover.decisions, cover.episodes
    unit = "rows" if rows.count == episodes.count else "episodes"
    if cover.unsupported > MAX_UNSUPPORTED:
        reason = (
            f"At least {cover.unsupported:.1%} of this policy's decisions are ones that the "
            "logging policy never takes, so the log does not show what they earn."
        )
        return Verdict(CANNOT_TELL, reason, EXPLORE)
    if rows.mean == 0 or (rows.effective_size >= MIN_EFFECTIVE_SIZE and rows.far_from_one):
        cause = "the log lacks actions that this policy takes, or " if rows.mean < 1 else ""
        reason = (
            f"The mean importance weight is {rows.mean:.3g} and should be near 1: "
            f"{cause}the propensities are not the probabilities really used."
        )
        return Verdict(CANNOT_TELL, reason, EXPLORE)
    if episodes.effective_size < MIN_EFFECTIVE_SIZE and not cover.identical:
        reason = (
            f"For this policy the log's {episodes.count:,} {unit} are worth only "
            f"{episodes.effective_size:.1f} of its own, and a verdict needs {MIN_EFFECTIVE_SIZE}."
        )
        return Verdict(CANNOT_TELL, reason, RESEMBLE)
    if episodes.far_from_one:
        reason = (
            f"The mean importance weight of whole episodes is {episodes.mean:.3g} and should be "
            "near 1: too few of them follow this policy to the end."
        )
        return Verdict(CANNOT_TELL, reason, RESEMBLE)
    return None


def unweighted(*, propensities: bool) -> Verdict:
    """The verdict when there are no importance weights to check a model against."""
    if propensities:
        reason = (
            "A policy with one continuous action for each state never matches a logged action, "
            "so only a model can speak for it, and the model's error is unknown."
        )
        return Verdict(CANNOT_TELL, reason, "Estimate the policy's stochastic form.")
    reason = (
        "The log has no propensities. IPS and the doubly robust estimators need them, and "
        "without them nothing shows how far a model is wrong."
    )
    return Verdict(CANNOT_TELL, reason, f"Name the propensity column if there is one. {EXPLORE}")


def judge(gain: Interval, cover: Overlap, logged: float) -> Verdict:
    """From the paired difference between the target's value and the `logged` policy's."""
    if found := doubt(cover):
        return found
    if cover.identical:
        return Verdict(CANNOT_TELL, "This policy decides just as the logging policy did.")
    span = (
        f"The 95% interval of its gain over the logged policy, {gain.low:+.3g} to {gain.high:+.3g},"
    )
    rounding = 1e-6 * abs(logged)
    if gain.low > rounding:
        return Verdict(BETTER, f"{span} lies above zero.")
    if gain.high < -rounding:
        return Verdict(WORSE, f"{span} lies below zero.")
    advice = f"Four times the data would halve the interval. {RESEMBLE}"
    return Verdict(CANNOT_TELL, f"{span} includes zero.", advice)
