"""Small operations on every leaf of a pytree."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp

Tree = TypeVar("Tree")


def select(condition: jax.Array, if_true: Tree, if_false: Tree) -> Tree:
    """`where` over leaves whose leading axes are those of `condition`."""

    def where(left: jax.Array, right: jax.Array) -> jax.Array:
        trailing = tuple(range(jnp.ndim(condition), jnp.ndim(left)))
        return jnp.where(jnp.expand_dims(condition, trailing), left, right)

    return jax.tree.map(where, if_true, if_false)


def take(tree: Tree, index: Any) -> Tree:
    """Index the leading axis of every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def merge_leading_axes(tree: Tree) -> Tree:
    """`[A, B, ...]` to `[A * B, ...]`."""
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), tree)


def cast_like(tree: Tree, example: Any) -> Tree:
    """Give each leaf the dtype of its counterpart, and drop weak typing."""
    return jax.tree.map(lambda leaf, like: jnp.asarray(leaf, like.dtype), tree, example)


def length(tree: Any) -> int:
    """The size of the leading axis that all leaves share."""
    return jax.tree.leaves(tree)[0].shape[0]
