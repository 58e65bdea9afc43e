"""A state-value network that works at any scale of reward."""

from typing import Any

import chex
import jax
import jax.numpy as jnp
from flax import struct

from jaxrl.core import trees
from jaxrl.core.descent import Metrics, Trainable
from jaxrl.core.moments import Moments
from jaxrl.core.transitions import Transitions
from jaxrl.policies.networks import MLP
from jaxrl.policies.policy import Policy, PolicySpec


class Critic(struct.PyTreeNode):
    """It reads the policy's encoded features and predicts standardised returns."""

    trainable: Trainable
    returns: Moments
    module: MLP = struct.field(pytree_node=False)

    @classmethod
    def create(cls, key: jax.Array, spec: PolicySpec) -> "Critic":
        module = MLP(spec.network, outputs=1)
        params = module.init(key, jnp.zeros(spec.observations.size))["params"]
        return cls(Trainable.create(params), Moments.empty(), module)

    def _predict(self, params: Any, features: jax.Array) -> jax.Array:
        return jnp.asarray(self.module.apply({"params": params}, features))[..., 0]

    def value(self, features: jax.Array) -> jax.Array:
        """`[*B, features]` to `[*B]`, in the units of the reward."""
        return self.returns.restore(self._predict(self.trainable.params, features))

    def successor_values(self, policy: Policy, steps: Transitions, value: jax.Array) -> jax.Array:
        """The value `[T, N]` of each step's true successor, given that of its observation.

        It is the next step's `value`, except at a time limit and at the rollout's end. The network
        runs on those few rows alone, one per lane at a time. After a termination it is arbitrary.
        """
        time, lanes = jnp.arange(len(value))[:, None], jnp.arange(value.shape[1])

        def fill(loop: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            missing, known = loop
            first = jnp.argmax(missing, axis=0)
            found = self.value(policy.encode(trees.take(steps.next_obs, (first, lanes))))
            filled = missing & (time == first)
            return missing & ~filled, jnp.where(filled, found, known)

        missing = (steps.truncated | (time == len(value) - 1)) & ~steps.terminated
        loop = missing, jnp.roll(value, -1, axis=0)
        return jax.lax.while_loop(lambda loop: loop[0].any(), fill, loop)[1]

    def fit(
        self, features: jax.Array, targets: jax.Array, rows: jax.Array, **rates: chex.Numeric
    ) -> tuple["Critic", Metrics]:
        """Regress on `targets` `[R]`. `rows` and `rates` are as for `Trainable.fit`."""
        returns = self.returns.add(targets)

        def loss(params: Any, batch: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, Metrics]:
            error = 0.5 * jnp.square(self._predict(params, batch[0]) - batch[1]).mean()
            return error, {"loss": error}

        data = features, returns.standardise(targets)
        trainable, metrics = self.trainable.fit(loss, data, rows, **rates)
        metrics = {f"value_{name}": value for name, value in metrics.items()}
        return Critic(trainable, returns, self.module), metrics
