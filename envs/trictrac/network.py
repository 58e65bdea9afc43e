"""A policy head that scores each play by the board that it leads to."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.distributions import Categorical
from jaxrl.core.errors import UserError
from jaxrl.policies.heads import Head
from jaxrl.policies.networks import MLP

from . import observations
from .board import FIELDS
from .lookahead import LEVELS, LONE, gains
from .plays import by_action

# Exposures are small numbers that matter a lot, so their weight has to move faster than the rest.
CAUTION_SCALE = 8.0


class BoardHead(Head):
    """The network prices the nth checker on each field, and a play's logit is the change in total.

    So what it learns about a field holds for every play and roll that touch that field. Its two
    further outputs are the weight of a lone checker's exposure, and the logit of going.
    """

    @nn.compact
    def __call__(self, features: jax.Array, mask: jax.Array | None = None) -> Categorical:
        if self.settings.normalise_observations or features.shape[-1] != observations.SIZE:
            raise UserError(
                "BoardHead reads trictrac's observation as it is. Set "
                "network.normalise_observations = false, and use no torso or memory."
            )
        batch, prices = features.shape[:-1], LEVELS * FIELDS
        outputs = MLP(self.settings, prices + 2, output_gain=0.01, name="mlp")(features)
        worth, caution, going = jnp.split(outputs, [prices, prices + 1], axis=-1)
        risk = CAUTION_SCALE * caution * observations.part(features, "exposure")
        worth = worth.reshape(*batch, LEVELS, FIELDS) - risk[..., None, :] * np.float32(LONE)
        gain = gains(worth, observations.own_counts(features), observations.dice_of(features))
        return Categorical.from_logits(by_action(gain, going[..., 0]), mask)
