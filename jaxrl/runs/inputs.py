"""Reading a recipe's environment and dataset, and noticing later that they have changed."""

import dataclasses
import hashlib
import json
from typing import Any

import jax
import numpy as np

from jaxrl.core.errors import UserError
from jaxrl.runs import checkpoints
from jaxrl.runs.folder import RunFolder, write_whole
from jaxrl.runs.problem import Problem
from jaxrl.runs.recipe import Recipe


@dataclasses.dataclass(frozen=True)
class Inputs:
    """A problem, and what a run folder records of the files behind it.

    Attributes:
        digests: For each file or folder that was read, a hash of the arrays made from it.
        fingerprints: Of the dataset's rows, by which `estimate` knows the ones trained on.
        description: What a user should know about the dataset.
    """

    problem: Problem
    digests: dict[str, str]
    fingerprints: dict[str, Any] | None = None
    description: str = ""

    def record(self, folder: RunFolder) -> None:
        record = {"format": checkpoints.FORMAT, "digests": self.digests}
        write_whole(folder.inputs, json.dumps(record, indent=2) + "\n")
        if self.fingerprints is not None:
            np.savez(folder.fingerprints, **self.fingerprints)

    def check_unchanged(self, folder: RunFolder) -> None:
        """Other data would split differently, and put training rows into the test."""
        record = json.loads(folder.inputs.read_text(encoding="utf-8"))
        checkpoints.check_format(record.get("format"), folder.inputs)
        for key, digest in record["digests"].items():
            if self.digests.get(key) != digest:
                raise UserError(
                    f"The data at '{key}' in {folder.recipe} has changed since the run began. "
                    "Restore it, point that key at a copy of the original, or start a new run."
                )


def read(recipe: Recipe) -> Inputs:
    env, params, digests = None, None, {}
    if recipe.env is not None:
        from jaxrl.env import registry

        env, params = registry.make(**dict(recipe.env))
        if getattr(recipe.env, "data", None):
            digests["env.data"] = _digest(params)
    if recipe.dataset is None:
        return Inputs(Problem(env, params), digests)

    from jaxrl.data import load, provenance

    data = load.load_dataset(recipe.dataset, actions=env and env.action_spec(params))
    digests["dataset.path"] = _digest((data.transitions, data.episode, data.partition.part))
    splits = data.split()
    counts = (f"{part.num_episodes:,} for {name}" for name, part in splits._asdict().items())
    description = f"{data.describe()}\nEpisodes: {', '.join(counts)}."
    return Inputs(Problem(env, params, splits), digests, provenance.fingerprints(data), description)


def _digest(tree: Any) -> str:
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        digest.update(np.ascontiguousarray(leaf))
    return digest.hexdigest()
