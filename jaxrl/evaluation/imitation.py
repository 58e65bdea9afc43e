"""How closely a policy follows the decisions in a log."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxrl.core import trees
from jaxrl.core.transitions import Transitions
from jaxrl.evaluation.intervals import pseudo_values
from jaxrl.evaluation.simulated import Scores
from jaxrl.learners.bc import Examples, likeness
from jaxrl.policies.policy import Policy

# Rows go through in batches of one size, so memory and compilations do not grow with the log.
BATCH = 4096
NAMES = {"log_likelihood": "log_likelihood", "accuracy": "agreement", "error": "action_error"}


@jax.jit
def _by_example(policy: Policy, examples: Examples) -> dict[str, jax.Array]:
    return likeness(policy, policy.params, examples)


def score(policy: Policy, rows: Transitions, episode: np.ndarray) -> Scores:
    """Means over rows as one pseudo-value per episode, since an episode's rows are alike."""
    examples, kept = Examples.of(rows), slice(None)
    if memory := policy.spec.network.memory:
        labelled = examples.replace(action=(examples.action, episode))
        labelled = labelled.in_sequences(episode, len(episode), memory)
        examples, kept = labelled.replace(action=labelled.action[0]), labelled.weight
        episode = labelled.action[1][kept]
    count, batch = len(examples.action), max(1, BATCH // examples.span)
    parts = [
        _by_example(policy, trees.take(examples, np.minimum(start + np.arange(batch), count - 1)))
        for start in range(0, count, batch)
    ]
    figures = jax.tree.map(lambda *leaves: np.concatenate(leaves)[:count][kept], *parts)
    totals = {NAMES[name]: np.bincount(episode, values) for name, values in figures.items()}

    def per_row(means: Mapping[str, Any]) -> dict[str, Any]:
        return {name: means[name] / means["rows"] for name in totals}

    return pseudo_values(per_row, totals | {"rows": np.bincount(episode).astype(float)})
