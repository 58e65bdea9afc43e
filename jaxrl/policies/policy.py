"""The Policy: everything needed to act, in one pytree."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
from flax import struct

from jaxrl.core.actions import ActionSpec
from jaxrl.core.distributions import Distribution
from jaxrl.core.errors import UserError
from jaxrl.core.moments import Moments
from jaxrl.core.settings import Settings
from jaxrl.policies.actor import Actor, Decision
from jaxrl.policies.columns import Columns
from jaxrl.policies.heads import HEADS, Head, default_head
from jaxrl.policies.networks import NetworkSettings
from jaxrl.policies.observations import ObservationSpec

# A feature that barely varied in training must not swamp the network when it does vary.
MAX_DEVIATIONS = 10.0


class PolicySpec(Settings):
    """The static half of a policy, saved as JSON beside its arrays.

    Attributes:
        head: A key of HEADS, or None for the one that the action spec picks.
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
        head = self.head or default_head(self.actions, self.network)
        return HEADS[head](self.network, self.actions)


class Policy(Actor):
    """A network with its observation encoder, normaliser and action scaling."""

    params: Any
    normaliser: Moments | None
    spec: PolicySpec = struct.field(pytree_node=False)
    explores: bool = struct.field(pytree_node=False, default=True)

    @classmethod
    def create(cls, key: jax.Array, spec: PolicySpec) -> "Policy":
        size = spec.observations.size
        normaliser = Moments.empty((size,)) if spec.network.normalise_observations else None
        return cls(spec.module.init(key, jnp.zeros(size))["params"], normaliser, spec)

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

    def score(self, params: Any, features: jax.Array, mask: jax.Array | None) -> Any:
        """The distribution that `params` give to encoded observations, for use in a loss."""
        return self.spec.module.apply({"params": params}, features, mask)

    def distribution(self, obs: Any, mask: jax.Array | None = None) -> Distribution:
        return self.score(self.params, self.encode(obs), mask)

    def greedy(self) -> "Policy":
        return self.replace(explores=False)

    def noise(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array | None:
        return self.spec.module.noise(key, shape) if self.explores else None

    def decide(self, carry: Any, obs: Any, mask: jax.Array | None, noise: Any) -> Decision:
        distribution = self.distribution(obs, mask)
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
        if mask is None and self.spec.masked:
            raise UserError("This policy was trained with action masks. Call act(obs, mask).")
        if mask is not None and not isinstance(mask, jax.core.Tracer):
            mask = np.asarray(mask, bool)
            if mask.ndim == 0 or not mask.any(axis=-1).all():
                raise UserError("The mask has a row with no legal action. True means legal.")
        if self.spec.columns is not None and _holds_raw_rows(obs):
            obs = self.spec.columns.encode(obs)
        return _act(self, self.spec.observations.as_arrays(obs), mask, key)

    def decode(self, action: Any) -> Any:
        """`act`'s result as the training data spelled it: a name, or a dict of a vector's axes."""
        if self.spec.columns is None:
            raise UserError("This policy was not trained on named columns, so it has no names.")
        return self.spec.columns.decode(action)


def _holds_raw_rows(obs: Any) -> bool:
    first = obs[0] if isinstance(obs, list | tuple) and obs else obs
    return hasattr(first, "keys")


@jax.jit
def _act(policy: Policy, obs: Any, mask: jax.Array | None, key: jax.Array | None) -> jax.Array:
    batch = policy.spec.observations.flatten(obs).shape[:-1]
    if mask is not None and mask.shape != (expected := (*batch, policy.spec.actions.size)):
        raise UserError(f"The mask has shape {mask.shape}, but {expected} fits the observations.")
    noise = None if key is None else policy.replace(explores=True).noise(key, batch)
    return policy.spec.actions.clip(policy.decide(None, obs, mask, noise)[1])
