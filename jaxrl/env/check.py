"""`check_env`: the usual mistakes in a hand-written environment, each with its remedy."""

import contextlib
import dataclasses
import functools
import random
import re
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments import environment, spaces

from jaxrl.core import trees
from jaxrl.core.actions import ActionSpec, Continuous
from jaxrl.core.errors import UserError
from jaxrl.env import rollout
from jaxrl.env.adapter import Forwarding, adapt
from jaxrl.env.base import Environment
from jaxrl.env.game import Game
from jaxrl.policies.actor import Uniform

LANES, STEPS = 32, 256
_LIBRARY = re.compile(r"[/\\](jax|numpy|gymnax|jaxrl.env)[/\\]|contextlib")
_NEEDS_A_VALUE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


def check_env(env: Any, params: Any = None) -> None:
    """Trace an environment and play it at random. A UserError lists what is wrong with it.

    Args:
        env: A gymnax environment, ours included, or its class.
        params: By default, its `default_params`.
    """
    given = env() if isinstance(env, type) else env
    env = adapt(given)
    params = env.default_params if params is None else params
    # Each kind of check needs the ones before it to have passed.
    for faults in (_contract_faults, _impurities, _faults_in_play):
        with tracing(env.name):
            found = list(dict.fromkeys(faults(env, params)))
        if found:
            raise UserError("\n- ".join([f"{env.name} needs fixing:", *found]))


@contextlib.contextmanager
def tracing(what: str) -> Iterator[None]:
    """Turn JAX's complaint about plain Python in `what` into the place and the remedy."""
    try:
        yield
    except _NEEDS_A_VALUE as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if not _LIBRARY.search(frame.filename)]
        where = f", in {own[-1].filename}, line {own[-1].lineno}: {own[-1].line}" if own else "."
        raise UserError(
            f"{what} needs a traced array's value{where}\n"
            "Use jnp.where for `if`, & and | for `and` and `or`, jax.numpy for "
            "NumPy, and astype for int() and float(). A size in the params must be declared with "
            "struct.field(pytree_node=False)."
        ) from None


def mask_fault(mask: Any, actions: ActionSpec) -> str | None:
    if mask is None:
        return None
    if isinstance(actions, Continuous):
        return "action_mask gives a mask, but the actions are continuous. Return None."
    if mask.shape == (actions.size,) and mask.dtype == bool:
        return None
    return (
        f"action_mask gives {_describe(mask)}. It must give one bool for each of {actions.size} "
        "discrete actions, with several heads' masks end to end."
    )


def _describe(leaf: Any) -> str:
    return f"{leaf.dtype}{list(leaf.shape)}"


def _shapes(env: Environment, method: str, *arguments: Any) -> Any:
    with tracing(f"{env.name}.{method}"):
        try:
            return jax.eval_shape(lambda *given: getattr(env, method)(*given), *arguments)
        except NotImplementedError:
            raise UserError(f"{env.name} has no {method}. Write it.") from None


def _written(env: Environment) -> Any:
    """The user's own object."""
    return env.inner if isinstance(env, Forwarding) else env


def _contract_faults(env: Environment, params: Any) -> Iterator[str]:
    if not hasattr(params, "max_steps_in_episode") or jax.tree_util.all_leaves([params]):
        yield "The params must be a flax.struct.dataclass with a field max_steps_in_episode."
        return
    for name, leaf in trees.by_path(params).items():
        if not isinstance(leaf, int | float | np.generic | np.ndarray | jax.Array):
            yield f"params.{name} is no array. Declare it with struct.field(pytree_node=False)."
            return
    try:
        actions = env.action_spec(params)
    except NotImplementedError:
        yield "It has no action_space(params). Return one of gymnax's spaces from it."
        return
    key = jax.random.key(0)
    with _python_state_kept(_written(env)):
        start = _shapes(env, "reset_env", key, params)
        if not isinstance(start, tuple) or len(start) != 2:
            yield "reset_env must return (obs, state)."
            return
        stepped = _shapes(env, "step_env", key, start[1], env.blank_action(params), params)
    if not isinstance(stepped, tuple) or len(stepped) != 5 or not isinstance(stepped[4], dict):
        yield (
            "step_env must return (obs, state, reward, terminated, info), with a dict as info. "
            "The time limit and the reset are added for you."
        )
        return
    for name, first, later in zip(("obs", "state"), start, stepped, strict=False):
        yield from _drift(name, first, later)
    for name, value in zip(("reward", "terminated"), stepped[2:], strict=False):
        if value.size != 1:
            yield f"{name} is {_describe(value)}. Give one number: lanes are batched for you."
    if _keeps_gymnax_s_clock(env) and not hasattr(start[1], "time"):
        yield "The state needs a field `time`, which starts at 0 and grows by 1 in step_env."
    if fault := mask_fault(_shapes(env, "action_mask", start[1], params), actions):
        yield fault
    with contextlib.suppress(NotImplementedError):
        space = env.observation_space(params)
        if isinstance(space, spaces.Box) and tuple(space.shape) != getattr(start[0], "shape", None):
            shapes = ", ".join(map(_describe, jax.tree.leaves(start[0])))
            yield f"observation_space has shape {space.shape}, but obs is {shapes}. Correct one."
    if isinstance(env, Game):
        if _shapes(env, "player", start[1], params).shape:
            yield "player must give one number, the seat to move."
        if jnp.shape(stepped[4].get("rewards", 0)) != (len(env.seats),):
            yield f'info["rewards"] must hold one reward for each of the {len(env.seats)} seats.'
    if env.num_instances(params):
        instance = _shapes(env, "reset_instance", key, jnp.int32(0), params)
        yield from _drift("(obs, state)", instance, stepped[:2], "reset_instance")


def _keeps_gymnax_s_clock(env: Environment) -> bool:
    return type(_written(env)).is_truncated is environment.Environment.is_truncated


def _drift(name: str, first: Any, later: Any, origin: str = "reset_env") -> Iterator[str]:
    if not trees.same_structure(first, later):
        yield (
            f"{name} has the parts {list(trees.by_path(first))} after {origin}, but "
            f"{list(trees.by_path(later))} after step_env. Build both in the same way."
        )
        return
    for (path, one), other in zip(
        trees.by_path(first).items(), jax.tree.leaves(later), strict=True
    ):
        where = f"{name}.{path}".rstrip(".")
        change = f"{where} is {_describe(one)} after {origin}, but {_describe(other)} after a step."
        if one.shape != other.shape:
            yield f"{change} Keep one shape: pad it, or update it with .at[index].set(value)."
        elif one.dtype != other.dtype:
            yield f"{change} Keep one dtype: make it with dtype=jnp.{other.dtype}, or use astype."


@contextlib.contextmanager
def _python_state_kept(thing: Any) -> Iterator[None]:
    """Undo assignments to its attributes, which would otherwise keep tracers."""
    before = dict(vars(thing))
    try:
        yield
    finally:
        vars(thing).clear()
        vars(thing).update(before)


def _python_randomness() -> Any:
    return random.getstate(), repr(np.random.get_state())


def _program(function: Callable[..., Any], *arguments: Any) -> tuple[str, str]:
    traced = jax.make_jaxpr(lambda *given: function(*given))(*arguments)
    return re.sub(r"0x\w+", "", str(traced)), trees.digest(traced.consts)


def _impurities(env: Environment, params: Any) -> Iterator[str]:
    key, own = jax.random.key(0), _written(env)
    with _python_state_kept(own):
        state = _shapes(env, "reset_env", key, params)[1]
    calls = {
        "reset_env": (key, params),
        "step_env": (key, state, env.blank_action(params), params),
    }
    for name, arguments in calls.items():
        with _python_state_kept(own):
            _program(getattr(env, name), *arguments)  # It may fill a cache, once.
            attributes, randomness = dict(vars(own)), _python_randomness()
            programs = {_program(getattr(env, name), *arguments) for _ in range(2)}
            changed = [
                attribute
                for attribute, value in vars(own).items()
                if value is not attributes.get(attribute)
            ]
        once = "which would happen only once, when it is compiled"
        if changed:
            yield f"{name} sets self.{changed[0]}, {once}. Keep what changes in the state."
        elif len(programs) > 1 or randomness != _python_randomness():
            yield (
                f"{name} is impure: it uses Python's or NumPy's randomness, a clock or a global, "
                f"{once}. Draw from `key` with jax.random, and keep what changes in the state."
            )


@functools.partial(jax.jit, static_argnames=("env", "actions"))
def _play(env: Environment, actions: ActionSpec, params: Any) -> tuple[Any, Any]:
    actor, (start_key, key) = Uniform(actions), jax.random.split(jax.random.key(0))
    lanes = rollout.start(env, params, actor, start_key, LANES)

    def step(lanes: rollout.Lanes, draws: rollout.Draws) -> tuple[rollout.Lanes, Any]:
        later, moved = rollout.step(env, params, actor, lanes, draws)
        numbers = {"obs": (moved.obs, moved.next_obs), "reward": moved.reward}
        numbers |= {f"count '{name}'": count for name, count in (moved.counts or {}).items()}
        seen = {
            "finite": {name: trees.all_finite(part) for name, part in numbers.items()},
            "stuck": False if moved.mask is None else ~moved.mask.any(axis=-1).all(),
            "cut_off": (moved.truncated & ~moved.terminated).any(),
        }
        if _keeps_gymnax_s_clock(env):
            seen["timed"] = (moved.done | (later.state.time > lanes.state.time)).all()
        return later, seen

    return jax.lax.scan(step, lanes, rollout.draw(env, params, actor, lanes, key, STEPS))[1]


def _inherits_the_limit(params: Any) -> bool:
    fields = {field.name: field for field in dataclasses.fields(environment.EnvParams)}
    own = getattr(params, "__dataclass_fields__", {}).get("max_steps_in_episode")
    return own is fields["max_steps_in_episode"] and params.max_steps_in_episode == 1


def _faults_in_play(env: Environment, params: Any) -> Iterator[str]:
    seen: Any = jax.device_get(_play(env, env.action_spec(params), params))
    if _inherits_the_limit(params) and seen["cut_off"].any():
        yield (
            "Every episode is cut off after 1 step, the time limit that gymnax's EnvParams hands "
            "down. Declare `max_steps_in_episode: int = 200`, say, in your own params class, and "
            "return that class from default_params."
        )
    if not np.all(seen.get("timed", True)):
        yield "state.time does not grow, so the time limit never comes. Add 1 to it in step_env."
    if seen["stuck"].any():
        yield (
            f"The mask had no legal action on step {seen['stuck'].argmax() + 1} of random play, "
            "before the episode had ended. End the episode there, or allow an action that passes."
        )
    for name, finite in seen["finite"].items():
        if not finite.all():
            yield (
                f"The {name} was NaN or infinite on step {finite.argmin() + 1} of random play. "
                "Look for a division by zero, or the log or root of a negative number."
            )
