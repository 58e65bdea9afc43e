"""95% intervals for off-policy estimates, by resampling whole episodes."""

import math

import numpy as np
from scipy import special

from jaxrl.evaluation.intervals import Interval
from jaxrl.evaluation.off_policy_estimators import BlockSums, Decisions, chunks, model_errors

# Beyond this many episodes, random blocks of them are resampled. A block's sum varies as its
# episodes do, so the interval is the same and its cost stops growing with the log.
MAX_BLOCKS, MIN_BLOCKS, BLOCK_STEPS = 2000, 200, 200_000
# Each draw visits every step of the longest episode, so very long ones get fewer draws.
MAX_DRAWS, MIN_DRAWS, DRAW_STEPS = 1000, 200, 20_000_000
BATCH_STEPS = 2**17
# With 95% confidence, what n trials never showed happens at most 3 times in n.
RULE_OF_THREE = 3.0


class Bootstrap:
    """Each estimate and the logged policy's value on the same resamples, so that they pair."""

    def __init__(self, log: Decisions, rng: np.random.Generator) -> None:
        affordable = BLOCK_STEPS * log.episodes // len(log.reward)
        self.blocks = min(log.episodes, int(np.clip(affordable, MIN_BLOCKS, MAX_BLOCKS)))
        block = np.resize(np.arange(self.blocks, dtype=np.int16), log.episodes)
        rng.shuffle(block)
        sums = BlockSums(log, block, self.blocks)
        self.means = {n: float(v[0]) for n, v in sums.estimates(np.ones((self.blocks, 1))).items()}
        draws = int(np.clip(DRAW_STEPS // sums.horizon, MIN_DRAWS, MAX_DRAWS))
        batch = int(np.clip(BATCH_STEPS // sums.horizon, 1, 250))
        parts = [sums.estimates(self._counts(rng, batch)) for _ in range(-(-draws // batch))]
        self.draws = {name: np.concatenate([part[name] for part in parts]) for name in self.means}

    def _counts(self, rng: np.random.Generator, draws: int) -> np.ndarray:
        """`[blocks, draws]`: how often each draw picks each block."""
        picks = rng.integers(self.blocks, size=(self.blocks, draws)) * draws + np.arange(draws)
        return np.bincount(picks.ravel(), minlength=picks.size).reshape(picks.shape).astype(float)

    def interval(self, name: str) -> Interval:
        return self._percentiles(self.means[name], self.draws[name])

    def gain(self, name: str) -> Interval:
        """An estimate less the logged policy's value."""
        mean = self.means[name] - self.means["logged"]
        return self._percentiles(mean, self.draws[name] - self.draws["logged"])

    @np.errstate(all="ignore")
    def _percentiles(self, mean: float, draws: np.ndarray) -> Interval:
        if self.blocks < 2:
            return Interval(mean, math.nan, math.nan)
        low, high = np.quantile(draws, [0.025, 0.975])
        # Plain percentiles are too narrow for few episodes, as a normal interval is beside a t.
        stretch = special.stdtrit(self.blocks - 1, 0.975) / special.ndtri(0.975)
        stretch *= math.sqrt(self.blocks / (self.blocks - 1))
        below, above = stretch * np.maximum([mean - low, high - mean], 0.0)
        return Interval(mean, float(mean - below), float(mean + above))


def rare_outcome_margins(log: Decisions, effective_size: float) -> tuple[float, float]:
    """How far down and up a few extreme outcomes among the heavy episodes would move an estimate.

    A bootstrap cannot draw what it has not seen: if none of the rows that match the target has
    a click, every resample gives exactly 0. The other rows show what outcomes are possible.
    """
    lowest, highest, total = math.inf, -math.inf, 0.0
    for chunk in chunks(log.bounds):
        surprise = chunk.total(log.gamma**chunk.step * model_errors(log, chunk))
        lowest, highest = min(lowest, surprise.min()), max(highest, surprise.max())
        total += surprise.sum()
    share = min(1.0, RULE_OF_THREE * (1 / max(effective_size, 1.0) - 1 / log.episodes))
    mean = total / log.episodes
    return share * (mean - lowest), share * (highest - mean)


def widen(interval: Interval, below: float, above: float) -> Interval:
    """Add an independent source of error."""
    mean, low, high = interval
    return Interval(
        mean, mean - math.hypot(mean - low, below), mean + math.hypot(high - mean, above)
    )
