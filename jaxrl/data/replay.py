"""A ring buffer of transitions."""

import dataclasses
import math
import os
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl.core import trees
from jaxrl.core.errors import UserError
from jaxrl.core.transitions import Transitions

# A cursor plus a batch of new rows must fit an int32.
MAX_CAPACITY = 2**30
# Saving a checkpoint copies the buffers, and a second core may hold another copy.
MEMORY_SHARE = 0.25


@struct.dataclass
class Replay:
    """The newest `capacity` rows. Each holds its own successor, so any row can be sampled at once.

    Inside a compiled loop it is updated in place. Across calls of a jitted function, donate it.

    Attributes:
        rows: `[capacity, ...]`, of which the first `size` are filled.
        cursor: Where the next row goes.
    """

    rows: Transitions
    cursor: jax.Array
    size: jax.Array

    @classmethod
    def empty(cls, example: Transitions, capacity: int) -> "Replay":
        """`example` is rows `[N, ...]`, or their shapes. Its absent fields will not be stored."""
        if not 0 < capacity <= MAX_CAPACITY:
            raise UserError(f"A replay buffer holds 1 to {MAX_CAPACITY:,} rows, not {capacity:,}.")
        rows = jax.tree.map(lambda x: jnp.zeros((capacity, *x.shape[1:]), x.dtype), example)
        return cls(rows, jnp.int32(0), jnp.int32(0))

    @property
    def capacity(self) -> int:
        return self.rows.reward.shape[-1]

    def add(self, new: Transitions) -> "Replay":
        """Append rows `[N, ...]`, over the oldest ones if it is full."""
        count = len(new.reward)
        if count > self.capacity:
            raise UserError(
                f"{count:,} rows do not fit a replay buffer of {self.capacity:,}. Make it larger."
            )
        slots = (self.cursor + jnp.arange(count)) % self.capacity

        def write(stored: jax.Array, leaf: Any) -> jax.Array:
            chex.assert_shape(leaf, (count, *stored.shape[1:]))
            return stored.at[slots].set(
                jnp.asarray(leaf, stored.dtype),
                mode="promise_in_bounds",
                unique_indices=True,
                wrap_negative_indices=False,
            )

        absent = {name: None for name, kept in vars(self.rows).items() if kept is None}
        return Replay(
            rows=jax.tree.map(write, self.rows, dataclasses.replace(new, **absent)),
            cursor=(self.cursor + count) % self.capacity,
            size=jnp.minimum(self.size + count, self.capacity),
        )

    @staticmethod
    def noise(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """What `sample` takes to draw `shape` rows. It does not depend on the buffer's size."""
        return jax.random.bits(key, shape, jnp.uint32)

    def sample(self, noise: jax.Array) -> Transitions:
        """Filled rows `[*noise.shape, ...]`, drawn uniformly with replacement."""
        filled = jnp.maximum(self.size, 1).astype(jnp.uint32)
        return trees.gather(self.rows, (noise % filled).astype(jnp.int32))


def conform(rows: Transitions, example: Transitions) -> Transitions:
    """A dataset's rows `[N]` with the fields and types of `example`, ready to be added.

    An unknown log-probability becomes NaN.
    """
    if example.mask is not None and (rows.mask is None or rows.next_mask is None):
        raise UserError(
            "The environment has action masks and the dataset has none, so its rows would teach "
            "the values of illegal actions. Use a log that lists the possible actions."
        )
    leaves = {"log_prob": np.full(len(rows.reward), np.nan), **trees.by_path(rows)}
    return jax.tree.map_with_path(
        lambda path, like: np.asarray(leaves[trees.path_name(path)], like.dtype), example
    )


def check_memory(example: Transitions, capacity: int, seeds: int, key: str) -> None:
    """Refuse a buffer for each of `seeds` if they would not fit. `key` is the setting to lower."""
    row = sum(math.prod(x.shape[1:]) * x.dtype.itemsize for x in jax.tree.leaves(example))
    allowed = memory_allowed()
    if capacity * row * seeds > allowed:
        raise UserError(
            f"{key} = {capacity:,} needs {capacity * row * seeds / 1e9:,.1f} GB ({row:,} bytes a "
            f"row, {seeds} seed(s)), and buffers may take {allowed / 1e9:,.1f} GB here. "
            f"Lower {key} to {int(allowed / row / seeds)} or less."
        )


def memory_allowed() -> float:
    return MEMORY_SHARE * _memory()


def _memory() -> float:
    """The bytes that an accelerator has, or else the host. Infinite where nobody can say."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    if hasattr(os, "sysconf"):
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return math.inf
