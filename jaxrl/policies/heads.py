"""Actor networks: from features `[*B, F]` and a mask to a distribution over actions."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl.core.actions import ActionSpec, Continuous, action_shape
from jaxrl.core.distributions import Categorical, Distribution, Gaussian, choices
from jaxrl.core.squashed import SquashedGaussian
from jaxrl.policies.networks import MLP, NetworkSettings

# A sampled Q-policy picks an action e times as often as one that is worth this much less.
Q_TEMPERATURE = 0.01
LOG_STD_RANGE = (-5.0, 2.0)


class Head(nn.Module):
    """Dense layers and the distribution on them. A user's own is named by `network.head`."""

    settings: NetworkSettings
    actions: Any

    @nn.nowrap
    def noise(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """What the distribution's `sample` takes, for `shape` decisions."""
        if isinstance(self.actions, Continuous):
            return Gaussian.noise(key, shape, self.actions.size)
        return Categorical.noise(key, shape + action_shape(self.actions), self.actions.size)


class CategoricalHead(Head):
    @nn.compact
    def __call__(self, features: jax.Array, mask: jax.Array | None = None) -> Distribution:
        logits = MLP(self.settings, self.actions.size, output_gain=0.01, name="mlp")(features)
        return choices(self.actions, logits, mask)


class GaussianHead(Head):
    """The network works in [-1, 1], and the distribution in the environment's units."""

    @nn.compact
    def __call__(self, features: jax.Array, mask: None = None) -> Gaussian:
        mean = MLP(self.settings, self.actions.size, output_gain=0.01, name="mlp")(features)
        log_std = self.param("log_std", nn.initializers.zeros, (self.actions.size,))
        centre, radius = self.actions.centre_and_radius
        log_std = jnp.broadcast_to(log_std + jnp.log(radius), mean.shape)
        return Gaussian(centre + radius * mean, log_std)


def bounded_gaussian(outputs: jax.Array) -> Gaussian:
    """`[*B, 2 D]` to a mean within [-1, 1] and a spread between e^-5 and 1."""
    mean, spread = jnp.split(jnp.tanh(outputs), 2, axis=-1)
    return Gaussian(mean, 2.5 * (spread - 1))


class BoundedGaussianHead(Head):
    """BPPO's own: a mean within the bounds and a spread for each observation. Samples are not."""

    @nn.compact
    def __call__(self, features: jax.Array, mask: None = None) -> Gaussian:
        outputs = MLP(self.settings, 2 * self.actions.size, output_gain=0.01, name="mlp")(features)
        unit, (centre, radius) = bounded_gaussian(outputs), self.actions.centre_and_radius
        return Gaussian(centre + radius * unit.mean, unit.log_std + jnp.log(radius))


class QHead(Head):
    """Action values. The distribution is their masked softmax, whose mode is the greedy action."""

    @nn.compact
    def values(self, features: jax.Array) -> jax.Array:
        return MLP(self.settings, self.actions.size, output_gain=0.01, name="mlp")(features)

    def __call__(self, features: jax.Array, mask: jax.Array | None = None) -> Categorical:
        return Categorical.from_logits(self.values(features) / Q_TEMPERATURE, mask)


class SquashedGaussianHead(Head):
    """A mean and a spread for each observation, squashed into the action's bounds."""

    @nn.compact
    def __call__(self, features: jax.Array, mask: None = None) -> SquashedGaussian:
        outputs = MLP(self.settings, 2 * self.actions.size, output_gain=0.01, name="mlp")(features)
        mean, raw = jnp.split(outputs, 2, axis=-1)
        # A smooth bound keeps a gradient at both ends. The offset makes the first spread 1.
        low, high = LOG_STD_RANGE
        log_std = low + (high - low) * nn.sigmoid(raw + math.log(-low / high))
        centre, radius = map(jnp.asarray, self.actions.centre_and_radius)
        return SquashedGaussian(Gaussian(mean, log_std), centre, radius)


# Saved policies name their head by these keys.
HEADS: dict[str, type[Head]] = {
    "categorical": CategoricalHead,
    "gaussian": GaussianHead,
    "bounded_gaussian": BoundedGaussianHead,
    "q": QHead,
    "squashed_gaussian": SquashedGaussianHead,
}


def default_head(actions: ActionSpec, network: NetworkSettings) -> str:
    if not isinstance(actions, Continuous):
        return "categorical"
    return "bounded_gaussian" if network.gaussian == "bounded" else "gaussian"
