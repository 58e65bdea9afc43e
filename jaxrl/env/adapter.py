"""Any gymnax environment under our contract."""

import dataclasses
from typing import Any

import jax

from jaxrl.env.base import Environment


@dataclasses.dataclass(frozen=True)
class Adapted(Environment):
    """A plain gymnax environment: no masks, baselines or counts."""

    inner: Any

    @property
    def name(self) -> str:
        return self.inner.name

    @property
    def default_params(self) -> Any:
        return self.inner.default_params

    @property
    def num_actions(self) -> int:
        return self.inner.num_actions

    def step_env(self, key: jax.Array, state: Any, action: Any, params: Any) -> Any:
        return self.inner.step_env(key, state, action, params)

    def reset_env(self, key: jax.Array, params: Any) -> Any:
        return self.inner.reset_env(key, params)

    def observe(self, key: jax.Array, state: Any, action: Any, params: Any) -> Any:
        return self.inner.observe(key, state, action, params)

    def is_truncated(self, state: Any, params: Any) -> jax.Array:
        return self.inner.is_truncated(state, params)

    def is_terminated(self, state: Any, params: Any) -> jax.Array:
        return self.inner.is_terminated(state, params)

    def action_space(self, params: Any) -> Any:
        return self.inner.action_space(params)

    def observation_space(self, params: Any) -> Any:
        return self.inner.observation_space(params)

    def state_space(self, params: Any) -> Any:
        return self.inner.state_space(params)


def adapt(env: Any) -> Environment:
    return env if isinstance(env, Environment) else Adapted(env)
