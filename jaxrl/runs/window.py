"""Per-update metrics: one array on the device, summed on the host until a report."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl.core import trees
from jaxrl.core.descent import Metrics

_TOTALS = "episode_totals."


class Packed(struct.PyTreeNode):
    """Metrics side by side along the last axis of `values`, so that one copy fetches them all."""

    values: Any
    layout: tuple[tuple[str, tuple[int, ...]], ...] = struct.field(pytree_node=False)

    @classmethod
    def of(cls, metrics: Metrics) -> "Packed":
        named = trees.by_path({**metrics, "updates": 1})
        values = jnp.concatenate([jnp.asarray(v, jnp.float32).ravel() for v in named.values()])
        return cls(values, tuple((name, jnp.shape(value)) for name, value in named.items()))

    def named(self) -> dict[str, np.ndarray]:
        named, start = {}, 0
        for name, shape in self.layout:
            part = self.values[..., start : (start := start + math.prod(shape))]
            named[name] = part.reshape(*part.shape[:-1], *shape)
        return named


def add(sums: np.ndarray | None, rows: np.ndarray) -> np.ndarray:
    """Add `[seeds, updates, M]` to the float64 sums `[seeds, M]`."""
    so_far = np.zeros(rows[:, 0].shape) if sums is None else sums
    # One at a time, so that the way a run is cut into chunks cannot change the rounding.
    return np.concatenate([so_far[:, None], rows], axis=1).cumsum(axis=1)[:, -1]


def means(
    packed_sums: Packed, episode_metrics: Callable[[Mapping[str, Any]], Mapping[str, Any]]
) -> dict[str, np.ndarray]:
    """Each metric `[seeds]`: a mean over the updates, or a figure of the episodes that ended."""
    sums = packed_sums.named()
    figures = {
        name: total / sums["updates"]
        for name, total in sums.items()
        if not name.startswith(_TOTALS) and name not in ("updates", "episodes", "no_legal_action")
    }
    if "episodes" not in sums:
        return figures
    with np.errstate(all="ignore"):
        totals = {
            name.removeprefix(_TOTALS): (total.T / sums["episodes"]).T
            for name, total in sums.items()
            if name.startswith(_TOTALS)
        }
        played = {"return": totals["return"], "length": totals["length"], **episode_metrics(totals)}
    worst = {name: np.fmax.reduce(np.reshape(v, (len(v), -1)), 1) for name, v in played.items()}
    return {"episodes": sums["episodes"].astype(int), **worst, **figures}
