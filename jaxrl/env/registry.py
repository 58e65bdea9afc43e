"""Environments by name: the `jaxrl.envs` entry-point group, then gymnax's, then Gymnasium's.

"gymnasium:NAME" goes straight to Gymnasium, which matters for names that gymnax has too.
"pgx:NAME" is one of Pgx's games, and any other "module:Class" a user's own environment.
"""

import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable, Mapping
from importlib import metadata
from typing import Any, Literal

import gymnasium
import gymnax
import pydantic
from gymnax.environments import environment

from jaxrl.core import references
from jaxrl.core.errors import UserError, suggest
from jaxrl.core.settings import Settings, validate
from jaxrl.env import host, pgx
from jaxrl.env.adapter import adapt
from jaxrl.env.base import Environment

# gymnax's MNIST bandit fetches its images as it is built, and jaxrl never goes online unasked.
DOWNLOADS_DATA = {"MNISTBandit-bsuite"}


def registered() -> dict[str, metadata.EntryPoint]:
    """Each entry point is a function from keyword options to `(env, params)`."""
    return {entry.name: entry for entry in metadata.entry_points(group="jaxrl.envs")}


def gymnax_names() -> list[str]:
    return [name for name in gymnax.registered_envs if name not in DOWNLOADS_DATA]


def kind(name: str) -> Literal["jax", "host"]:
    """Whether `make` builds it, or `host.make`. An unknown name is refused."""
    if name in registered() or name in gymnax.registered_envs:
        return "jax"
    if name.startswith(host.PREFIX) or name in gymnasium.registry:
        return "host"
    if ":" in name:
        return "jax"
    known = [*registered(), *gymnax_names()]
    hint = suggest(name, [*known, *gymnasium.registry])
    if not hint.startswith("Did you mean"):
        hint = f"{suggest(name, known)} Or name one of Gymnasium's as {host.PREFIX}NAME."
    raise UserError(f"Unknown environment '{name}'. {hint}")


def is_reference(name: str) -> bool:
    """Whether making it imports a module that the name chooses."""
    return ":" in name.removeprefix(host.PREFIX).removeprefix(pgx.PREFIX)


def make(name: str, **options: Any) -> tuple[Environment, Any]:
    """Return `(env, params)`, as `gymnax.make` does.

    The options are a registered environment's own, or fields of a gymnax environment's params.
    """
    if entry := registered().get(name):
        factory = entry.load()
        env, params = factory(**_checked(_signature(factory), options))
        return adapt(env), params
    if name in DOWNLOADS_DATA:
        raise UserError(
            f"{name} downloads its data. To allow that, build it yourself and register it "
            "under another name with gymnax.register."
        )
    if kind(name) == "host":
        raise UserError(
            f"{name} is a Gymnasium environment, which can score and collect but cannot be "
            "compiled for training. Learn from a dataset.path, or choose a JAX environment "
            "from `jaxrl list`."
        )
    if name.startswith(pgx.PREFIX):
        env = pgx.make(name)
    elif ":" in name:
        env = _own_env(references.find(name, environment.Environment))
    else:
        env = _gymnax_env(name)
    return env, configured(env.default_params, options)


def configured(params: Any, options: Mapping[str, Any]) -> Any:
    """The params with some of their plain fields changed."""
    return params.replace(**_checked(_plain_fields(params), options)) if options else params


@functools.cache
def _own_env(kind: type) -> Environment:
    try:
        inspect.signature(kind).bind()
    except TypeError as error:
        raise UserError(
            f"{kind.__name__}() cannot be made by name: it is {error}. Move that into its params, "
            "or pass the object itself, as in jaxrl.train(recipe, env=...)."
        ) from None
    return adapt(kind())


@functools.cache
def _gymnax_env(name: str) -> Environment:
    """One object per name, because each new one would be compiled for anew."""
    return adapt(gymnax.make(name)[0])


def _signature(factory: Callable[..., Any]) -> dict[str, Any]:
    hints = typing.get_type_hints(factory, include_extras=True)
    return {
        name: (hints.get(name, Any), ... if option.default is option.empty else option.default)
        for name, option in inspect.signature(factory).parameters.items()
    }


def _plain_fields(params: Any) -> dict[str, Any]:
    values = {field.name: getattr(params, field.name) for field in dataclasses.fields(params)}
    fields = {
        name: (type(v), v) for name, v in values.items() if type(v) in (bool, int, float, str)
    }
    return fields | {"max_steps_in_episode": (pydantic.PositiveInt, params.max_steps_in_episode)}


def _checked(fields: dict[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    model = pydantic.create_model("Options", __base__=Settings, **fields)
    checked = validate(model, options, "env")
    return {name: getattr(checked, name) for name in options}
