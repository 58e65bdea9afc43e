"""One agent's work, split over devices.

Under a mesh with the axis `LANES`, these hints make the compiler give each device its share of the
lanes and of every minibatch, and add up the gradients itself. Anywhere else they do nothing.
"""

from typing import TypeVar

import jax
from jax.sharding import PartitionSpec

LANES = "jaxrl_lanes"

Tree = TypeVar("Tree")


def spread(tree: Tree) -> Tree:
    """Split the leading axis of each leaf."""
    return _constrain(tree, PartitionSpec(LANES))


def everywhere(tree: Tree) -> Tree:
    """Give each device the whole of each leaf."""
    return _constrain(tree, PartitionSpec())


def _constrain(tree: Tree, spec: PartitionSpec) -> Tree:
    if LANES not in jax.sharding.get_abstract_mesh().shape:
        return tree

    def constrain(leaf: jax.Array) -> jax.Array:
        has_rows = getattr(leaf, "ndim", 0) and leaf.size
        return jax.lax.with_sharding_constraint(leaf, spec) if has_rows else leaf

    return jax.tree.map(constrain, tree)
