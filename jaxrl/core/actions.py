"""What an action is: an index among choices, several such, or a vector between bounds."""

import dataclasses
import functools
import itertools
import math
import operator
from typing import Any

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
class MultiDiscrete:
    """An int32 vector with an index for each head. A mask is the heads' masks end to end."""

    sizes: tuple[int, ...]

    @property
    def size(self) -> int:
        return sum(self.sizes)

    def clip(self, action: jax.Array) -> jax.Array:
        return action

    def by_head(self, values: Any) -> list[Any]:
        """`[..., size]` as each head's part of it."""
        edges = itertools.accumulate(self.sizes, initial=0)
        return [values[..., start:end] for start, end in itertools.pairwise(edges)]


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


ActionSpec = Discrete | MultiDiscrete | Continuous


def action_shape(actions: ActionSpec) -> tuple[int, ...]:
    if isinstance(actions, Discrete):
        return ()
    return (len(actions.sizes) if isinstance(actions, MultiDiscrete) else actions.size,)


def has_choice(actions: ActionSpec, mask: Any) -> Any:
    """bool `[...]`: a NumPy or JAX `mask` `[..., size]` leaves every head a legal action."""
    if not isinstance(actions, MultiDiscrete) or mask.shape[-1] != actions.size:
        return mask.any(axis=-1)
    return functools.reduce(operator.and_, (part.any(axis=-1) for part in actions.by_head(mask)))


def is_legal(actions: ActionSpec, action: Any, mask: Any) -> Any:
    """bool `[...]`: a NumPy or JAX action is finite, or else in range and allowed by any `mask`."""
    xp = action.__array_namespace__()
    if isinstance(actions, Continuous):
        return xp.isfinite(action).all(axis=-1)
    if isinstance(actions, Discrete):
        actions, action = MultiDiscrete((actions.size,)), action[..., None]
    sizes = np.array(actions.sizes, np.int32)
    legal = (action >= 0) & (action < sizes) & (action == xp.floor(action))
    if mask is not None:
        index = xp.where(legal, action, 0).astype(np.int32) + (sizes.cumsum(dtype=np.int32) - sizes)
        legal &= xp.take_along_axis(mask, index, axis=-1)
    return legal.all(axis=-1)
