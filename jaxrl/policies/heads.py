"""Actor networks: from features `[*B, F]` and a mask to a distribution over actions."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl.core.actions import ActionSpec, Discrete
from jaxrl.core.distributions import Categorical, Gaussian
from jaxrl.policies.networks import MLP, NetworkSettings


class Head(nn.Module):
    """A torso and the head on it."""

    settings: NetworkSettings
    actions: Any

    @nn.nowrap
    def noise(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """What the distribution's `sample` takes, for `shape` decisions."""
        family = Categorical if isinstance(self.actions, Discrete) else Gaussian
        return family.noise(key, shape, self.actions.size)


class CategoricalHead(Head):
    @nn.compact
    def __call__(self, features: jax.Array, mask: jax.Array | None = None) -> Categorical:
        logits = MLP(self.settings, self.actions.size, output_gain=0.01, name="mlp")(features)
        return Categorical.from_logits(logits, mask)


class GaussianHead(Head):
    """The network works in [-1, 1], and the distribution in the environment's units."""

    @nn.compact
    def __call__(self, features: jax.Array, mask: None = None) -> Gaussian:
        mean = MLP(self.settings, self.actions.size, output_gain=0.01, name="mlp")(features)
        log_std = self.param("log_std", nn.initializers.zeros, (self.actions.size,))
        centre, radius = self.actions.centre_and_radius
        log_std = jnp.broadcast_to(log_std + jnp.log(radius), mean.shape)
        return Gaussian(centre + radius * mean, log_std)


# Saved policies name their head by these keys.
HEADS: dict[str, type[Head]] = {"categorical": CategoricalHead, "gaussian": GaussianHead}


def default_head(actions: ActionSpec) -> str:
    return "categorical" if isinstance(actions, Discrete) else "gaussian"
