"""Scores from whole episodes in an environment."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl.core.errors import UserError, suggest
from jaxrl.env.base import Environment
from jaxrl.env.episodes import play
from jaxrl.evaluation.intervals import pseudo_values, student_t
from jaxrl.policies.actor import Actor

Scores = dict[str, np.ndarray]


def score(env: Environment, params: Any, actor: Actor, key: jax.Array, episodes: int) -> Scores:
    """Each metric as one pseudo-value per episode, `[episodes]` or `[episodes, groups]`."""
    return scores_of(env, play(env, params, actor.greedy(), key, episodes))


def scores_of(env: Environment, totals: Mapping[str, np.ndarray]) -> Scores:
    """`score`, from the totals of episodes already played."""
    return {"return": totals["return"], **pseudo_values(env.metrics, totals)}


def worst_group(values: np.ndarray) -> np.ndarray:
    """`[episodes]`, from the group with the largest mean if there are groups."""
    if values.ndim == 1:
        return values
    return values[:, np.argmax(np.nan_to_num(values.mean(axis=0), nan=-np.inf))]


def check_metric(name: str, known: Sequence[str], where: str) -> None:
    if name not in known:
        raise UserError(f"{where} names the unknown metric '{name}'. {suggest(name, known)}")


def merit(scores: Scores, metric: str, limits: Mapping[str, float]) -> tuple[float, float]:
    """A rank for selection, larger being better: first keeping the limits, then `metric`.

    A limit counts as kept only if the whole interval lies within it. Picking the best of several
    candidates on their means would favour the one that met it by luck.
    """
    excess = 0.0
    for name, limit in limits.items():
        for group in scores[name].reshape(len(scores[name]), -1).T:
            interval = student_t(group)
            excess += np.fmax(np.fmax(interval.high, interval.mean) - limit, 0) / (abs(limit) or 1)
    value = worst_group(scores[metric]).mean()
    return -float(excess), -np.inf if np.isnan(value) else float(value)
