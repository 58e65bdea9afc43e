"""Losses that know nothing about networks."""

import chex
import jax
import jax.numpy as jnp


def clipped_surrogate(ratio: jax.Array, advantage: jax.Array, clip: chex.Numeric) -> jax.Array:
    """PPO's loss for each row: `-min(ratio A, clip(ratio, 1 - clip, 1 + clip) A)`."""
    chex.assert_equal_shape([ratio, advantage])
    clipped = jnp.where(advantage > 0, ratio > 1 + clip, ratio < 1 - clip)
    return -advantage * jnp.where(clipped, 1 + jnp.sign(advantage) * clip, ratio)


def mean(values: jax.Array, kept: jax.Array | None = None) -> jax.Array:
    """The mean of all values, or of those that the bool `kept` marks. 0 if it marks none."""
    if kept is None:
        return values.mean()
    return jnp.where(kept, values, 0).sum() / jnp.maximum(kept.sum(), 1)


def standardised(values: jax.Array, kept: jax.Array | None = None) -> jax.Array:
    """Shift and scale, so that the `kept` values have mean 0 and variance 1."""
    centred = values - mean(values, kept)
    return centred / (jnp.sqrt(mean(jnp.square(centred), kept)) + 1e-8)


def expectile(error: jax.Array, level: chex.Numeric) -> jax.Array:
    """For `error = target - prediction`. At level 0.5 it is the plain squared error."""
    return 2 * jnp.where(error > 0, level, 1 - level) * jnp.square(error)
