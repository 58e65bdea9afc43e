"""Per-update metrics, summed on the host until the next report."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxrl.core import trees
from jaxrl.core.descent import Metrics

Sums = dict[str, np.ndarray]
_TOTALS = "episode_totals."


def add(sums: Sums, rows: Metrics) -> Sums:
    """Add metrics `[seeds, updates, ...]` to their float64 sums `[seeds, ...]`."""

    def total(name: str, values: np.ndarray) -> np.ndarray:
        so_far = sums.get(name, np.zeros(values[:, 0].shape))
        # One at a time, so that the way a run is cut into chunks cannot change the rounding.
        return np.concatenate([so_far[:, None], values], axis=1).cumsum(axis=1)[:, -1]

    named = trees.by_path(rows)
    named["updates"] = np.ones(next(iter(named.values())).shape[:2])
    return {name: total(name, values) for name, values in named.items()}


def means(sums: Sums, episode_metrics: Callable[[Mapping[str, Any]], Mapping[str, Any]]) -> Sums:
    """Each metric `[seeds]`: a mean over the updates, or a figure of the episodes that ended."""
    figures = {
        name: total / sums["updates"]
        for name, total in sorted(sums.items())
        if not name.startswith(_TOTALS) and name not in ("updates", "episodes", "no_legal_action")
    }
    if "episodes" not in sums:
        return figures
    with np.errstate(all="ignore"):
        totals = {
            name.removeprefix(_TOTALS): (total.T / sums["episodes"]).T
            for name, total in sorted(sums.items())
            if name.startswith(_TOTALS)
        }
        played = {"return": totals["return"], "length": totals["length"], **episode_metrics(totals)}
    worst = {
        name: np.fmax.reduce(np.reshape(v, (len(v), -1)), axis=1) for name, v in played.items()
    }
    return {"episodes": sums["episodes"].astype(int), **worst, **figures}
