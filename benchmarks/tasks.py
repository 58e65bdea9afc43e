"""Two small tasks: one needs a memory, and in the other a clone's errors compound."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces

import jaxrl


@struct.dataclass
class Params(environment.EnvParams):
    max_steps_in_episode: int = 100
    delay: int = 10


@struct.dataclass
class State(environment.EnvState):
    hidden: jax.Array


class Recall(jaxrl.Environment):
    """One of four doors is shown once. After a delay, in which only waiting is legal, it pays 1."""

    default_params = Params()

    def action_space(self, params: Params) -> spaces.Discrete:
        return spaces.Discrete(5)

    def action_mask(self, state: State, params: Params) -> jax.Array:
        return (jnp.arange(5) == 4) == (state.time < params.delay)

    def reset_env(self, key: jax.Array, params: Params) -> tuple[jax.Array, State]:
        door = jax.random.randint(key, (), 0, 4)
        return jax.nn.one_hot(door, 4), State(0, door)

    def step_env(self, key: jax.Array, state: State, action: Any, params: Params) -> Any:
        later = state.replace(time=state.time + 1)
        return jnp.zeros(4), later, action == state.hidden, action < 4, {}


class Ridge(jaxrl.Environment):
    """Progress along a winding ridge pays. The teacher never strays, so it shows no recovery."""

    default_params = Params()

    def action_space(self, params: Params) -> spaces.Box:
        return spaces.Box(-1.0, 1.0, (2,))

    def reset_env(self, key: jax.Array, params: Params) -> tuple[jax.Array, State]:
        along = jax.random.uniform(key, maxval=2 * jnp.pi)
        place = jnp.array([along, crest(along)])
        return place, State(0, place)

    def step_env(self, key: jax.Array, state: State, action: Any, params: Params) -> Any:
        along, across = slid(state.hidden) + 0.2 * action
        place = jnp.array([along % (2 * jnp.pi), across])
        fell = jnp.abs(across - crest(along)) > 0.2
        return place, State(state.time + 1, place), action[0], fell, {}


def crest(along: jax.Array) -> jax.Array:
    return 0.5 * jnp.sin(2 * along)


def slid(place: jax.Array) -> jax.Array:
    """The slope doubles any distance from the crest."""
    return place.at[1].add(place[1] - crest(place[0]))


def walker(obs: jax.Array, mask: None) -> jax.Array:
    """Full speed ahead, to the crest."""
    return jnp.array([1.0, jnp.clip((crest(obs[0] + 0.2) - slid(obs)[1]) / 0.2, -1, 1)])
