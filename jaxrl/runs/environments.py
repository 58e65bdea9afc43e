"""A run's environment: the one that its recipe names, or the one that its dataset records."""

import dataclasses
from typing import TYPE_CHECKING

from jaxrl.core.errors import UserError
from jaxrl.runs.problem import Problem
from jaxrl.runs.recipe import EnvSettings, Recipe

if TYPE_CHECKING:
    from jaxrl.data.dataset import Dataset


def make(settings: EnvSettings | None) -> Problem:
    """A problem with no dataset yet."""
    if settings is None:
        return Problem(None, None)
    from jaxrl.env import host, registry

    if registry.kind(settings.name) == "host":
        return Problem(None, None, host=host.make(**dict(settings)))
    env, params = registry.make(**dict(settings))
    return Problem(env, params, host=host.twin(env, params))


def recorded_name(data: "Dataset") -> str | None:
    """As `env.name` spells it. D4RL and Minari files name Gymnasium's, never gymnax's."""
    if data.env.name is None or data.source.kind == "decision log":
        return data.env.name
    return f"gymnasium:{data.env.name}"


def adopt_recorded(recipe: Recipe, data: "Dataset") -> tuple[Recipe, Problem, "Dataset", str]:
    """Score in the environment that `data` records, if it can be made here and fits the data.

    Returns:
        The recipe with that choice written in, so that a resumed run makes the same one; the
        problem; the data with the environment's action bounds; and a note for the user.
    """
    evaluation = recipe.evaluation.model_copy(update={"recorded_env": False})
    without = dataclasses.replace(recipe, evaluation=evaluation), Problem(None, None), data
    if (name := recorded_name(data)) is None:
        return *without, ""
    try:
        if ":" in name.removeprefix("gymnasium:"):
            raise UserError("Its name would have Gymnasium import a module, which a file may not.")
        settings = EnvSettings.model_validate({**data.env.options, "name": name})
        problem = make(settings)
        spec = problem.policy_spec(recipe.network)
        data.check_fits(spec.observations, spec.actions)
    except UserError as error:
        return *without, (
            f"The data records the environment {name}, which cannot be used: {error} "
            "Scores will come from the test episodes, unless you set env.name."
        )
    note = f"Scores will come from {name}, which the data records."
    data = dataclasses.replace(data, actions=spec.actions)
    return dataclasses.replace(recipe, env=settings), problem, data, note
