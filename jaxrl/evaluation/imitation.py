"""How closely a policy follows the decisions in a log."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import trees
from jaxrl.core.actions import Discrete
from jaxrl.core.transitions import Transitions
from jaxrl.evaluation.intervals import pseudo_values
from jaxrl.evaluation.simulated import Scores
from jaxrl.policies.policy import Policy

# Rows go through in batches of one size, so memory and compilations do not grow with the log.
BATCH = 4096


@jax.jit
def _by_row(policy: Policy, obs: Any, mask: Any, action: jax.Array) -> dict[str, jax.Array]:
    distribution, actions = policy.distribution(obs, mask), policy.spec.actions
    figures = {"log_likelihood": distribution.log_prob(action)}
    if isinstance(actions, Discrete):
        return figures | {"agreement": distribution.mode() == action}
    error = actions.clip(distribution.mode()) - actions.clip(action)
    return figures | {"action_error": jnp.square(error).mean(axis=-1)}


def score(policy: Policy, rows: Transitions, episode: np.ndarray) -> Scores:
    """Means over rows as one pseudo-value per episode, since an episode's rows are alike."""
    count, examples = len(episode), (rows.obs, rows.mask, rows.action)
    parts = [
        _by_row(policy, *trees.take(examples, np.minimum(start + np.arange(BATCH), count - 1)))
        for start in range(0, count, BATCH)
    ]
    figures = jax.tree.map(lambda *leaves: np.concatenate(leaves)[:count], *parts)
    totals = {name: np.bincount(episode, values) for name, values in figures.items()}

    def per_row(totals: Mapping[str, Any]) -> dict[str, Any]:
        return {name: totals[name] / totals["rows"] for name in figures}

    return pseudo_values(per_row, totals | {"rows": np.bincount(episode).astype(float)})
