"""The matrix product of a dense layer, with a gradient that suits XLA's CPU kernels."""

from typing import Any

import jax

# Up to this many multiplications, a fused loop is done before a matrix kernel has been called.
TINY = 2048


def dense_product(inputs: jax.Array, kernel: jax.Array, *_: Any, **__: Any) -> jax.Array:
    """`inputs @ kernel` for `[..., I]` and `[I, O]`. It serves as a Flax layer's `dot_general`."""
    # An exported program has a batch size that is only a symbol.
    if jax.default_backend() != "cpu" or not isinstance(inputs.size, int):
        return inputs @ kernel
    if inputs.size * kernel.shape[1] <= TINY:
        return (inputs[..., None] * kernel).sum(axis=-2)
    return _product(inputs.reshape(-1, len(kernel)), kernel).reshape(*inputs.shape[:-1], -1)


@jax.custom_vjp
def _product(inputs: jax.Array, kernel: jax.Array) -> jax.Array:
    return inputs @ kernel


def _forward(inputs: jax.Array, kernel: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    return inputs @ kernel, (inputs, kernel)


def _backward(saved: tuple[jax.Array, ...], cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
    # XLA's fast kernels take no transposed left operand. Copying the narrower one is cheaper than
    # the fallback, and the barriers keep XLA from folding the copy back into the product.
    inputs, kernel = saved
    keep = jax.lax.optimization_barrier
    if kernel.shape[0] <= kernel.shape[1]:
        return cotangent @ kernel.T, keep(inputs.T) @ cotangent
    return cotangent @ kernel.T, keep(keep(cotangent.T) @ inputs).T


_product.defvjp(_forward, _backward)
