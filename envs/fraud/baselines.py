"""Analyzers to compare a policy with. They act on the observation and the mask alone."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.policies.actor import Actor, Rule

from .names import HOLD, HOLD_THRESHOLD, THRESHOLD, TIE, WAIT, WARN
from .observations import Observation

_NEVER = 2.0


class Thresholds(NamedTuple):
    warn: Any
    hold: Any
    on_text: Any = False  # judge by the mean of the text model's scores, and not by the rules


def act_on(score: Any, thresholds: Thresholds, warned: Any, mask: jax.Array) -> jax.Array:
    """Hold from one score, and warn once from the other."""
    warns = (score >= thresholds.warn - TIE) & ~warned & mask[WARN]
    holds = (score >= thresholds.hold - TIE) & mask[HOLD]
    return jnp.where(holds, HOLD, jnp.where(warns, WARN, WAIT))


def _choose(thresholds: Thresholds, obs: Observation, mask: jax.Array) -> jax.Array:
    score = jnp.where(thresholds.on_text, obs["text_scores"][1], obs["rule_score"][0])
    return act_on(score, thresholds, obs["warnings"][0] > 0, mask)


def threshold_rule(
    warn: float = THRESHOLD, hold: float = HOLD_THRESHOLD, *, on_text: bool = False
) -> Rule:
    return Rule(_choose, Thresholds(np.float32(warn), np.float32(hold), np.bool_(on_text)))


def analyzers(*, scored: bool) -> dict[str, Actor]:
    """`scored` says whether the bank has a text model's scores."""
    return {
        "teacher": threshold_rule(),
        "always_flag": threshold_rule(0, _NEVER),
        "never_flag": threshold_rule(_NEVER, _NEVER),
        **({"pooled_score": threshold_rule(on_text=True)} if scored else {}),
    }
