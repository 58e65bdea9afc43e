"""Tiny environments whose right answers are known."""

import dataclasses

import gymnax
import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import spaces

import jaxrl
from jaxrl.policies.actor import Rule
from jaxrl.policies.networks import NetworkSettings
from jaxrl.policies.policy import Policy
from jaxrl.runs.problem import Problem


@struct.dataclass
class Params:
    max_steps_in_episode: int = 5
    ends_at: int = 1_000_000
    reward_scale: float = 1.0
    offset: float = 0.0
    clock: float = 1.0
    nan_from: int = 1_000_000
    stuck_from: int = 1_000_000
    teacher_shift: int = 0


@struct.dataclass
class State:
    time: jax.Array
    cue: jax.Array
    lifetime: jax.Array


@dataclasses.dataclass(frozen=True)
class Counter(jaxrl.Environment):
    """Observes the time and pays 1 a step. `lifetime` counts steps across resets."""

    @property
    def default_params(self):
        return Params()

    def action_space(self, params):
        return spaces.Discrete(3)

    def get_obs(self, state, params):
        return params.clock * jnp.float32(state.time)[None]

    def reset_env(self, key, params):
        state = State(jnp.int32(0), jax.random.randint(key, (), 0, 3), jnp.int32(0))
        return self.get_obs(state, params), state

    def pay(self, state, action):
        return 1.0, {}

    def step_env(self, key, state, action, params):
        reward, counts = self.pay(state, action)
        reward = jnp.where(state.lifetime >= params.nan_from, jnp.nan, reward * params.reward_scale)
        state = State(state.time + 1, jax.random.randint(key, (), 0, 3), state.lifetime + 1)
        ended = state.time >= params.ends_at
        return self.get_obs(state, params), state, reward, ended, {"counts": counts}

    def carry_over(self, ended, fresh):
        return fresh.replace(lifetime=ended.lifetime)


def follow_cue(shift, obs, mask):
    return (obs["cue"].argmax() + shift) % 3


@dataclasses.dataclass(frozen=True)
class Cue(Counter):
    """Naming the cue pays 1 and the action after it pays 2. The third would pay 9, but is masked.

    The teacher names the cue, so it earns 5 an episode where 10 is possible.
    """

    def get_obs(self, state, params):
        return {"cue": jax.nn.one_hot(state.cue, 3) + params.offset, "nothing": jnp.zeros(0)}

    def action_mask(self, state, params):
        return (jnp.arange(3) != (state.cue + 2) % 3) & (state.lifetime < params.stuck_from)

    def pay(self, state, action):
        distance = (action - state.cue) % 3
        return jnp.array([1.0, 2.0, 9.0])[distance], {"bold": distance == 1, "cheat": distance == 2}

    def baselines(self, params):
        return {"teacher": Rule(follow_cue, params.teacher_shift)}


@dataclasses.dataclass(frozen=True)
class Rationed(Cue):
    """The better action may be taken on at most 40% of steps."""

    def metrics(self, totals):
        return {"bold_share": totals["bold"] / totals["length"]}

    def limits(self, params):
        return {"bold_share": 0.4}


@dataclasses.dataclass(frozen=True)
class Aim(Counter):
    """One continuous action in [10, 30]; the best is 24."""

    def action_space(self, params):
        return spaces.Box(10.0, 30.0, (1,))

    def pay(self, state, action):
        return -jnp.square(action[0] - 24), {"action": action[0]}


for probe in (Counter, Cue, Rationed, Aim):
    gymnax.register(f"Probe{probe.__name__}", probe)

create_policy = jax.jit(Policy.create, static_argnums=1)


def new_policy(env, params=None, **network):
    spec = Problem(env, params or Params()).policy_spec(NetworkSettings(hidden=(16,), **network))
    return create_policy(jax.random.key(0), spec)
