"""Two independent computations, side by side on two devices.

XLA runs a loop of small operations on one core. When there are cores to spare, the runner gives
each seed a pair of CPU devices along the mesh axis `PAIR`. Both compute the same things, except
inside `side_by_side`.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

PAIR = "jaxrl_pair"

First = TypeVar("First")
Second = TypeVar("Second")


def side_by_side(first: Callable[[], First], second: Callable[[], Second]) -> tuple[First, Second]:
    """`(first(), second())`, for results whose leaves are all 32 bits wide."""
    if jax.sharding.get_abstract_mesh().shape.get(PAIR) != 2:
        return first(), second()
    jobs = jax.jit(first), jax.jit(second)  # jit, so that each is traced once
    shapes = tuple(job.eval_shape() for job in jobs)
    blanks = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, jnp.uint32), shapes)
    unpackers = [ravel_pytree(blank) for blank in blanks]
    width = max(len(blank) for blank, _ in unpackers)

    # One buffer of raw bits makes the exchange exact, and one meeting of the two threads.
    def packed(job: Callable[[], object]) -> jax.Array:
        bits = ravel_pytree(jax.tree.map(lambda leaf: leaf.view(jnp.uint32), job()))[0]
        return jnp.pad(bits, (0, width - len(bits)))

    mine = jax.lax.cond(
        jax.lax.axis_index(PAIR) == 0, lambda: packed(jobs[0]), lambda: packed(jobs[1])
    )
    both = jax.lax.all_gather(mine, PAIR)
    bits = tuple(unpack(both[side, : len(blank)]) for side, (blank, unpack) in enumerate(unpackers))
    return jax.tree.map(lambda leaf, like: leaf.view(like.dtype), bits, shapes)
