"""A run's environment: the one that its recipe names, or the one that its dataset records."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from jaxrl.core import compiled, references, trees
from jaxrl.core.errors import UserError
from jaxrl.env import check, host, registry
from jaxrl.env.adapter import adapt
from jaxrl.policies.actor import Rule
from jaxrl.runs.problem import Problem
from jaxrl.runs.recipe import EnvSettings, Recipe

if TYPE_CHECKING:
    from jaxrl.data.dataset import Dataset


# Begins the `env.name` of an object, which no recipe can describe.
OBJECT = "object:"


def name_of(given: Any) -> str:
    """The `env.name` for a name, a class, an environment or a pair `(env, params)`."""
    if isinstance(given, str | type):
        return references.name_of(given)
    return OBJECT + type(given[0] if isinstance(given, tuple) else given).__name__


def make(settings: EnvSettings | None, given: Any = None) -> Problem:
    """A problem with no dataset yet. `given` is what the caller passed as `env=`."""
    compiled.make_room()
    if given is not None and name_of(given) != (recorded := settings and settings.name):
        raise UserError(f"The run's environment is {recorded}, not {name_of(given)}.")
    if settings is None:
        return Problem(None, None)
    if settings.name.startswith(OBJECT):
        env, params = _given_object(settings, given)
    elif registry.kind(settings.name) == "host":
        if settings.teacher is not None:
            raise UserError("env.teacher needs a JAX environment, and this one is Gymnasium's.")
        return Problem(None, None, host=host.make(settings.name, **settings.options))
    else:
        env, params = registry.make(settings.name, **settings.options)
    if registry.is_reference(settings.name):
        check.check_env(env, params)
    problem = Problem.of(env, params)
    if settings.teacher is not None:
        problem.baselines["teacher"] = _teacher(settings.teacher, problem)
    return problem


def _given_object(settings: EnvSettings, given: Any) -> tuple[Any, Any]:
    if given is None:
        raise UserError(
            f"This run was given a {settings.name.removeprefix(OBJECT)} in Python. Pass it again, "
            "as in jaxrl.resume(path, env=...)."
        )
    env, params = given if isinstance(given, tuple) else (given, None)
    if not hasattr(env, "step_env"):
        raise UserError(f"env= takes a gymnax environment, and {type(env).__name__} is not one.")
    params = env.default_params if params is None else params
    return adapt(env), registry.configured(params, settings.options)


@dataclasses.dataclass(frozen=True)
class _WithoutParams:
    choose: Callable[[Any, Any], Any]

    def __call__(self, _: None, obs: Any, mask: Any) -> jax.Array:
        return jnp.asarray(self.choose(obs, mask))


def _teacher(name: str, problem: Problem) -> Rule:
    teacher = Rule(_WithoutParams(references.find(name)))
    with check.tracing(f"The teacher {name}"):
        try:
            jax.eval_shape(lambda *view: teacher.choose(None, *view), *problem.first_view())
        except TypeError as error:
            if "positional argument" not in str(error):
                raise
            raise UserError(f"The teacher {name} must take (obs, mask): {error}.") from None
    return teacher


def digests(settings: EnvSettings | None, problem: Problem) -> dict[str, str]:
    """Hashes of the params, if they come from files or code that can change behind a run."""
    if settings is not None and settings.options.get("data"):
        return {"env.data": trees.digest(problem.params)}
    if settings is not None and registry.is_reference(settings.name):
        return {"env.name": trees.digest(problem.params)}
    return {}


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
        if registry.is_reference(name):
            raise UserError("Its name would import a module, which a file may not.")
        settings = EnvSettings.model_validate({**data.env.options, "name": name, "teacher": None})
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
