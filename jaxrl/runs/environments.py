"""A run's environment: the one that its recipe names, or the one that its dataset records."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import jax

from jaxrl.core import compiled, references, trees
from jaxrl.core.actions import action_shape
from jaxrl.core.errors import UserError
from jaxrl.env import check, host, registry, spec
from jaxrl.env.adapter import adapt
from jaxrl.policies.actor import Rule, as_actors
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
    env = given[0] if isinstance(given, tuple) else given
    kind = env if isinstance(env, type) else type(env)
    references.refresh(kind)
    return OBJECT + kind.__name__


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
        problem.baselines |= as_actors({"teacher": references.find(settings.teacher)})
    if settings.teacher is not None or registry.is_reference(settings.name):
        _check_rules(problem)
    return problem


def _given_object(settings: EnvSettings, given: Any) -> tuple[Any, Any]:
    if given is None:
        raise UserError(
            f"This run was given a {settings.name.removeprefix(OBJECT)} in Python. Pass it again, "
            "as in jaxrl.resume(path, env=...)."
        )
    env, params = given if isinstance(given, tuple) else (given, None)
    env = env() if isinstance(env, type) else env
    if not hasattr(env, "step_env"):
        raise UserError(f"env= takes a gymnax environment, and {type(env).__name__} is not one.")
    params = env.default_params if params is None else params
    return adapt(env), registry.configured(params, settings.options)


def _check_rules(problem: Problem) -> None:
    """Trace the baselines that are plain functions, whose mistakes would show only later."""
    view = spec.first_view(problem.env, problem.params)
    shape = action_shape(problem.env.action_spec(problem.params))
    for name, actor in problem.baselines.items():
        if not isinstance(rule := actor.chosen(), Rule):
            continue
        who = f"The {name} of {problem.env.name}"
        try:
            with check.tracing(who):
                action = jax.eval_shape(functools.partial(rule.choose, rule.params), *view)
        except TypeError as error:
            if "positional argument" not in str(error):
                raise
            raise UserError(f"{who} must take (obs, mask): {error}.") from None
        if action.shape != shape:
            raise UserError(f"{who} gives an action of shape {action.shape}; it must be {shape}.")


def _plain_settings(params: Any) -> list[Any]:
    """The texts, numbers and flags in a dataclass, which include those that are not its leaves."""
    if dataclasses.is_dataclass(params):
        return [_plain_settings(getattr(params, f.name)) for f in dataclasses.fields(params)]
    if isinstance(params, tuple):
        return [_plain_settings(part) for part in params]
    return [params] if isinstance(params, str | int | float) else []


def digests(settings: EnvSettings | None, problem: Problem) -> dict[str, str]:
    """Hashes of the params, if they come from files or code that can change behind a run."""
    if settings is not None and settings.options.get("data"):
        return {"env.data": trees.digest(problem.params)}
    if settings is not None and registry.is_reference(settings.name):
        return {"env.name": trees.digest((problem.params, repr(_plain_settings(problem.params))))}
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
        fitting = problem.policy_spec(recipe.network)
        data.check_fits(fitting.observations, fitting.actions)
    except UserError as error:
        return *without, (
            f"The data records the environment {name}, which cannot be used: {error} "
            "Scores will come from the test episodes, unless you set env.name."
        )
    note = f"Scores will come from {name}, which the data records."
    data = dataclasses.replace(data, actions=fitting.actions)
    return dataclasses.replace(recipe, env=settings), problem, data, note
