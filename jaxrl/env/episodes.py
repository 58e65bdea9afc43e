"""Whole episodes, each played to its end."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import trees
from jaxrl.core.errors import UserError
from jaxrl.env.base import Environment, Outcome
from jaxrl.policies.actor import Actor

# Episodes are played in batches of one size, so that any number of them needs one compilation.
LANES = 256


def step_counts(reward: jax.Array, counts: dict[str, Any] | None) -> dict[str, jax.Array]:
    """What steps add to their episodes' totals: "return", "length" and the environment's counts."""
    counts = {"return": reward, "length": jnp.ones_like(reward), **(counts or {})}
    return {name: jnp.asarray(count, jnp.float32) for name, count in counts.items()}


@functools.partial(jax.jit, static_argnames="env")
def play_batch(
    env: Environment, params: Any, actor: Actor, key: jax.Array, episodes: jax.Array
) -> tuple[dict[str, jax.Array], jax.Array]:
    """Play the episodes numbered `episodes` `[B]`. Each depends on `key` and its number alone.

    Returns:
        Each episode's totals `[B, ...]`, and bool `[B, 2]`: whether it met a state with no legal
        action, and whether an action was illegal.
    """

    def start(episode: jax.Array) -> tuple[Any, ...]:
        reset_key, play_key = jax.random.split(jax.random.fold_in(key, episode))
        return *env.steady(env.reset_instance(reset_key, episode, params), params), play_key

    @jax.jit
    def move(time: jax.Array, carry: Any, obs: Any, state: Any) -> tuple[Any, Outcome, jax.Array]:
        def keys(play_key: jax.Array, use: int) -> jax.Array:
            return jax.random.fold_in(play_key, 2 * time + use)

        mask = jax.vmap(env.legal_actions, (0, None))(state, params)
        noise = jax.vmap(lambda play_key: actor.noise(keys(play_key, 0), ()))(play_keys)
        carry, action, _ = actor.decide(carry, obs, mask, noise)
        step_keys = jax.vmap(keys, (0, None))(play_keys, 1)
        outcome = jax.vmap(env.advance, (0, 0, 0, None))(step_keys, state, action, params)
        stuck = jnp.zeros(len(episodes), bool) if mask is None else ~mask.any(-1)
        return carry, outcome, jnp.stack([stuck, ~env.allows(action, mask, params)], axis=-1)

    def counts(outcome: Outcome) -> dict[str, jax.Array]:
        return step_counts(outcome.reward, outcome.info.get("counts"))

    def body(loop: tuple[Any, ...]) -> tuple[Any, ...]:
        time, carry, obs, state, playing, totals, faults = loop
        carry, outcome, now = move(time, carry, obs, state)
        added = jax.tree.map(jnp.add, totals, counts(outcome))
        totals, faults = trees.select(playing, (added, faults | now), (totals, faults))
        playing &= ~(outcome.terminated | outcome.truncated)
        return time + 1, carry, outcome.obs, outcome.state, playing, totals, faults

    obs, state, play_keys = jax.vmap(start)(episodes)
    first = jnp.int32(0), actor.initial_carry(len(episodes)), obs, state
    shapes = jax.eval_shape(lambda: counts(move(*first)[1]))
    playing = jnp.ones(len(episodes), bool)
    loop = (
        *first,
        playing,
        jax.tree.map(jnp.zeros_like, shapes),
        jnp.zeros((len(episodes), 2), bool),
    )
    return jax.lax.while_loop(lambda loop: loop[4].any(), body, loop)[5:]


def play(
    env: Environment,
    params: Any,
    actor: Actor,
    key: jax.Array,
    episodes: int,
    *,
    strict: bool = False,
) -> dict[str, np.ndarray]:
    """The float64 totals `[episodes, ...]` of "return", "length" and each of the env's counts.

    Actors given one key play the same episodes. An environment with fixed instances plays each at
    most once, so there may be fewer rows than asked for. If `strict`, an illegal action is refused.
    """
    episodes = min(episodes, env.num_instances(params) or episodes)
    numbers = np.minimum(np.arange(-(-episodes // LANES) * LANES, dtype=np.int32), episodes - 1)
    play_one = functools.partial(play_batch, env, params, actor, key)
    first, *rest = numbers.reshape(-1, LANES)
    batches = [play_one(first)]  # Alone, since it may have to compile.
    # A batch keeps one core busy, and `jaxrl.setup` makes a device for each core.
    with ThreadPoolExecutor(jax.local_device_count()) as cores:
        batches += cores.map(play_one, rest)
    totals, faults = jax.tree.map(lambda *parts: np.concatenate(parts)[:episodes], *batches)
    stuck, illegal = faults.T
    if stuck.any():
        raise no_legal_action(env, f"in {stuck.sum()} of {episodes} episodes")
    if strict and illegal.any():
        raise UserError(
            f"A teacher or baseline of {env.name} chose an illegal action in {illegal.sum()} of "
            f"{episodes} episodes. Make it choose one that is in range and that the mask allows."
        )
    return {name: total.astype(np.float64) for name, total in totals.items()}


def no_legal_action(env: Environment, where: str) -> UserError:
    return UserError(
        f"{env.name} offered no legal action {where}. "
        "Make action_mask allow at least one action until the episode has ended."
    )
