"""What an action is: an index among choices, or a vector between bounds."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class Discrete:
    """An int32 index in `range(size)`."""

    size: int

    def clip(self, action: jax.Array) -> jax.Array:
        return action


@dataclasses.dataclass(frozen=True)
class Continuous:
    """A flat float32 vector. A bound may be infinite."""

    low: tuple[float, ...]
    high: tuple[float, ...]

    @property
    def size(self) -> int:
        return len(self.low)

    @property
    def centre_and_radius(self) -> tuple[np.ndarray, np.ndarray]:
        """The map from [-1, 1] onto the bounds, each `[size]`. It leaves unbounded axes alone."""
        pairs = [
            ((high + low) / 2, (high - low) / 2) if 0 < high - low < math.inf else (0.0, 1.0)
            for low, high in zip(self.low, self.high, strict=True)
        ]
        centre, radius = np.array(pairs, np.float32).T
        return centre, radius

    def clip(self, action: jax.Array) -> jax.Array:
        """Bring `[..., size]` actions within the bounds."""
        return jnp.clip(action, np.array(self.low, np.float32), np.array(self.high, np.float32))


ActionSpec = Discrete | Continuous
