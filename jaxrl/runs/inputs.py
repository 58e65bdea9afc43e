"""Reading a recipe's environment and dataset, and noticing later that they have changed."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrl.core import trees
from jaxrl.core.actions import MultiDiscrete
from jaxrl.core.errors import UserError
from jaxrl.runs import environments, hosts, judging
from jaxrl.runs.folder import RunFolder, read_record, write_record
from jaxrl.runs.problem import Problem
from jaxrl.runs.recipe import Recipe
from jaxrl.runs.stages import offline_stages


@dataclasses.dataclass(frozen=True)
class Inputs:
    """A problem, and what a run folder records of the files behind it.

    Attributes:
        recipe: With the environment that the dataset records, if the run is to score in that.
        digests: For each file or folder that was read, a hash of the arrays made from it.
        fingerprints: Of the dataset's rows, by which `estimate` knows the ones trained on.
        description: What a user should know about the dataset.
        files: What the run made and must keep, by name.
    """

    recipe: Recipe
    problem: Problem
    digests: dict[str, str]
    fingerprints: dict[str, Any] | None = None
    description: str = ""
    files: dict[str, bytes] = dataclasses.field(default_factory=dict)

    def record(self, folder: RunFolder) -> None:
        write_record(folder.inputs, {"digests": self.digests})
        for name, content in self.files.items():
            (folder.path / name).write_bytes(content)
        if self.fingerprints is not None:
            np.savez(folder.fingerprints, **self.fingerprints)

    def check_unchanged(self, folder: RunFolder) -> None:
        """Other data would split differently, and put training rows into the test."""
        for key, digest in read_record(folder.inputs)["digests"].items():
            if key == "env.name" and self.digests.get(key) != digest:
                raise UserError(
                    f"The environment's params have changed since the run in {folder.path} began. "
                    "Restore them, or start a new run."
                )
            if self.digests.get(key) != digest:
                raise UserError(
                    f"The data at '{key}' in {folder.recipe} has changed since the run began. "
                    "Restore it, point that key at a copy of the original, or start a new run."
                )


def read_all(
    recipes: Sequence[Recipe], folders: Sequence[RunFolder | None], env: Any
) -> list[Inputs]:
    """`read` and check for each trial. Those with the same sources share one problem."""
    known: dict[str, Inputs] = {}
    every = []
    for recipe, folder in zip(recipes, folders, strict=True):
        sources = repr((recipe.env, recipe.dataset, recipe.collect))
        if recipe.collect is not None and folder is None and hosts.several():
            raise UserError(
                "[collect] works on one host. Make the log there, and set dataset.path."
            )
        if sources not in known:
            known[sources] = found = read(recipe, folder, env)
            found.problem.policy_spec(recipe.network)
            judging.check_names(found.problem, found.recipe.evaluation)
            if recipe.run.episode_log and found.problem.simulator is None:
                raise UserError("'run.episode_log' needs an environment to train in. Remove it.")
        found = known[sources]
        if folder is not None:
            found.check_unchanged(folder)
        adopted: Any = {"env": found.recipe.env, "evaluation": found.recipe.evaluation}
        every.append(dataclasses.replace(found, recipe=dataclasses.replace(recipe, **adopted)))
    return every


def read(recipe: Recipe, folder: RunFolder | None = None, env: Any = None) -> Inputs:
    """`folder` is that of a run that has already begun, and `env` what was passed as `env=`."""
    problem = environments.make(recipe.env, env)
    digests = environments.digests(recipe.env, problem)
    if recipe.dataset is None:
        return Inputs(recipe, problem, digests)

    from jaxrl.data import load, provenance
    from jaxrl.runs import own_log

    actions = problem.policy_spec(recipe.network).actions if problem.playable else None
    if isinstance(actions, MultiDiscrete):
        raise UserError("A dataset cannot hold several action heads. Clone an env.teacher instead.")
    with own_log.located(recipe, folder) as (settings, files):
        data = load.load_dataset(settings, actions=actions)
        fingerprints = provenance.fingerprints(data)  # This reads the file again.
    notes = [data.describe().replace(settings.path, recipe.dataset.path)]
    if recipe.env is None and recipe.evaluation.recorded_env and offline_stages(recipe.stages):
        recipe, problem, data, note = environments.adopt_recorded(recipe, data)
        notes += [note] if note else []
        digests = environments.digests(recipe.env, problem)
    digests["dataset.path"] = trees.digest((data.transitions, data.episode, data.partition.part))
    problem.dataset = splits = data.split()
    counts = (f"{part.num_episodes:,} for {name}" for name, part in splits._asdict().items())
    description = "\n".join([*notes, f"Episodes: {', '.join(counts)}."])
    return Inputs(recipe, problem, digests, fingerprints, description, files)
