"""`run.reuse`: take an earlier run's clone and critics, if this run would only fit them again."""

import dataclasses
from typing import Any

from jaxrl.core.errors import UserError
from jaxrl.runs.folder import RunFolder, read_record
from jaxrl.runs.inputs import Inputs
from jaxrl.runs.recipe import Recipe, resolve
from jaxrl.runs.saved import StageResult
from jaxrl.runs.stages import offline_stages

REUSABLE = ("bc", "critics")
INTERFACE = ("observations", "actions", "masked", "columns")


@dataclasses.dataclass(frozen=True)
class Reused:
    """Finished stages, the folder that has their lines of metrics, and a note for the user."""

    results: dict[str, StageResult] = dataclasses.field(default_factory=dict)
    folder: RunFolder | None = None
    description: str = ""


def find(inputs: Inputs) -> Reused:
    """The clone, and the critics too if their settings are the same. With neither, a refusal."""
    recipe = inputs.recipe
    if recipe.run.reuse is None:
        return Reused()
    folder = RunFolder.open(recipe.run.reuse)
    earlier = resolve(folder.recipe)

    def refusal(cause: str) -> UserError:
        return UserError(f"Nothing in {folder.path} can be reused: {cause}. Remove 'run.reuse'.")

    if not all(
        offline_stages(r.stages) and next(iter(r.stages)) == "bc" for r in (recipe, earlier)
    ):
        raise refusal('both runs must start with the stages "bc" and "critics"')
    if read_record(folder.inputs)["digests"]["dataset.path"] != inputs.digests["dataset.path"]:
        raise refusal("it was trained on other data, or on another split of it")
    results: dict[str, StageResult] = {}
    note = ""
    for name in REUSABLE:
        cause = _difference(_settings(earlier, name), _settings(recipe, name))
        if not folder.policies(name).is_dir():
            cause = f"its {name} stage has not finished"
        if cause and not results:
            raise refusal(cause)
        if cause:
            note = f" The {name} are fitted anew: {cause}."
            break
        result = StageResult.load(folder.policies(name))
        theirs, ours = result.policies.spec, inputs.problem.policy_spec(recipe.network)
        if any(getattr(theirs, part) != getattr(ours, part) for part in INTERFACE):
            raise refusal("its policy has other features, masks or action bounds")
        report = result.report | {"reused_from": str(folder.path)}
        results[name] = dataclasses.replace(result, report=report)
    return Reused(results, folder, f"Reusing {' and '.join(results)} from {folder.path}.{note}")


def _settings(recipe: Recipe, stage: str) -> dict[str, Any]:
    tables = {"network": recipe.network, stage: recipe.stages[stage]}
    keys = {f"{name}.{key}": value for name, table in tables.items() for key, value in table}
    return {"seed": recipe.outline.seed, "seeds": recipe.outline.seeds, **keys}


def _difference(theirs: dict[str, Any], ours: dict[str, Any]) -> str | None:
    changed = (key for key in ours if ours[key] != theirs[key])
    return next(
        (f"'{key}' was {theirs[key]!r} there and is {ours[key]!r}" for key in changed), None
    )
