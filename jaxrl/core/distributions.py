"""The masked categorical and the diagonal Gaussian, in float32 over any batch axes `B`."""

import math

import chex
import jax
import jax.numpy as jnp
from flax import struct

# Finite, so that no gradient is NaN, and far from the float32 minimum, so that none overflows.
ILLEGAL_LOG_PROB = -1e9
LOG_TWO_PI = math.log(2 * math.pi)


@struct.dataclass
class Categorical:
    """A distribution over `A` actions in which illegal ones have probability exactly 0.

    Attributes:
        log_probs: `[*B, A]`, ILLEGAL_LOG_PROB where illegal. A row with no legal action holds
            nothing else: its maths stays finite, with entropy 0, and it picks action 0.
    """

    log_probs: jax.Array

    @classmethod
    def from_logits(cls, logits: jax.Array, mask: jax.Array | None = None) -> "Categorical":
        """`logits` and the optional bool `mask` (true = legal) are both `[*B, A]`."""
        logits = logits.astype(jnp.float32)
        if mask is None:
            return cls(jax.nn.log_softmax(logits))
        chex.assert_equal_shape([logits, mask])
        # The fill must lie below any legal logit, however extreme.
        log_probs = jax.nn.log_softmax(jnp.where(mask, logits, -1e30))
        legal_floor = ILLEGAL_LOG_PROB / 2
        return cls(jnp.where(mask, jnp.maximum(log_probs, legal_floor), ILLEGAL_LOG_PROB))

    @staticmethod
    def noise(key: jax.Array, shape: tuple[int, ...], size: int) -> jax.Array:
        """`shape` uniform numbers in (0, 1]: one per decision, however many actions there are."""
        return 1.0 - jax.random.uniform(key, shape)

    @property
    def probs(self) -> jax.Array:
        return jnp.exp(self.log_probs)

    def sample(self, noise: jax.Array) -> jax.Array:
        """Invert the cumulative distribution at `noise` `[*B]`."""
        probs = self.probs
        cumulative = jnp.cumsum(probs, axis=-1)
        # Sums are rounded, so neither their monotony nor their total of 1 is relied on.
        cumulative = jnp.where(probs > 0, cumulative, 0.0)
        reached = cumulative >= noise[..., None] * cumulative.max(axis=-1, keepdims=True)
        return jnp.argmax(reached, axis=-1)

    def mode(self) -> jax.Array:
        return jnp.argmax(self.log_probs, axis=-1)

    def log_prob(self, action: jax.Array) -> jax.Array:
        # A select fuses with its neighbours, and its gradient needs no scatter.
        chosen = action[..., None] == jnp.arange(self.log_probs.shape[-1])
        return jnp.where(chosen, self.log_probs, 0.0).sum(axis=-1)

    def entropy(self) -> jax.Array:
        return -(self.probs * self.log_probs).sum(axis=-1)

    def kl(self, other: "Categorical") -> jax.Array:
        """KL(self || other), for two distributions under one mask."""
        return (self.probs * (self.log_probs - other.log_probs)).sum(axis=-1)


@struct.dataclass
class Gaussian:
    """Independent normals. `mean` and `log_std` are `[*B, D]`; results are summed over `D`."""

    mean: jax.Array
    log_std: jax.Array

    @staticmethod
    def noise(key: jax.Array, shape: tuple[int, ...], size: int) -> jax.Array:
        return jax.random.normal(key, (*shape, size))

    def sample(self, noise: jax.Array) -> jax.Array:
        return self.mean + jnp.exp(self.log_std) * noise

    def mode(self) -> jax.Array:
        return self.mean

    def log_prob(self, action: jax.Array) -> jax.Array:
        chex.assert_equal_shape([action, self.mean])
        distance = (action - self.mean) * jnp.exp(-self.log_std)
        return -(0.5 * (distance**2 + LOG_TWO_PI) + self.log_std).sum(axis=-1)

    def entropy(self) -> jax.Array:
        return (self.log_std + 0.5 * (1 + LOG_TWO_PI)).sum(axis=-1)

    def kl(self, other: "Gaussian") -> jax.Array:
        """KL(self || other)."""
        log_ratio = self.log_std - other.log_std
        distance = (self.mean - other.mean) * jnp.exp(-other.log_std)
        return (0.5 * (jnp.exp(2 * log_ratio) + distance**2 - 1) - log_ratio).sum(axis=-1)


Distribution = Categorical | Gaussian
