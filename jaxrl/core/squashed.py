"""A Gaussian squashed by tanh, so that every sample lies within the action's bounds."""

import math

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl.core.distributions import LOG_TWO_PI, Gaussian

# In float32 a sample can round onto a bound, where the inverse of tanh is infinite.
NEAREST_TO_BOUND = 1 - 1e-6


@struct.dataclass
class SquashedGaussian:
    """`centre + radius * tanh(u)` for `u` drawn from `base`, `[*B, D]`. The bounds are `[D]`."""

    base: Gaussian
    centre: jax.Array
    radius: jax.Array

    def sample(self, noise: jax.Array) -> jax.Array:
        return self.centre + self.radius * jnp.tanh(self.base.sample(noise))

    def mode(self) -> jax.Array:
        """The squashed mean, which is the median of each axis."""
        return self.centre + self.radius * jnp.tanh(self.base.mean)

    def log_prob(self, action: jax.Array) -> jax.Array:
        """The log-density `[*B]` in the environment's units."""
        unit = jnp.clip((action - self.centre) / self.radius, -NEAREST_TO_BOUND, NEAREST_TO_BOUND)
        raw = jnp.arctanh(unit)
        return self.base.log_prob(raw) - (_log_slope(raw) + jnp.log(self.radius)).sum(axis=-1)

    def unit_sample(self, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A differentiable sample scaled to [-1, 1], and its log-density there. Exact at bounds."""
        raw = self.base.sample(noise)
        log_density = -0.5 * (noise**2 + LOG_TWO_PI) - self.base.log_std - _log_slope(raw)
        return jnp.tanh(raw), log_density.sum(axis=-1)


def _log_slope(raw: jax.Array) -> jax.Array:
    """`log(1 - tanh(raw)^2)`, in a form that stays finite."""
    return 2 * (math.log(2) - raw - jax.nn.softplus(-2 * raw))
