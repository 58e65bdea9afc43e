"""What BPPO and IQL share: a clone to start from, critics to consult, and an offline estimate."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.core import trees
from jaxrl.core.actions import Discrete
from jaxrl.learners.base import Learner
from jaxrl.learners.experience import Experience, in_blocks
from jaxrl.learners.logged_values import CriticsSettings, Values
from jaxrl.policies.policy import Policy

# The estimate is a mean, and is taken after every update, so more states would buy little.
ESTIMATE_ROWS = 8192


class Improver(Learner):
    """A learner that follows the `critics` stage. `validation` only ranks policies."""

    critics: CriticsSettings
    train: Experience
    validation: Experience

    def start(self, key: jax.Array, policy: Policy, extras: Any) -> Any:
        return self.init(key, policy, Values.restore(extras, policy.spec, self.critics))

    def init(self, key: jax.Array, policy: Policy, values: Values | None = None) -> Any:
        raise NotImplementedError

    def penalty(self, clone: Policy, features: jax.Array, mask: Any, action: Any) -> Any:
        """What to take off an advantage, in `Values.unit`s. No action means every discrete one."""
        return 0.0

    def estimate(self, clone: Policy, values: Values, params: Any) -> jax.Array:
        """The mean advantage, on validation states, of the policy with `params`.

        That is the gain per decision if the policy met the states that the logging policy met.
        It takes the lowest of the Q networks. A continuous policy plays its mean; a discrete one
        is weighted by its probabilities, because its likeliest action changes only in jumps.
        """

        def gain(obs: Any, mask: Any) -> jax.Array:
            features = clone.encode(obs)
            distribution = clone.score(params, features, mask)
            action = None if isinstance(clone.spec.actions, Discrete) else distribution.mode()
            advantage = values.advantage(features, action)
            advantage -= values.unit * self.penalty(clone, features, mask, action)
            return (distribution.probs * advantage).sum(-1) if action is None else advantage

        data = self.validation
        rows = jnp.linspace(0, data.size - 1, min(data.size, ESTIMATE_ROWS)).round().astype(int)
        return in_blocks(gain, *trees.take((data.obs, data.mask), rows)).mean()
