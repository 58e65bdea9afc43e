"""A state-value network that works at any scale of reward."""

import math
from collections.abc import Callable
from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct

from jaxrl.core import trees
from jaxrl.core.descent import Metrics, Trainable
from jaxrl.core.moments import Moments
from jaxrl.core.transitions import Transitions
from jaxrl.policies.networks import MLP
from jaxrl.policies.policy import PolicySpec
from jaxrl.policies.torsos import Torso


class ValueNetwork(nn.Module):
    """From encoded observations and any further inputs after them, `[*B, F]`, to `[*B, *shape]`."""

    spec: PolicySpec
    shape: tuple[int, ...]

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        network, observations = self.spec.network, self.spec.observations
        if network.torso != "flat":
            features, further = jnp.split(inputs, [observations.size], axis=-1)
            inputs = jnp.concatenate([Torso(network, observations)(features), further], axis=-1)
        outputs = MLP(network.for_critics, math.prod(self.shape))(inputs)
        return outputs.reshape(*inputs.shape[:-1], *self.shape)


class Critic(struct.PyTreeNode):
    """It reads the policy's encoded features and predicts standardised returns."""

    trainable: Trainable
    returns: Moments
    module: ValueNetwork = struct.field(pytree_node=False)

    @classmethod
    def create(
        cls, key: jax.Array, spec: PolicySpec, *, further: int = 0, shape: tuple[int, ...] = ()
    ) -> "Critic":
        """It reads `further` inputs after the features, and each of its values has `shape`."""
        module = ValueNetwork(spec, shape)
        params = module.init(key, jnp.zeros(spec.observations.size + further))["params"]
        return cls(Trainable.create(params), Moments.empty(shape), module)

    def _predict(self, params: Any, inputs: jax.Array) -> jax.Array:
        return jnp.asarray(self.module.apply({"params": params}, inputs))

    def value(self, inputs: jax.Array) -> jax.Array:
        """`[*B, inputs]` to `[*B, *shape]`, in the units of the reward."""
        return self.returns.restore(self._predict(self.trainable.params, inputs))

    def fit(
        self, inputs: jax.Array, targets: jax.Array, rows: jax.Array, **rates: chex.Numeric
    ) -> tuple["Critic", Metrics]:
        """Regress on `targets` `[R, *shape]`. `rows` and `rates` are as for `Trainable.fit`."""
        returns = self.returns.add(targets)

        def loss(params: Any, batch: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, Metrics]:
            error = 0.5 * jnp.square(self._predict(params, batch[0]) - batch[1]).mean()
            return error, {"loss": error}

        data = inputs, returns.standardise(targets)
        trainable, metrics = self.trainable.fit(loss, data, rows, **rates)
        metrics = {f"value_{name}": value for name, value in metrics.items()}
        return Critic(trainable, returns, self.module), metrics


def successor_values(
    steps: Transitions, value: jax.Array, value_after: Callable[[Any], jax.Array]
) -> jax.Array:
    """The value `[T, N, ...]` of each step's true successor, given that of its observation.

    It is the next step's `value`, except at a time limit and at the rollout's end. Only there is
    `value_after((time [N], lane [N]))` asked, for one step in each lane at a time. After a
    termination the result is arbitrary.
    """
    time, lanes = jnp.arange(len(value))[:, None], jnp.arange(value.shape[1])

    def fill(loop: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        missing, known = loop
        first = jnp.argmax(missing, axis=0)
        found = jnp.broadcast_to(value_after((first, lanes)), known.shape)
        filled = missing & (time == first)
        return missing & ~filled, trees.select(filled, found, known)

    missing = (steps.truncated | (time == len(value) - 1)) & ~steps.terminated
    loop = missing, jnp.roll(value, -1, axis=0)
    return jax.lax.while_loop(lambda loop: loop[0].any(), fill, loop)[1]
