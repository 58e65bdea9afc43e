"""Losses that know nothing about networks."""

import chex
import jax
import jax.numpy as jnp


def clipped_surrogate(ratio: jax.Array, advantage: jax.Array, clip: chex.Numeric) -> jax.Array:
    """PPO's loss for each row: `-min(ratio A, clip(ratio, 1 - clip, 1 + clip) A)`."""
    chex.assert_equal_shape([ratio, advantage])
    clipped = jnp.where(advantage > 0, ratio > 1 + clip, ratio < 1 - clip)
    return -advantage * jnp.where(clipped, 1 + jnp.sign(advantage) * clip, ratio)


def standardised(values: jax.Array) -> jax.Array:
    """Mean 0 and variance 1 along the last axis."""
    centred = values - values.mean(axis=-1, keepdims=True)
    return centred / (jnp.sqrt(jnp.square(centred).mean(axis=-1, keepdims=True)) + 1e-8)


def expectile(error: jax.Array, level: chex.Numeric) -> jax.Array:
    """For `error = target - prediction`. At level 0.5 it is the plain squared error."""
    return 2 * jnp.where(error > 0, level, 1 - level) * jnp.square(error)
