"""The Policy: everything needed to act, in one pytree."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
from flax import struct

from jaxrl.core import references
from jaxrl.core.actions import ActionSpec, has_choice
from jaxrl.core.distributions import Distribution
from jaxrl.core.errors import UserError
from jaxrl.core.moments import Moments
from jaxrl.core.settings import Settings
from jaxrl.policies.actor import Actor, Decision
from jaxrl.policies.columns import Columns
from jaxrl.policies.heads import HEADS, Head, default_head
from jaxrl.policies.networks import NetworkSettings
from jaxrl.policies.observations import ObservationSpec
from jaxrl.policies.torsos import History, Memory, Torso

# A feature that barely varied in training must not swamp the network when it does vary.
MAX_DEVIATIONS = 10.0


class PolicySpec(Settings):
    """The static half of a policy, saved as JSON beside its arrays.

    Attributes:
        head: A key of HEADS, or None for `network.head` or else the one that the actions pick.
        masked: It was trained under action masks, so `act` refuses to go without one.
        columns: How raw rows become observations, if it was trained on named columns.
        from_dataset: It learned from logged rows, on which it must not be judged.
    """

    # An action's bounds may be infinite.
    model_config = pydantic.ConfigDict(allow_inf_nan=True, ser_json_inf_nan="strings")

    observations: ObservationSpec
    actions: ActionSpec
    network: NetworkSettings = NetworkSettings()
    head: str | None = None
    masked: bool = False
    columns: Columns | None = None
    from_dataset: bool = False

    @property
    def module(self) -> Head:
        if self.head is None and self.network.head is not None:
            return references.find(self.network.head, Head)(self.network, self.actions)
        head = self.head or default_head(self.actions, self.network)
        return HEADS[head](self.network, self.actions)

    @property
    def torso(self) -> Torso:
        return Torso(self.network, self.observations)


class Policy(Actor):
    """A network with its observation encoder, normaliser and action scaling.

    `params` are the head's, and under "torso" and "memory" those of the parts before it.
    """

    params: Any
    normaliser: Moments | None
    spec: PolicySpec = struct.field(pytree_node=False)
    explores: bool = struct.field(pytree_node=False, default=True)

    @classmethod
    def create(cls, key: jax.Array, spec: PolicySpec) -> "Policy":
        size, memory = spec.observations.size, spec.network.memory
        normaliser = Moments.empty((size,)) if spec.network.normalise_observations else None
        inputs, parts = jnp.zeros(size), {}
        if spec.network.torso != "flat":
            inputs, variables = spec.torso.init_with_output(jax.random.fold_in(key, 1), inputs)
            if others := set(variables) - {"params"}:
                raise UserError(f"{spec.network.torso} keeps {others}. A torso has only params.")
            parts["torso"] = variables.get("params", {})
        if memory:
            blank = History(jnp.zeros(memory))
            parts["memory"] = Memory(memory).init(jax.random.fold_in(key, 2), inputs, blank)[
                "params"
            ]
            inputs = jnp.concatenate([inputs, blank.carry])
        return cls({**spec.module.init(key, inputs)["params"], **parts}, normaliser, spec)

    def encode(self, obs: Any) -> jax.Array:
        """Observations to the network's input `[*B, features]`."""
        features = self.spec.observations.flatten(obs)
        if self.normaliser is None:
            return features
        return jnp.clip(self.normaliser.standardise(features), -MAX_DEVIATIONS, MAX_DEVIATIONS)

    def adapt_to(self, obs: Any) -> "Policy":
        """Add a batch of observations to the normaliser's statistics."""
        if self.normaliser is None:
            return self
        rows = self.spec.observations.flatten(obs).reshape(-1, self.spec.observations.size)
        return self.replace(normaliser=self.normaliser.add(rows))

    def settled(self) -> "Policy":
        """With a normaliser that `adapt_to` no longer moves.

        Moving it changes the actions, which shifts the observations further. That alone can wreck
        a trained policy.
        """
        if self.normaliser is None:
            return self
        return self.replace(normaliser=self.normaliser.frozen())

    def read(
        self, params: Any, features: jax.Array, history: History | None = None
    ) -> tuple[Any, Any]:
        """The head's input for encoded observations, and the memory after each, or None."""
        inputs: Any = features
        if self.spec.network.torso != "flat":
            inputs = self.spec.torso.apply({"params": params["torso"]}, features)
        if not self.spec.network.memory:
            return inputs, None
        if history is None:
            raise UserError("This policy has a memory, so it cannot judge rows one at a time.")
        unit = Memory(self.spec.network.memory)
        memory: Any = unit.apply({"params": params["memory"]}, inputs, history)
        return jnp.concatenate([inputs, memory], axis=-1), memory

    def score(
        self, params: Any, features: jax.Array, mask: Any, history: History | None = None
    ) -> Any:
        """The distribution that `params` give to encoded observations, for use in a loss."""
        inputs = self.read(params, features, history)[0]
        return self.spec.module.apply({"params": params}, inputs, mask)

    def distribution(
        self, obs: Any, mask: jax.Array | None = None, history: History | None = None
    ) -> Distribution:
        return self.score(self.params, self.encode(obs), mask, history)

    def consider(self, carry: Any, obs: Any, mask: jax.Array | None) -> tuple[Any, Any]:
        """The memory after one more observation, and the distribution that it leads to."""
        inputs, carry = self.read(self.params, self.encode(obs), History(carry))
        return carry, self.spec.module.apply({"params": self.params}, inputs, mask)

    def greedy(self) -> "Policy":
        return self.replace(explores=False)

    def initial_carry(self, lanes: int) -> jax.Array | None:
        memory = self.spec.network.memory
        return jnp.zeros((lanes, memory), jnp.float32) if memory else None

    def noise(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array | None:
        return self.spec.module.noise(key, shape) if self.explores else None

    def decide(self, carry: Any, obs: Any, mask: jax.Array | None, noise: Any) -> Decision:
        carry, distribution = self.consider(carry, obs, mask)
        if noise is None:
            action = distribution.mode()
            return carry, action, jnp.zeros_like(distribution.log_prob(action))
        action = distribution.sample(noise)
        return carry, action, distribution.log_prob(action)

    def act(self, obs: Any, mask: Any = None, key: jax.Array | None = None) -> jax.Array:
        """The action for one observation or a batch: the likeliest, or a sample if given a key.

        Args:
            obs: An observation as the environment makes it, with or without leading batch axes.
                A policy trained on named columns also takes raw rows: a dict, a list of dicts or a
                DataFrame. Its `decode` names the result.
            mask: `[..., actions]`, true where legal. Required if the policy was trained with one.
            key: A PRNG key to sample with.
        """
        if self.spec.network.memory:
            raise UserError(
                "This policy has a memory. Call `memory, action = policy.act_with(memory, obs)`, "
                "with memory = None at the start of each episode."
            )
        return self.act_with(None, obs, mask, key)[1]

    def act_with(
        self, memory: Any, obs: Any, mask: Any = None, key: jax.Array | None = None
    ) -> tuple[Any, jax.Array]:
        """`(memory, action)`: `act`, given the last call's memory. None or zeros start afresh."""
        if mask is None and self.spec.masked:
            raise UserError("This policy was trained with action masks. Call act(obs, mask).")
        if mask is not None and not isinstance(mask, jax.core.Tracer):
            mask = np.asarray(mask, bool)
            if mask.ndim == 0 or not has_choice(self.spec.actions, mask).all():
                raise UserError("The mask has a row with no legal action. True means legal.")
        if self.spec.columns is not None and _holds_raw_rows(obs):
            obs = self.spec.columns.encode(obs)
        program, leaves = self._acting
        return program(leaves, memory, self.spec.observations.as_arrays(obs), mask, key)

    @functools.cached_property
    def _acting(self) -> tuple[Any, list[Any]]:
        """Flattening a policy and hashing its spec would cost more than a small network does."""
        leaves, structure = jax.tree.flatten(self)
        return _program(structure), leaves

    def decode(self, action: Any) -> Any:
        """`act`'s result as the training data spelled it: a name, or a dict of a vector's axes."""
        if self.spec.columns is None:
            raise UserError("This policy was not trained on named columns, so it has no names.")
        return self.spec.columns.decode(action)


def _holds_raw_rows(obs: Any) -> bool:
    first = obs[0] if isinstance(obs, list | tuple) and obs else obs
    return hasattr(first, "keys")


@functools.lru_cache(64)
def _program(structure: Any) -> Any:
    return jax.jit(lambda leaves, *inputs: act(jax.tree.unflatten(structure, leaves), *inputs))


def act(policy: Policy, memory: Any, obs: Any, mask: Any, key: Any) -> tuple[Any, jax.Array]:
    """The pure part of `Policy.act_with`."""
    spec = policy.spec
    batch = spec.observations.flatten(obs).shape[:-1]
    if mask is not None and mask.shape != (expected := (*batch, spec.actions.size)):
        raise UserError(f"The mask has shape {mask.shape}, but {expected} fits the observations.")
    if spec.network.memory:
        expected = (*batch, spec.network.memory)
        memory = jnp.zeros(expected) if memory is None else memory
        if memory.shape != expected:
            raise UserError(f"The memory has shape {memory.shape}, but {expected} is needed.")
    noise = None if key is None else policy.replace(explores=True).noise(key, batch)
    memory, action, _ = policy.decide(memory, obs, mask, noise)
    return memory, spec.actions.clip(action)
