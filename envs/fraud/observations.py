"""What the analyzer sees: never the label, the category, the amount, the victim or an intent."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from . import agents
from .conversation import MAX_WARNINGS, Talk
from .names import REPLIES

Observation = dict[str, jax.Array]
MAX_MARKERS = 3  # the rules make no more of further ones


def analyzer_view(talk: Talk, weights: Any, rounds: int) -> Observation:
    """Every leaf is a float32 vector of values from 0 to 1."""
    mean = talk.score_sum / jnp.maximum(talk.sent, 1)
    view = {
        "cues": agents.cue_bits(talk.cues),
        "latest_cues": agents.cue_bits(talk.latest_cues),
        "markers": jnp.minimum(talk.markers, MAX_MARKERS) / MAX_MARKERS,
        "text_scores": jnp.stack([talk.latest_score, mean, talk.score_max]),
        "progress": jnp.minimum(talk.sent / rounds, 1),
        "reply": talk.reply == np.arange(len(REPLIES)),
        "warnings": talk.warnings > np.arange(MAX_WARNINGS),
    }
    return regulated(as_vectors(view), weights)


def regulated(view: Observation, weights: Any) -> Observation:
    """`view` with the regulator's weights, and the rules' score under them."""
    markers = jnp.round(view["markers"][0] * MAX_MARKERS).astype(jnp.int32)
    score = agents.rule_score(view["cues"] > 0, markers, weights)
    return view | as_vectors({"weights": weights / 100, "rule_score": score / 100})


def as_vectors(view: dict[str, Any]) -> Observation:
    return {name: jnp.asarray(leaf, jnp.float32).ravel() for name, leaf in view.items()}
