"""The tasks as pure steps on MJX, which is imported only when one is made."""

import dataclasses
import functools
from collections.abc import Callable
from importlib import resources
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
from flax import struct
from gymnax.environments import spaces

from jaxrl.env import host
from jaxrl.env.base import Environment

from . import rules, tasks
from .tasks import Task


@struct.dataclass
class Params:
    """`model` is an `mjx.Model`, whose masses, frictions and so on can be replaced or vmapped."""

    model: Any
    max_steps_in_episode: int = tasks.TIME_LIMIT


@struct.dataclass
class State:
    """All that MJX cannot work out again, each `[joints]`.

    Attributes:
        acceleration: The constraint solver's last answer, which is its next first guess.
    """

    position: jax.Array
    velocity: jax.Array
    acceleration: jax.Array
    time: jax.Array


@dataclasses.dataclass(frozen=True)
class Locomotion(Environment):
    """One of Gymnasium's planar MuJoCo tasks."""

    task: Task

    @property
    def name(self) -> str:
        return self.task.name

    @property
    def default_params(self) -> Params:
        return Params(_model(self.task))

    @property
    def num_actions(self) -> int:
        return self.default_params.model.nu

    def gymnasium_twin(self, params: Params) -> tuple[str, dict[str, Any]]:
        """The same task on MuJoCo's C simulator. It knows nothing of changes to `params.model`."""
        return self.task.twin, {"max_episode_steps": int(params.max_steps_in_episode)}

    def reset_env(self, key: jax.Array, params: Params) -> tuple[jax.Array, State]:
        position, velocity = rules.start(self.task, key, params.model.qpos0)
        state = State(position, velocity, jnp.zeros_like(velocity), jnp.int32(0))
        return rules.observe(self.task, position, velocity), state

    def step_env(self, key: jax.Array, state: State, action: Any, params: Params) -> Any:
        # The floor is the same everywhere. Starting each step at x = 0 keeps float32's precision,
        # which a few hundred metres out would blur the contacts and the speed.
        centred = dataclasses.replace(state, position=state.position.at[0].set(0.0))
        moved = simulate(params.model, centred, action, self.task.substeps)
        speed = moved.position[0] / (self.task.substeps * params.model.opt.timestep)
        state = dataclasses.replace(
            moved, position=moved.position.at[0].add(state.position[0]), time=state.time + 1
        )
        ended = self.is_terminated(state, params)
        obs = rules.observe(self.task, state.position, state.velocity)
        return obs, state, rules.reward(self.task, speed, action, ~ended), ended, {}

    def is_terminated(self, state: State, params: Params) -> jax.Array:
        return ~rules.is_healthy(self.task, state.position, state.velocity)

    def action_space(self, params: Params) -> spaces.Box:
        return spaces.Box(-1.0, 1.0, (params.model.nu,), jnp.float32)

    def observation_space(self, params: Params) -> spaces.Box:
        return spaces.Box(-np.inf, np.inf, (params.model.nq + params.model.nv - 1,), jnp.float32)


@functools.partial(jax.jit, static_argnames="substeps")
def simulate(model: Any, state: State, action: jax.Array, substeps: int) -> State:
    """Hold `action` for `substeps` steps of physics."""
    hold: Callable[..., State] = functools.partial(_hold, substeps=substeps)
    if jax.default_backend() == "cpu":
        # jaxlib shares a large batch of Cholesky factorisations among its threads and waits for
        # them. When every thread waits so, the program hangs. One lane at a time is never shared.
        hold = jax.custom_batching.sequential_vmap(hold)
    return hold(model, state, action)


def _hold(model: Any, state: State, action: jax.Array, substeps: int) -> State:
    from mujoco import mjx

    blank = mjx.make_data(model)

    def substep(state: State, _: None) -> tuple[State, None]:
        data = blank.replace(
            qpos=state.position, qvel=state.velocity, qacc_warmstart=state.acceleration, ctrl=action
        )
        # Reduced-precision products, an accelerator's default, make the contact solver unstable.
        with jax.default_matmul_precision("highest"):
            data = mjx.step(model, data)
        return State(data.qpos, data.qvel, data.qacc_warmstart, state.time), None

    return jax.lax.scan(substep, state, length=substeps)[0]


@functools.cache
def _model(task: Task) -> Any:
    mujoco, mjx = (host.import_mujoco(task.name, module) for module in ("mujoco", "mujoco.mjx"))
    file = resources.files("gymnasium") / "envs" / "mujoco" / "assets" / task.model_file
    with jax.ensure_compile_time_eval():  # The first call may come from inside a trace.
        return mjx.put_model(mujoco.MjModel.from_xml_string(file.read_text()), impl="jax")


def _factory(task: Task) -> Callable[..., tuple[Locomotion, Params]]:
    def make(
        max_steps_in_episode: pydantic.PositiveInt = tasks.TIME_LIMIT,
    ) -> tuple[Locomotion, Params]:
        return Locomotion(task), Params(_model(task), max_steps_in_episode)

    return make


hopper = _factory(tasks.HOPPER)
halfcheetah = _factory(tasks.HALFCHEETAH)
walker2d = _factory(tasks.WALKER2D)
