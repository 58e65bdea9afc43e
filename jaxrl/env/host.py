"""Any Gymnasium environment, stepped on the host, for evaluating and collecting."""

import contextlib
import dataclasses
import functools
import io
import logging
from collections.abc import Iterator
from importlib import metadata
from typing import Any

import gymnasium
import jax
import numpy as np
import pydantic

from jaxrl.core.actions import ActionSpec, Discrete
from jaxrl.core.errors import UserError
from jaxrl.core.imports import extra
from jaxrl.core.settings import Settings, validate
from jaxrl.env import host_spaces
from jaxrl.env.host_lanes import Lanes
from jaxrl.policies.actor import Actor, Uniform
from jaxrl.policies.observations import ObservationSpec

log = logging.getLogger("jaxrl")

PREFIX = "gymnasium:"
# Decisions are made in batches of one size, so that any number of episodes needs one compilation.
LANES = 32


class _TimeLimit(Settings):
    max_episode_steps: pydantic.PositiveInt


@dataclasses.dataclass(frozen=True, eq=False)
class HostEnvironment:
    """A Gymnasium environment's description, and the idle copies of it.

    Attributes:
        name: With its prefix, as in "gymnasium:Hopper-v5".
        options: Keyword arguments of `gymnasium.make`.
        masked: It gives the legal actions in `info["action_mask"]`.
        reference_returns: A random and an expert policy's, if known for the task as it is set up.
    """

    name: str
    options: dict[str, Any]
    observation_spec: ObservationSpec
    action_spec: ActionSpec
    masked: bool
    time_limit: int
    reference_returns: tuple[float, float] | None
    _idle: list[gymnasium.Env] = dataclasses.field(default_factory=list, repr=False)

    @property
    def baselines(self) -> dict[str, Actor]:
        return {"random": Uniform(self.action_spec)}

    @contextlib.contextmanager
    def lanes(self, actor: Actor, key: jax.Array, count: int) -> Iterator[Lanes]:
        """Lend `count` copies, each at the start of an episode. They are kept for the next call."""
        copies = [
            self._idle.pop() if self._idle else _build(self.name, self.options)
            for _ in range(count)
        ]
        try:
            yield Lanes(self.name, copies, self.masked, actor, key, max(count, LANES))
        finally:
            self._idle.extend(copies)

    def close(self) -> None:
        """Release what the idle copies hold. Later calls make new ones."""
        while self._idle:
            self._idle.pop().close()


def make(name: str, **options: Any) -> HostEnvironment:
    """Describe `gymnasium.make(name, **options)`. The name may start with "gymnasium:"."""
    name = PREFIX + name.removeprefix(PREFIX)
    if options.get("render_mode") in (None, "human"):
        options.pop("render_mode", None)  # Datasets record it, and each lane would open a window.
    if "max_episode_steps" in options:
        options |= validate(
            _TimeLimit, {"max_episode_steps": options["max_episode_steps"]}, "env"
        ).model_dump()
    with _build(name, options) as env:
        if env.spec is None or env.spec.max_episode_steps is None:
            raise UserError(
                f"{name} has no time limit, so an episode might never end. "
                "Give it one with --set env.max_episode_steps=N."
            )
        example = host_spaces.blank_observations(name, env.observation_space, ())
        actions = host_spaces.action_spec(name, env.action_space)
        return HostEnvironment(
            name=name,
            options=options,
            observation_spec=ObservationSpec.of(example),
            action_spec=actions,
            masked=isinstance(actions, Discrete) and "action_mask" in env.reset(seed=0)[1],
            time_limit=env.spec.max_episode_steps,
            reference_returns=_reference_returns(env.spec),
        )


def twin(env: Any, params: Any) -> HostEnvironment | None:
    """The host environment that plays the same task faster on this machine, if there is one.

    A JAX environment names it with a method `gymnasium_twin(params) -> (name, options)`.
    """
    if not hasattr(env, "gymnasium_twin") or jax.default_backend() != "cpu":
        return None
    name, options = env.gymnasium_twin(params)
    return make(name, **options)


def play(
    env: HostEnvironment, actor: Actor, key: jax.Array, episodes: int
) -> dict[str, np.ndarray]:
    """The float64 totals `[episodes]` of "return" and "length", each episode played to its end.

    An episode depends on `key` and its number alone, so actors given one key play the same ones.
    """
    returns, lengths = np.zeros((2, episodes))
    with env.lanes(actor, key, min(episodes, LANES)) as lanes:
        while lanes.playing.any():
            playing = lanes.playing.copy()
            numbers = lanes.episode[playing]
            returns[numbers] += lanes.step(episodes).reward[playing]
            lengths[numbers] += 1
    return {"return": returns, "length": lengths}


def import_mujoco(name: str, module: str = "mujoco") -> Any:
    """A module of MuJoCo's, on behalf of the environment `name`, with its chatter in our log."""
    # MJX prints that it lacks Warp, which is not used here, and that would spoil JSON output.
    with contextlib.redirect_stdout(io.StringIO()):
        mujoco, wanted = (extra(own, "locomotion", name) for own in ("mujoco", module))
    # Left alone, it repeats each warning for every lane and writes a file in the working folder.
    if mujoco.get_mju_user_warning() is None:
        mujoco.set_mju_user_warning(_log_once)
    return wanted


@functools.cache
def _log_once(message: str) -> None:
    # What is deprecated is in Gymnasium's model files, where a user can do nothing about it.
    log.log(logging.DEBUG if "deprecated" in message else logging.WARNING, "MuJoCo: %s", message)


def _build(name: str, options: dict[str, Any]) -> gymnasium.Env:
    bare = name.removeprefix(PREFIX)
    if "mujoco" in str(getattr(gymnasium.registry.get(bare), "entry_point", "")):
        import_mujoco(name)
    try:
        return gymnasium.make(bare, **options)
    except (gymnasium.error.Error, ImportError, OSError, TypeError, ValueError) as error:
        raise UserError(f"Gymnasium cannot make {bare}. {error}") from error


def _reference_returns(spec: Any) -> tuple[float, float] | None:
    """Each entry point is a table from Gymnasium names, without their version, to the pair."""
    usual = gymnasium.registry.get(spec.id)
    if not usual or (spec.kwargs, spec.max_episode_steps) != (
        usual.kwargs,
        usual.max_episode_steps,
    ):
        return None
    tables = (entry.load() for entry in metadata.entry_points(group="jaxrl.reference_returns"))
    return next((table[spec.name] for table in tables if spec.name in table), None)
