"""Many lanes of one environment, stepped together and reset as their episodes end."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl.core import sharding, trees
from jaxrl.core.transitions import Transitions
from jaxrl.env.base import Environment
from jaxrl.policies.actor import Actor
from jaxrl.policies.torsos import History

# Resets of up to this many numbers are drawn for a whole rollout at once, which takes the random
# generator out of the loop. Larger ones would cost more in memory traffic than that saves.
SMALL_RESET = 64


class Lanes(struct.PyTreeNode):
    """Episodes in progress: the observation, state and actor's memory of each lane, `[N, ...]`."""

    obs: Any
    state: Any
    carry: Any


class Draws(struct.PyTreeNode):
    """The randomness of a rollout, `[T, N, ...]`. `fresh` holds the resets, if they are small."""

    noise: Any
    step_keys: jax.Array
    reset_keys: jax.Array
    fresh: Any


def start(env: Environment, params: Any, actor: Actor, key: jax.Array, lanes: int) -> Lanes:
    obs, state = jax.vmap(env.reset, (0, None))(jax.random.split(key, lanes), params)
    return Lanes(obs, state, actor.initial_carry(lanes))


def draw(
    env: Environment, params: Any, actor: Actor, lanes: Lanes, key: jax.Array, steps: int
) -> Draws:
    shape = steps, trees.length(lanes.obs)
    noise_key, step_key, reset_key = jax.random.split(key, 3)
    reset_keys = jax.random.split(reset_key, shape)
    fresh = None
    if (
        sum(leaf.size for leaf in jax.tree.leaves((lanes.obs, lanes.state)))
        <= SMALL_RESET * shape[1]
    ):
        fresh = jax.vmap(jax.vmap(lambda key: env.reset_env(key, params)))(reset_keys)
    return Draws(
        actor.noise(noise_key, shape), jax.random.split(step_key, shape), reset_keys, fresh
    )


def step(
    env: Environment, params: Any, actor: Actor, lanes: Lanes, draws: Draws
) -> tuple[Lanes, Transitions]:
    """Move every lane by one step, using one step's slice of the draws."""
    lanes, draws = sharding.spread((lanes, draws))
    legal = jax.vmap(env.legal_actions, (0, None))
    mask = legal(lanes.state, params)
    carry, action, log_prob = actor.decide(lanes.carry, lanes.obs, mask, draws.noise)
    outcome = jax.vmap(env.advance, (0, 0, 0, None))(draws.step_keys, lanes.state, action, params)
    fresh = draws.fresh or jax.vmap(env.reset_env, (0, None))(draws.reset_keys, params)
    obs, state = jax.vmap(env.restart_if_done)(outcome, fresh)
    transitions = Transitions(
        obs=lanes.obs,
        action=action,
        reward=outcome.reward,
        terminated=outcome.terminated,
        truncated=outcome.truncated,
        next_obs=outcome.obs,
        mask=mask,
        next_mask=legal(outcome.state, params),
        log_prob=log_prob,
        counts=jax.tree.map(lambda count: count.astype(jnp.float32), outcome.info.get("counts")),
    )
    carry = trees.select(transitions.done, actor.initial_carry(len(action)), carry)
    return Lanes(obs, state, carry), transitions


def rollout(
    env: Environment, params: Any, actor: Actor, lanes: Lanes, key: jax.Array, steps: int
) -> tuple[Lanes, Transitions]:
    """Move every lane by `steps` steps. The transitions are `[steps, N, ...]`."""
    draws = draw(env, params, actor, lanes, key, steps)
    return jax.lax.scan(lambda *inputs: step(env, params, actor, *inputs), lanes, draws)


def history(before: Lanes, steps: Transitions) -> History | None:
    """What a recurrent policy needs to read its rollout again. None if it has no memory."""
    if before.carry is None:
        return None
    return History(before.carry, jnp.roll(steps.done, 1, axis=0).at[0].set(False).T)


def as_rows(tree: Any, history: History | None) -> Any:
    """`[T, N, ...]` as the units of a shuffle: `[T N, ...]`, or whole lanes `[N, T, ...]`."""
    if history is None:
        return trees.merge_leading_axes(tree)
    return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), tree)
