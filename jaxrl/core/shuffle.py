"""Random permutations with no sort."""

import jax
import jax.numpy as jnp


def _scramble(word: jax.Array) -> jax.Array:
    """Mix a uint32 so that its top bit depends on every input bit."""
    word = (word ^ (word >> 16)) * jnp.uint32(0x7FEB352D)
    return (word ^ (word >> 15)) * jnp.uint32(0x846CA68B)


def permutations(key: jax.Array, count: int, size: int) -> jax.Array:
    """`count` independent shuffles of `range(size)`, as int32 `[count, size]`.

    This is the swap-or-not shuffle of Hoang, Morris and Rogaway (2012). Each round pairs position
    `x` with `pivot - x` and tosses one coin for the pair, so it is a bijection at any size and
    purely elementwise, where `jax.random.permutation` sorts.
    """
    # A position sits out every round with chance 2^-rounds, a thousandth of the right 1 / size.
    rounds = size.bit_length() + 10
    draws = jax.random.bits(key, (2, rounds, count, 1), jnp.uint32)
    pivots, salts = (draws[0] % size).astype(jnp.int32), draws[1]

    def swap_or_not(position: jax.Array, draw: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        pivot, salt = draw
        partner = jnp.where(position > pivot, size, 0) + pivot - position
        coin = _scramble(jnp.maximum(position, partner).astype(jnp.uint32) ^ salt) >> 31
        return jnp.where(coin == 1, partner, position), None

    in_order = jnp.broadcast_to(jnp.arange(size, dtype=jnp.int32), (count, size))
    return jax.lax.scan(swap_or_not, in_order, (pivots, salts))[0]


def minibatch_rows(key: jax.Array, rows: int, batch_size: int, epochs: int = 1) -> jax.Array:
    """Row numbers `[minibatches, batch_size]`. Each epoch leaves out a random remainder, if any."""
    used = rows - rows % batch_size
    return permutations(key, epochs, rows)[:, :used].reshape(-1, batch_size)
