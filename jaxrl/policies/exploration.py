"""Actors that add exploration to another, and report the probability that they really used."""

from typing import Any

import chex
import jax
import jax.numpy as jnp
from flax import struct

from jaxrl.core import trees
from jaxrl.core.actions import Discrete
from jaxrl.core.distributions import Categorical
from jaxrl.policies.actor import Actor, Decision


class EpsilonGreedy(Actor):
    """With chance `epsilon` a uniform legal action, and otherwise that of a deterministic actor."""

    actor: Actor
    epsilon: chex.Numeric
    actions: Discrete = struct.field(pytree_node=False)

    def initial_carry(self, lanes: int) -> Any:
        return self.actor.initial_carry(lanes)

    def noise(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return Categorical.noise(key, shape, self.actions.size)

    def greedy(self) -> Actor:
        return self.actor

    def decide(self, carry: Any, obs: Any, mask: jax.Array | None, noise: Any) -> Decision:
        carry, preferred, _ = self.actor.decide(carry, obs, mask, None)
        chosen = preferred[..., None] == jnp.arange(self.actions.size)
        legal = jnp.ones_like(chosen) if mask is None else mask
        share = self.epsilon / jnp.maximum(legal.sum(axis=-1, keepdims=True), 1)
        probs = share * legal + (1 - self.epsilon) * chosen
        choices = Categorical.from_logits(jnp.log(probs), probs > 0)
        action = choices.sample(noise)
        return carry, action, choices.log_prob(action)


class Handover(Actor):
    """`first` acts until `switched` and `second` from then on. Neither has a memory."""

    first: Actor
    second: Actor
    switched: jax.Array

    def noise(self, key: jax.Array, shape: tuple[int, ...]) -> Any:
        return self.first.noise(key, shape), self.second.noise(key, shape)

    def decide(self, carry: Any, obs: Any, mask: jax.Array | None, noise: Any) -> Decision:
        first = self.first.decide(carry, obs, mask, noise[0])
        return trees.select(self.switched, self.second.decide(carry, obs, mask, noise[1]), first)
