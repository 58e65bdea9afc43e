"""The two compiled programs of a stage: its start, and a chunk of updates."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl.core import trees
from jaxrl.core.keys import Stream, key_for
from jaxrl.learners.base import Learner
from jaxrl.policies.policy import Policy, PolicySpec
from jaxrl.runs.placement import Placement
from jaxrl.runs.window import Packed

# A chunk returns this many rows of metrics, however few updates it runs and however long the run.
MAX_CHUNK = 512


class Origin(struct.PyTreeNode):
    """Where each seed starts: from an earlier stage's policy, or from a new one."""

    seed: Any
    stage_index: Any
    policy: Policy | None
    spec: PolicySpec = struct.field(pytree_node=False)
    extras: dict[str, Any] = struct.field(default_factory=dict)


class Stored(struct.PyTreeNode):
    """A learner's state with its PRNG keys as plain integers, which any array code can handle."""

    arrays: Any
    key_kinds: tuple[Any, ...] = struct.field(pytree_node=False)

    @classmethod
    def of(cls, state: Any) -> "Stored":
        leaves, structure = jax.tree.flatten(state)
        kinds = tuple(
            jax.random.key_impl(leaf) if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else None
            for leaf in leaves
        )
        pairs = zip(leaves, kinds, strict=True)
        arrays = [jax.random.key_data(x) if kind else jnp.asarray(x, x.dtype) for x, kind in pairs]
        return cls(jax.tree.unflatten(structure, arrays), kinds)

    def state(self) -> Any:
        leaves, structure = jax.tree.flatten(self.arrays)
        pairs = zip(leaves, self.key_kinds, strict=True)
        keyed = [jax.random.wrap_key_data(x, impl=kind) if kind else x for x, kind in pairs]
        return jax.tree.unflatten(structure, keyed)


def _start(learner: Learner, origin: Origin) -> Stored:
    spec = origin.spec.model_copy(update={"head": learner.head})
    policy = origin.policy or Policy.create(key_for(Stream.POLICY, origin.seed), spec)
    key = key_for(Stream.STAGES + origin.stage_index, origin.seed)
    return Stored.of(learner.start(key, policy, origin.extras))


@jax.jit
def _update(learner: Learner, stored: Stored) -> tuple[Stored, Packed]:
    state, metrics = learner.update(stored.state())
    return Stored.of(state), Packed.of(metrics)


def _chunk(shared: tuple[Learner, jax.Array], stored: Stored) -> tuple[Stored, Packed, jax.Array]:
    learner, updates = shared

    def body(row: jax.Array, loop: tuple[Stored, jax.Array]) -> tuple[Stored, jax.Array]:
        stored, metrics = _update(learner, loop[0])
        return stored, loop[1].at[row].set(metrics.values)

    example = _update.eval_shape(learner, stored)[1]
    rows = jnp.zeros((MAX_CHUNK, *example.values.shape), jnp.float32)
    stored, rows = jax.lax.fori_loop(0, updates, body, (stored, rows))
    return stored, example.replace(values=rows), trees.all_finite(learner.policy(stored.arrays))


class Programs:
    """A stage's programs for all seeds. The number of updates is an argument, never a shape."""

    def __init__(self, learner: Learner, origin: Origin) -> None:
        self.placement = place = Placement.plan(len(origin.seed), uses_pairs=learner.uses_pairs)
        self._learner, self._origin = place.share(learner), place.deal(origin)
        # XLA compiles outside the interpreter's lock, so the second trace runs beside it.
        with ThreadPoolExecutor(1) as background:
            start = place.over_seeds(_start).lower(self._learner, self._origin)
            compiling = background.submit(start.compile)
            chunk = place.over_seeds(_chunk, donate=True)
            self._chunk = chunk.lower((self._learner, np.int32(0)), start.out_info).compile()
            self._start = compiling.result()

    def start(self) -> Stored:
        return self._start(self._learner, self._origin)

    def run(self, stored: Stored, updates: int) -> tuple[Stored, Packed, np.ndarray]:
        """Run up to MAX_CHUNK updates. `stored` is donated.

        Returns:
            The new state; host metrics `[seeds, updates, M]`; and whether each seed's policy is
            still finite.
        """
        stored, *results = self._chunk((self._learner, np.int32(updates)), stored)
        rows, finite = self.placement.fetch(results)
        return stored, rows.replace(values=rows.values[:, :updates]), finite
