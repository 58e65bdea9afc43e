"""One member's functions, compiled for many members over the devices there are."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrl.core import trees
from jaxrl.core.pairing import PAIR
from jaxrl.core.sharding import LANES
from jaxrl.runs import hosts

SEEDS = "jaxrl_seeds"
# These apply to our programs alone. A processor without such wide vectors ignores the first. The
# second compiles in a quarter less time, to code that is as fast.
CPU_OPTIONS = {"xla_cpu_prefer_vector_width": 512, "xla_backend_optimization_level": 1}

# Arrays on the devices, as one pytree for each launch of a program.
Rounds = list[Any]


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def even_share(count: int, most: int) -> int:
    """The size of the fewest equal parts, of up to `most`, that cover `count`."""
    return -(-count // -(-count // most))


@dataclasses.dataclass(frozen=True)
class Placement:
    """Members are dealt out over the mesh's first axis, and vmapped `width` to a device.

    Members beyond that take further rounds of the same program. If they do not divide evenly,
    copies of the last member fill the gap; `fetch` drops them.
    """

    mesh: Mesh
    width: int

    @classmethod
    def of_members(cls, members: int, width: int | None = None, *, paired: bool) -> "Placement":
        """With no `width`, all go in one round. `paired` gives each member two devices."""
        devices = jax.devices()
        width = width or -(-members // len(devices))
        shards = even_share(-(-members // width), len(devices) // (1 + paired))
        if hosts.several():  # Each process must take part in every program.
            shards = len(devices) // (1 + paired)
        grid = np.array(devices[: shards * (1 + paired)]).reshape(shards, -1)
        return cls(Mesh(grid, (SEEDS, PAIR)), width)

    @classmethod
    def of_lanes(cls, width: int) -> "Placement":
        """Every member on every device, with its lanes and minibatches split among them."""
        return cls(Mesh(np.array([jax.devices()]), (SEEDS, LANES)), width)

    @property
    def round_size(self) -> int:
        return self.width * self.mesh.shape[SEEDS]

    def share(self, tree: Any) -> Any:
        """Put on every device what all members have in common."""
        everywhere = NamedSharding(self.mesh, PartitionSpec())
        if hosts.several():  # `device_put` would send it all round, to check that they agree.
            return jax.jit(_same, out_shardings=everywhere)(tree)
        return jax.device_put(tree, everywhere)

    def deal(self, tree: Any) -> Rounds:
        """Spread host arrays `[members, ...]` over the devices."""
        members, size = trees.length(tree), self.round_size
        rows = np.minimum(np.arange(-(-members // size) * size), members - 1).reshape(-1, size)
        return [self._put(trees.take(tree, own)) for own in rows]

    def fetch(self, rounds: Rounds, members: int) -> Any:
        """Copy to host arrays `[members, ...]`, which stay valid when the originals are donated."""
        if hosts.several():
            whole = functools.partial(multihost_utils.process_allgather, tiled=True)
            rounds = jax.tree.map(
                lambda x: whole(x) if x.size else np.zeros(x.shape, x.dtype), rounds
            )
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:members], *jax.device_get(rounds))

    def snapshot(self, rounds: Rounds, members: int) -> Any:
        """`fetch` for a checkpoint. With several processes, each keeps only its own shards."""
        if not hosts.several():
            return self.fetch(rounds, members)
        even = members % self.mesh.shape[SEEDS] == 0
        sharding = NamedSharding(self.mesh, PartitionSpec(SEEDS if even else None))
        return jax.jit(_joined, static_argnums=1, out_shardings=sharding)(rounds, members)

    def _put(self, tree: Any) -> Any:
        dealt = NamedSharding(self.mesh, PartitionSpec(SEEDS))
        if hosts.several():  # Every process has the same values, and supplies its own shards.
            return jax.tree.map(
                lambda x: jax.make_array_from_callback(x.shape, dealt, x.__getitem__), tree
            )
        return jax.device_put(tree, dealt)

    @functools.cache  # noqa: B019 - placements are few, and equal ones must share a jit cache
    def over_members(self, function: Callable[[Any, Any], Any], *, donate: bool = False) -> Any:
        """Jit `function(shared, own)` for one member, as one for `share`d arguments and a round."""

        def for_one(shared: Any, own: Any) -> Any:
            return _hide_empty(function(_restore_empty(shared), _restore_empty(own)))

        def on_each_device(shared: Any, own: Any) -> Any:
            if self.width > 1:
                return jax.vmap(for_one, (None, 0))(shared, own)
            # A batch axis of 1 would still turn every branch into a select.
            alone = for_one(shared, jax.tree.map(lambda x: x.reshape(x.shape[1:]), own))
            return jax.tree.map(lambda x: x.reshape(1, *x.shape), alone)

        dealt = PartitionSpec(SEEDS)

        @functools.wraps(function)
        def on_all_devices(shared: Any, own: Any) -> Any:
            arguments = _hide_empty(shared), _hide_empty(own, batch_axes=1)
            if LANES in self.mesh.shape:
                with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
                    results = on_each_device(*arguments)
            else:
                specs: Any = {"in_specs": (PartitionSpec(), dealt), "out_specs": dealt}
                mapped = jax.shard_map(on_each_device, mesh=self.mesh, check_vma=False, **specs)
                results = mapped(*arguments)
            return _restore_empty(results, batch=(self.round_size,))

        # Between chunks every device has every lane, so a state is the same on any mesh.
        whole = NamedSharding(self.mesh, PartitionSpec())
        fixed: Any = (
            {"in_shardings": whole, "out_shardings": whole} if LANES in self.mesh.shape else {}
        )
        return jax.jit(
            on_all_devices,
            **fixed,
            donate_argnums=1 if donate else (),
            compiler_options=CPU_OPTIONS if on_cpu() else None,
        )


def _same(tree: Any) -> Any:
    return tree


def _joined(rounds: Rounds, members: int) -> Any:
    return jax.tree.map(lambda *parts: jnp.copy(jnp.concatenate(parts)[:members]), *rounds)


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
