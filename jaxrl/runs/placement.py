"""One seed's functions, compiled for many seeds over the devices there are."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrl.core import trees
from jaxrl.core.pairing import PAIR

SEEDS = "jaxrl_seeds"
# These apply to our programs alone. A processor without such wide vectors ignores the first. The
# second compiles in a quarter less time, to code that is as fast.
CPU_OPTIONS = {"xla_cpu_prefer_vector_width": 512, "xla_backend_optimization_level": 1}


@dataclasses.dataclass(frozen=True)
class Placement:
    """Seeds are dealt out over the mesh's first axis and vmapped within a device.

    If they do not divide evenly, copies of the last seed fill the gap; `fetch` drops them.
    """

    mesh: Mesh
    seeds: int

    @classmethod
    def plan(cls, seeds: int, *, uses_pairs: bool) -> "Placement":
        devices = jax.local_devices()
        per_device = -(-seeds // len(devices))
        shards = -(-seeds // per_device)
        paired = uses_pairs and devices[0].platform == "cpu" and 2 * seeds <= len(devices)
        grid = np.array(devices[: shards * (1 + paired)]).reshape(shards, -1)
        return cls(Mesh(grid, (SEEDS, PAIR)), seeds)

    @property
    def per_device(self) -> int:
        return -(-self.seeds // self.mesh.shape[SEEDS])

    def share(self, tree: Any) -> Any:
        """Put on every device what all seeds have in common."""
        return jax.device_put(tree, NamedSharding(self.mesh, PartitionSpec()))

    def deal(self, tree: Any) -> Any:
        """Spread host arrays `[seeds, ...]` over the devices."""
        rows = np.minimum(np.arange(self.per_device * self.mesh.shape[SEEDS]), self.seeds - 1)
        return jax.device_put(
            trees.take(tree, rows), NamedSharding(self.mesh, PartitionSpec(SEEDS))
        )

    def fetch(self, tree: Any) -> Any:
        """Copy to host arrays `[seeds, ...]`, which stay valid when the originals are donated."""
        return jax.tree.map(lambda leaf: np.array(leaf[: self.seeds]), jax.device_get(tree))

    @functools.cache  # noqa: B019 - placements are few, and equal ones must share a jit cache
    def over_seeds(self, function: Callable[[Any, Any], Any], *, donate: bool = False) -> Any:
        """Jit `function(shared, own)` for one seed, as one for `share`d and `deal`t arguments."""

        def for_one_seed(shared: Any, own: Any) -> Any:
            return _hide_empty(function(_restore_empty(shared), _restore_empty(own)))

        @jax.shard_map(
            mesh=self.mesh,
            in_specs=(PartitionSpec(), PartitionSpec(SEEDS)),
            out_specs=PartitionSpec(SEEDS),
            check_vma=False,
        )
        def on_each_device(shared: Any, own: Any) -> Any:
            if self.per_device > 1:
                return jax.vmap(for_one_seed, (None, 0))(shared, own)
            # A batch axis of 1 would still turn every branch into a select.
            alone = for_one_seed(shared, jax.tree.map(lambda x: x.reshape(x.shape[1:]), own))
            return jax.tree.map(lambda x: x.reshape(1, *x.shape), alone)

        @functools.wraps(function)
        def on_all_devices(shared: Any, own: Any) -> Any:
            results = on_each_device(_hide_empty(shared), _hide_empty(own, batch_axes=1))
            return _restore_empty(results, batch=(trees.length(own),))

        on_cpu = self.mesh.devices.flat[0].platform == "cpu"
        return jax.jit(
            on_all_devices,
            donate_argnums=1 if donate else (),
            compiler_options=CPU_OPTIONS if on_cpu else None,
        )


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Empty:
    """Stands in for an array of size 0, which crashes XLA's compiler if it enters a `shard_map`."""

    shape: tuple[int, ...]
    dtype: Any


def _hide_empty(tree: Any, batch_axes: int = 0) -> Any:
    return jax.tree.map(lambda x: x if x.size else _Empty(x.shape[batch_axes:], x.dtype), tree)


def _restore_empty(tree: Any, batch: tuple[int, ...] = ()) -> Any:
    def restore(node: Any) -> Any:
        return jnp.zeros(batch + node.shape, node.dtype) if isinstance(node, _Empty) else node

    return jax.tree.map(restore, tree, is_leaf=lambda node: isinstance(node, _Empty))
