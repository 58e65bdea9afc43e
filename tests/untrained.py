"""Run folders that hold a random policy, for tests that need no training."""

import json

import jax
import numpy as np
import tomli_w

from jaxrl.policies.policy import Policy
from jaxrl.runs.folder import RunFolder
from jaxrl.runs.saved import StageResult


def random_policy(spec, seed=0):
    """Weights large enough that every input sways the action. Nothing is compiled."""
    rng = np.random.default_rng(seed)
    shapes = jax.eval_shape(lambda key: Policy.create(key, spec), jax.random.key(0))

    def draw(leaf):
        fan_in = np.prod(leaf.shape[:-1]) if leaf.ndim > 1 else 16
        return (1.5 * rng.standard_normal(leaf.shape) / np.sqrt(fan_in)).astype(leaf.dtype)

    policy = jax.tree.map(draw, shapes)
    return policy.replace(normaliser=jax.tree.map(np.abs, policy.normaliser))


def save_run(path, policy, digests=None, players=None, **tables):
    folder = RunFolder(path)
    folder.policies("bc").parent.mkdir(parents=True)
    folder.recipe.write_text(tomli_w.dumps({"stages": ["bc"], **tables}))
    folder.inputs.write_text(json.dumps({"format": 1, "digests": digests or {}}))
    seeds, players = jax.tree.map(lambda leaf: np.asarray(leaf)[None], (policy, players or {}))
    report = {"steps": [0], "selection_steps": [0]}
    StageResult(seeds, [0], [[]], [None], report, 0, players=players).save(folder.policies("bc"))
    return path
