"""Any pytree of observations as one row of float32 features."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from jaxrl.core import trees
from jaxrl.core.errors import UserError


@dataclasses.dataclass(frozen=True)
class ObservationSpec:
    """The path and shape of each leaf of one observation, in the order of the features."""

    leaves: tuple[tuple[str, tuple[int, ...]], ...]

    @classmethod
    def of(cls, example: Any) -> "ObservationSpec":
        """From one observation with no batch axis, or from its shapes."""
        shapes = {path: tuple(leaf.shape) for path, leaf in trees.by_path(example).items()}
        return cls(tuple(sorted(shapes.items())))

    @property
    def size(self) -> int:
        return sum(math.prod(shape) for _, shape in self.leaves)

    def as_arrays(self, obs: Any) -> Any:
        """A caller's observation with plain lists taken as arrays. NaN on the host is refused."""

        def as_array(path: Any, leaf: Any) -> Any:
            if isinstance(leaf, jax.Array):
                return leaf
            if np.isnan(array := np.asarray(leaf, np.float32)).any():
                raise UserError(f"{trees.path_name(path) or 'The observation'} holds NaN.")
            return array

        if isinstance(obs, np.ndarray | jax.Array):
            return as_array((), obs)
        paths = {path for path, _ in self.leaves}
        return jax.tree.map_with_path(
            as_array,
            obs,
            is_leaf=lambda path, node: (
                trees.path_name(path) in paths and isinstance(node, list | tuple)
            ),
            is_leaf_takes_path=True,
        )

    def flatten(self, obs: Any) -> jax.Array:
        """Observations with any batch axes `B` to `[*B, size]`."""
        given = trees.by_path(obs)
        batches, columns = set(), []
        for path, shape in self.leaves:
            found = jnp.shape(given[path]) if path in given else None
            if found is None or found[len(found) - len(shape) :] != shape:
                raise self._mismatch(given)
            batch = found[: len(found) - len(shape)]
            batches.add(batch)
            columns.append(jnp.asarray(given[path], jnp.float32).reshape(*batch, math.prod(shape)))
        if len(batches) > 1 or len(given) != len(self.leaves):
            raise self._mismatch(given)
        return jnp.concatenate(columns, axis=-1)

    def unflatten(self, features: jax.Array) -> Any:
        """`[*B, size]` as one array or nested dicts. Tuples and fields become dicts too."""
        named, start = {}, 0
        for path, shape in self.leaves:
            part = features[..., start : (start := start + math.prod(shape))]
            named[path] = part.reshape(*part.shape[:-1], *shape)
        return named[""] if "" in named else traverse_util.unflatten_dict(named, sep=".")

    def _mismatch(self, given: dict[str, Any]) -> UserError:
        def describe(leaves: Any) -> str:
            return ", ".join(f"{path or 'an array'} of shape {shape}" for path, shape in leaves)

        found = [(path, jnp.shape(leaf)) for path, leaf in given.items()]
        return UserError(
            f"The policy observes {describe(self.leaves)}, alone or in a batch, "
            f"but was given {describe(found) or 'nothing'}."
        )
