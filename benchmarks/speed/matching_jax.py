"""The matching task in JAX, to be mixed into either gymnax version's base class."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import spaces

from . import matching


class State(struct.PyTreeNode):
    time: jax.Array
    request: jax.Array


class Params(struct.PyTreeNode):
    tables: matching.Tables
    # Out of reach, since the last step is a termination and no time limit.
    max_steps_in_episode: int = matching.LENGTH + 1


class Matching:
    name = "Matching"
    num_actions = matching.ACTIONS

    @property
    def default_params(self) -> Params:
        return Params(jax.device_put(matching.tables()))

    def action_space(self, params: Params | None = None) -> spaces.Discrete:
        return spaces.Discrete(matching.ACTIONS)

    def observation_space(self, params: Params) -> spaces.Box:
        return spaces.Box(-jnp.inf, jnp.inf, (matching.FEATURES,))

    def get_obs(self, state: State, params: Params) -> jax.Array:
        return jnp.append(params.tables.requests[state.request], state.time / matching.LENGTH)

    def action_mask(self, state: State, params: Params) -> jax.Array:
        return params.tables.legal[state.request]

    def reset_env(self, key: jax.Array, params: Params) -> tuple[jax.Array, State]:
        state = State(jnp.int32(0), _draw(key))
        return self.get_obs(state, params), state

    def step_env(self, key: jax.Array, state: State, action: Any, params: Params) -> Any:
        reward = params.tables.requests[state.request] @ params.tables.items[action]
        state = State(state.time + 1, _draw(key))
        return self.get_obs(state, params), state, reward, state.time == matching.LENGTH, {}


def _draw(key: jax.Array) -> jax.Array:
    return (jax.random.bits(key) % matching.REQUESTS).astype(jnp.int32)
