"""95% intervals."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import special


class Interval(NamedTuple):
    mean: float
    low: float
    high: float


def student_t(samples: np.ndarray) -> Interval:
    """The interval for the mean of independent `samples` `[n]`. One sample gives NaN bounds."""
    mean, count = float(samples.mean()), len(samples)
    if count < 2:
        return Interval(mean, np.nan, np.nan)
    radius = float(special.stdtrit(count - 1, 0.975) * samples.std(ddof=1) / np.sqrt(count))
    return Interval(mean, mean - radius, mean + radius)


def interquartile_mean(samples: np.ndarray, resamples: int = 10_000) -> Interval:
    """The mean of the middle half of `samples` `[n]`, with a percentile bootstrap's interval.

    Whole samples are trimmed, so below four this is the mean. One sample gives NaN bounds.
    """
    count = len(samples)

    def middle(values: np.ndarray) -> np.ndarray:
        return np.sort(values)[..., count // 4 : count - count // 4].mean(axis=-1)

    if count < 2:
        return Interval(float(middle(samples)), np.nan, np.nan)
    # Fewer for thousands of samples, to bound the memory.
    shape = min(resamples, max(1000, 10**7 // count)), count
    low, high = np.quantile(middle(np.random.default_rng(0).choice(samples, shape)), [0.025, 0.975])
    return Interval(float(middle(samples)), float(low), float(high))


def pseudo_values(
    metrics: Callable[[Mapping[str, Any]], Mapping[str, Any]], totals: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Each episode's share `[episodes, ...]` in metrics computed from the mean of `totals`.

    These are jackknife pseudo-values, centred on the plain estimate. For a mean they are the
    episodes' own totals; for a rate or a ratio they can be treated just the same, in intervals
    and in paired differences.
    """
    count = len(next(iter(totals.values())))
    means = {name: total.mean(axis=0) for name, total in totals.items()}
    without_each = {
        name: means[name] + (means[name] - total) / max(count - 1, 1)
        for name, total in totals.items()
    }
    # Leaving one episode out changes a metric by less than float32 can show.
    with jax.enable_x64(True), jax.default_device("cpu"), np.errstate(all="ignore"):
        whole, partial = metrics(means), metrics(without_each)
        shifts = {
            name: np.mean(np.asarray(v), axis=0) - np.asarray(v) for name, v in partial.items()
        }
    # A metric that rests on a single episode has a value, but no spread to measure.
    return {
        name: np.asarray(whole[name]) + (count - 1) * np.nan_to_num(shift)
        for name, shift in shifts.items()
    }
