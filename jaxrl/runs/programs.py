"""The two compiled programs of a stage: its start, and a chunk of updates."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl.core import trees
from jaxrl.core.keys import Stream, key_for
from jaxrl.env import tally
from jaxrl.learners.base import Learner
from jaxrl.policies.policy import Policy, PolicySpec
from jaxrl.runs.placement import Placement, Rounds
from jaxrl.runs.window import Packed

# A chunk returns this many rows of metrics, however few updates it runs and however long the run.
MAX_CHUNK = 512
# With an episode log, a chunk also returns two numbers for each of up to this many steps.
MAX_LOGGED_STEPS = 1 << 21


class Origin(struct.PyTreeNode):
    """Where each member starts: from an earlier stage's policy, or from a new one.

    Attributes:
        rates: The learner's leaves, by position, in which the members of a sweep differ.
    """

    seed: Any
    stage_index: Any
    policy: Policy | None
    spec: PolicySpec = struct.field(pytree_node=False)
    extras: dict[str, Any] = struct.field(default_factory=dict)
    rates: dict[int, Any] = struct.field(default_factory=dict)


class Stored(struct.PyTreeNode):
    """A learner's state with its PRNG keys as plain integers, which any array code can handle."""

    arrays: Any
    rates: dict[int, Any]
    key_kinds: tuple[Any, ...] = struct.field(pytree_node=False)

    @classmethod
    def of(cls, state: Any, rates: dict[int, Any]) -> "Stored":
        leaves, structure = jax.tree.flatten(state)
        kinds = tuple(
            jax.random.key_impl(leaf) if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else None
            for leaf in leaves
        )
        pairs = zip(leaves, kinds, strict=True)
        arrays = [jax.random.key_data(x) if kind else jnp.asarray(x, x.dtype) for x, kind in pairs]
        return cls(jax.tree.unflatten(structure, arrays), rates, kinds)

    def state(self) -> Any:
        leaves, structure = jax.tree.flatten(self.arrays)
        pairs = zip(leaves, self.key_kinds, strict=True)
        keyed = [jax.random.wrap_key_data(x, impl=kind) if kind else x for x, kind in pairs]
        return jax.tree.unflatten(structure, keyed)


class Chunk(struct.PyTreeNode):
    """An order for `updates` updates, of the `capacity` that the results have room for."""

    learner: Learner
    updates: Any
    capacity: int = struct.field(pytree_node=False)
    with_episodes: bool = struct.field(pytree_node=False)


class Outcome(NamedTuple):
    """What a chunk tells the host.

    Attributes:
        metrics: `[members, updates, M]`.
        episodes: As `tally.ends` gives them, `[members, updates, T, N]`, if they were asked for.
        finite: Whether each member's policy is still finite.
    """

    metrics: Packed
    episodes: dict[str, Any] | None
    finite: Any


def _with_rates(learner: Learner, rates: dict[int, Any]) -> Learner:
    leaves, structure = jax.tree.flatten(learner)
    return jax.tree.unflatten(
        structure, [rates.get(index, leaf) for index, leaf in enumerate(leaves)]
    )


def _start(learner: Learner, origin: Origin) -> Stored:
    spec = origin.spec.model_copy(update={"head": learner.head})
    policy = origin.policy or Policy.create(key_for(Stream.POLICY, origin.seed), spec)
    key = key_for(Stream.STAGES + origin.stage_index, origin.seed)
    state = _with_rates(learner, origin.rates).start(key, policy, origin.extras)
    return Stored.of(state, origin.rates)


@functools.partial(jax.jit, static_argnums=2)
def _update(learner: Learner, stored: Stored, with_episodes: bool) -> tuple[Stored, Any]:
    with tally.listing_ends(with_episodes):
        state, metrics = _with_rates(learner, stored.rates).update(stored.state())
    episodes = metrics.pop(tally.ENDS, None)
    return Stored.of(state, stored.rates), (Packed.of(metrics), episodes)


def _chunk(order: Chunk, stored: Stored) -> tuple[Stored, Outcome]:
    def body(row: jax.Array, loop: tuple[Stored, Any]) -> tuple[Stored, Any]:
        stored, news = _update(order.learner, loop[0], order.with_episodes)
        return stored, jax.tree.map(lambda rows, new: rows.at[row].set(new), loop[1], news)

    example = _update.eval_shape(order.learner, stored, order.with_episodes)[1]
    rows = jax.tree.map(lambda x: jnp.zeros((order.capacity, *x.shape), x.dtype), example)
    stored, (metrics, episodes) = jax.lax.fori_loop(0, order.updates, body, (stored, rows))
    return stored, Outcome(metrics, episodes, trees.all_finite(order.learner.policy(stored.arrays)))


def state_shapes(learner: Learner, origin: Origin) -> Any:
    """Of one member's state. Nothing is compiled."""
    return jax.eval_shape(_start, learner, trees.take(origin, 0)).arrays


class Programs:
    """A stage's programs for all members. The number of updates is an argument, never a shape."""

    def __init__(
        self,
        learner: Learner,
        origin: Origin,
        placement: Placement,
        *,
        with_episodes: bool = False,
    ) -> None:
        self.members, self.placement = len(origin.seed), placement
        self.capacity = MAX_CHUNK
        if with_episodes:
            room = MAX_LOGGED_STEPS // (learner.steps_per_update * self.members)
            self.capacity = int(np.clip(room, 1, MAX_CHUNK))
        shared = placement.share(learner)
        self._order = Chunk(shared, np.int32(0), self.capacity, with_episodes)
        self._origin = placement.deal(origin)
        # XLA compiles outside the interpreter's lock, so the second trace runs beside it.
        with ThreadPoolExecutor(1) as background:
            start = placement.over_members(_start).lower(shared, self._origin[0])
            compiling = background.submit(start.compile)
            chunk = placement.over_members(_chunk, donate=True)
            self._chunk = chunk.lower(self._order, start.out_info).compile()
            self._start = compiling.result()

    def start(self) -> Rounds:
        return [self._start(self._order.learner, origin) for origin in self._origin]

    def run(self, stored: Rounds, updates: int) -> tuple[Rounds, Outcome]:
        """Run up to `capacity` updates. `stored` is donated."""
        order = self._order.replace(updates=np.int32(updates))
        states, outcomes = zip(*(self._chunk(order, own) for own in stored), strict=True)
        *rows, finite = self.placement.fetch(list(outcomes), self.members)
        metrics, episodes = jax.tree.map(lambda x: x[:, :updates], rows)
        return list(states), Outcome(metrics, episodes, finite)

    def fetch(self, part: Callable[[Any], Any], stored: Rounds) -> Any:
        """A `part` of the state, as host arrays `[members, ...]`."""
        return self.placement.fetch([part(own.arrays) for own in stored], self.members)

    def snapshot(self, stored: Rounds) -> Any:
        return self.placement.snapshot([own.arrays for own in stored], self.members)

    def merged(self, merge: Callable[[Any, Any], Any], stored: Rounds, news: Any) -> Rounds:
        """`merge(state, news)`, for host arrays `[members, ...]`."""
        pairs = zip(stored, self.placement.deal(news), strict=True)
        return [own.replace(arrays=merge(own.arrays, new)) for own, new in pairs]
