"""The one way to act, shared by trained policies and baselines."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl.core import trees
from jaxrl.core.actions import ActionSpec, Continuous, action_shape
from jaxrl.core.distributions import Categorical, choices

Decision = tuple[Any, jax.Array, jax.Array]


class Actor(struct.PyTreeNode):
    """A pytree that chooses actions for a batch of `B` lanes.

    Randomness comes in as noise drawn beforehand, so a rollout draws all of it in one go.
    """

    def initial_carry(self, lanes: int) -> Any:
        """The memory at an episode's start, `[B, ...]`, or None for an actor with no memory."""
        return None

    def noise(self, key: jax.Array, shape: tuple[int, ...]) -> Any:
        """The randomness for `shape` decisions, or None for an actor that needs none."""
        return None

    def decide(self, carry: Any, obs: Any, mask: jax.Array | None, noise: Any) -> Decision:
        """Return `(carry, action [B, ...], log_prob [B])`. The action is not yet clipped."""
        raise NotImplementedError

    def greedy(self) -> "Actor":
        """This actor as it is evaluated and deployed."""
        return self

    def chosen(self) -> "Actor":
        """The actor that decides, without any others that it holds."""
        return self

    def step(self, carry: Any, obs: Any, mask: jax.Array | None, key: jax.Array) -> Decision:
        """`decide`, with the noise drawn from `key`."""
        return self.decide(carry, obs, mask, self.noise(key, (trees.length(obs),)))


class Rule(Actor):
    """A deterministic rule: `choose(params, obs, mask) -> action` for one observation.

    Rules that differ only in `params` share one compiled program.
    """

    choose: Callable[[Any, Any, Any], jax.Array] = struct.field(pytree_node=False)
    params: Any = None

    def decide(self, carry: Any, obs: Any, mask: jax.Array | None, noise: Any) -> Decision:
        action = jax.vmap(self.choose, in_axes=(None, 0, 0))(self.params, obs, mask)
        return carry, action, jnp.zeros(len(action))


@dataclasses.dataclass(frozen=True)
class _WithoutParams:
    choose: Callable[[Any, Any], Any]

    def __call__(self, _: None, obs: Any, mask: Any) -> jax.Array:
        return jnp.asarray(self.choose(obs, mask))


def as_actors(named: Mapping[str, Any]) -> dict[str, Actor]:
    """With each plain function `(obs, mask) -> action` made a Rule."""
    made = {id(x): x if isinstance(x, Actor) else Rule(_WithoutParams(x)) for x in named.values()}
    return {name: made[id(given)] for name, given in named.items()}


class OneOf(Actor):
    """The actor at `index`. All of them share one compiled program, which runs only that one."""

    actors: tuple[Actor, ...]
    index: Any

    def initial_carry(self, lanes: int) -> Any:
        return [actor.initial_carry(lanes) for actor in self.actors]

    def noise(self, key: jax.Array, shape: tuple[int, ...]) -> Any:
        return [actor.noise(key, shape) for actor in self.actors]

    def chosen(self) -> Actor:
        return self.actors[self.index]

    def greedy(self) -> "OneOf":
        return self.replace(actors=tuple(actor.greedy() for actor in self.actors))

    def decide(self, carry: Any, obs: Any, mask: jax.Array | None, noise: Any) -> Decision:
        def branch(at: int) -> Decision:
            own, action, log_prob = self.actors[at].decide(carry[at], obs, mask, noise[at])
            return [*carry[:at], own, *carry[at + 1 :]], action.astype(jnp.int32), log_prob

        return jax.lax.switch(self.index, [partial(branch, at) for at in range(len(self.actors))])


class Uniform(Actor):
    """Uniform over the legal actions or the bounds; over [-1, 1] on an unbounded axis."""

    actions: ActionSpec = struct.field(pytree_node=False)

    def noise(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        if not isinstance(self.actions, Continuous):
            return Categorical.noise(key, shape + action_shape(self.actions), self.actions.size)
        return jax.random.uniform(key, (*shape, self.actions.size), minval=-1.0)

    def decide(self, carry: Any, obs: Any, mask: jax.Array | None, noise: Any) -> Decision:
        lanes = trees.length(obs)
        if not isinstance(self.actions, Continuous):
            legal = choices(self.actions, jnp.zeros((lanes, self.actions.size)), mask)
            action = legal.sample(noise)
            return carry, action, legal.log_prob(action)
        centre, radius = self.actions.centre_and_radius
        return carry, centre + radius * noise, jnp.full(lanes, -np.log(2 * radius).sum())
