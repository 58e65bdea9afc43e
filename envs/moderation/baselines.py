"""Rules to compare a policy with. They act on the observation and the mask alone."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.policies.actor import Rule

from .observations import Observation, read_ledger
from .rules import ALLOW, CLEAN_BELOW, DELETE, WARN, nearest_legal, oracle


class Thresholds(NamedTuple):
    """The score from which each language is sanctioned, and whether always by DELETE."""

    by_language: np.ndarray
    delete_only: np.bool_


def threshold_rule(thresholds: Sequence[float] | np.ndarray, *, delete_only: bool = False) -> Rule:
    """The oracle's ladder, or plain deletion, from one threshold for each slot of "language_id"."""
    params = Thresholds(np.asarray(thresholds, np.float32), np.bool_(delete_only))
    return Rule(_choose_by_thresholds, params)


def teacher(languages: int) -> Rule:
    """The oracle, falling back to the harshest legal action where its own choice is masked."""
    return threshold_rule([CLEAN_BELOW] * languages)


def static_threshold() -> Rule:
    """DELETE above 0.8 and WARN above 0.5, whatever the author has done before."""
    return Rule(_choose_by_score)


def _choose_by_thresholds(params: Thresholds, obs: Observation, mask: jax.Array) -> jax.Array:
    score = obs["toxicity_score"][0]
    threshold = jnp.where(obs["language_id"] > 0, params.by_language, 0).max()
    deletion = jnp.where(score < threshold, ALLOW, DELETE)
    ladder = oracle(read_ledger(obs), score, threshold)
    return nearest_legal(jnp.where(params.delete_only, deletion, ladder), mask)


def _choose_by_score(params: Any, obs: Observation, mask: jax.Array) -> jax.Array:
    score = obs["toxicity_score"][0]
    return jnp.where(score > 0.8, DELETE, jnp.where(score > 0.5, WARN, ALLOW))
