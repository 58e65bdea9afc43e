"""Tiny games whose right play is known."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import spaces

import jaxrl
from jaxrl.policies.actor import Rule


@struct.dataclass
class Params:
    max_steps_in_episode: int = 20


@struct.dataclass
class State:
    time: jax.Array
    player: jax.Array
    number: jax.Array


def leave_a_multiple_of_three(_, obs, mask):
    return jnp.int32(obs.argmax() % 3 == 2)


@dataclasses.dataclass(frozen=True)
class Nim(jaxrl.Game):
    """Take one or two of 4, 5, 7 or 8 stones. Who takes the last wins: with best play, seat 0."""

    @property
    def default_params(self):
        return Params()

    def action_space(self, params):
        return spaces.Discrete(2)

    def player(self, state, params):
        return state.player

    def action_mask(self, state, params):
        return jnp.array([True, state.number > 1])

    def baselines(self, params):
        return dict.fromkeys(["perfect", "teacher"], Rule(leave_a_multiple_of_three))

    def rivals(self, params):
        return ("perfect", "random")

    def reset_env(self, key, params):
        stones = jax.random.choice(key, jnp.array([4, 5, 7, 8]))
        return jax.nn.one_hot(stones, 9), State(jnp.int32(0), jnp.int32(0), stones)

    def step_env(self, key, state, action, params):
        left = state.number - 1 - action
        rewards = (left == 0) * jnp.where(jnp.arange(2) == state.player, 1.0, -1.0)
        later = State(state.time + 1, 1 - state.player, left)
        return (
            jax.nn.one_hot(left, 9),
            later,
            rewards[state.player],
            left == 0,
            {"rewards": rewards},
        )


@dataclasses.dataclass(frozen=True)
class DoubleMove(Nim):
    """Seat 0 moves twice, then seat 1 once. The moves pay (1, 0), (0, 2) and (4, -4)."""

    def step_env(self, key, state, action, params):
        rewards = jnp.array([[1.0, 0.0], [0.0, 2.0], [4.0, -4.0]])[state.time]
        later = State(state.time + 1, jnp.int32(state.time == 1), state.number)
        obs = jax.nn.one_hot(state.number, 9)
        return obs, later, rewards[state.player], state.time == 2, {"rewards": rewards}


@dataclasses.dataclass(frozen=True)
class Signal(jaxrl.Game):
    """A scripted step, then the sender sees a number below 3 and the guesser sees only its word.

    A right guess pays the guesser 1 and the sender 2. The sender has a fourth word that costs it 1.
    On the scripted step, which is the sender's, action 3 would seem to pay 100.
    """

    seats = ("guesser", "sender")

    @property
    def default_params(self):
        return Params()

    def action_space(self, params):
        return spaces.Discrete(4)

    def role_actions(self, role, params):
        return {"guesser": 3, "sender": 4}[role]

    def player(self, state, params):
        return jnp.int32(state.time < 2)

    def scripted(self, state, params):
        return state.time == 0

    def views(self, number, word):
        return {"sender": jax.nn.one_hot(number, 3), "guesser": {"word": jax.nn.one_hot(word, 4)}}

    def reset_env(self, key, params):
        number = jax.random.randint(key, (), 0, 3)
        return self.views(number, -1), State(jnp.int32(0), jnp.int32(0), number)

    def step_env(self, key, state, action, params):
        right = action == state.number
        by_step = [[0, 100 * (action == 3)], [0, -1 * (action == 3)], [right, 2 * right]]
        rewards = jnp.array(by_step, jnp.float32)[state.time]
        obs = self.views(state.number, jnp.where(state.time == 1, action, -1))
        own = rewards[self.player(state, params)]
        return obs, state.replace(time=state.time + 1), own, state.time == 2, {"rewards": rewards}
