"""Advantages and value targets."""

import chex
import jax
import jax.numpy as jnp


def advantages(
    reward: jax.Array,
    value: jax.Array,
    next_value: jax.Array,
    terminated: jax.Array,
    truncated: jax.Array,
    *,
    gamma: chex.Numeric,
    gae_lambda: chex.Numeric,
) -> jax.Array:
    """Generalised advantage estimates (Schulman et al., 2016). Every array is `[T, ...]`.

    `next_value` is the value of the true successor. Only termination zeroes it, while either flag
    cuts the trace. Add `value` to the result for the critic's targets.
    """
    chex.assert_equal_shape([reward, value, next_value, terminated, truncated])
    error = reward + gamma * jnp.where(terminated, 0.0, next_value) - value
    decay = jnp.where(terminated | truncated, 0.0, gamma * gae_lambda)

    def look_back(later: jax.Array, step: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        advantage = step[0] + step[1] * later
        return advantage, advantage

    return jax.lax.scan(look_back, jnp.zeros_like(error[0]), (error, decay), reverse=True)[1]
