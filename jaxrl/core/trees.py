"""Small operations on every leaf of a pytree."""

import hashlib
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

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
    return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), tree)


def cast_like(tree: Tree, example: Any) -> Tree:
    """Give each leaf the dtype of its counterpart, and drop weak typing."""
    return jax.tree.map(lambda leaf, like: jnp.asarray(leaf, like.dtype), tree, example)


def same_structure(first: Any, second: Any) -> bool:
    return len({jax.tree.structure(first), jax.tree.structure(second)}) == 1


def equal(first: Any, second: Any) -> bool:
    if not same_structure(first, second):
        return False
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return all(one is other or digest(one) == digest(other) for one, other in pairs)


def length(tree: Any) -> int:
    """The size of the leading axis that all leaves share."""
    return jax.tree.leaves(tree)[0].shape[0]


def gather(tree: Tree, rows: jax.Array) -> Tree:
    """`take` for rows known to lie in `range(length(tree))`, which spares the bounds checks."""

    def pick(leaf: jax.Array) -> jax.Array:
        return jnp.asarray(leaf).at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)

    return jax.tree.map(pick, tree)


def all_finite(tree: Any) -> jax.Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


def path_name(path: Any) -> str:
    """A key path as a name such as "actor.params.kernel". A bare array's is ""."""
    return jax.tree_util.keystr(path, simple=True, separator=".")


def by_path(tree: Any) -> dict[str, Any]:
    """The leaves, in order, under their paths' names."""
    return {path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def from_paths(example: Tree, named: dict[str, Any]) -> Tree:
    """Undo `by_path`, for a tree shaped as `example`."""
    return jax.tree.map_with_path(lambda path, _: named[path_name(path)], example)


def digest(tree: Any) -> str:
    """A hash of the leaves' bytes."""
    found = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        found.update(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data)
    return found.hexdigest()
