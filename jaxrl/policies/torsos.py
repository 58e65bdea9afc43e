"""What a network does with an observation before its dense layers: a torso, then a memory."""

import itertools
import math
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl.core import references
from jaxrl.core.errors import UserError
from jaxrl.core.products import dense_product
from jaxrl.policies.networks import NetworkSettings, orthogonal
from jaxrl.policies.observations import ObservationSpec

# A convolution halves any side longer than this.
SMALL_SIDE = 16


class Convolutions(nn.Module):
    """3 x 3 convolutions over each leaf `[B, H, W]` or `[B, H, W, C]`. Other leaves pass by."""

    settings: NetworkSettings

    @nn.compact
    def __call__(self, obs: Any) -> jax.Array:
        leaves = jax.tree.leaves(obs)
        if not any(leaf.ndim in (3, 4) for leaf in leaves):
            raise UserError(
                'network.torso = "conv" needs an observation of shape [H, W] or [H, W, C], not '
                f"{', '.join(str(list(leaf.shape[1:])) for leaf in leaves)}."
            )
        seen = [self._look(leaf) if leaf.ndim in (3, 4) else leaf for leaf in leaves]
        return jnp.concatenate([jax.lax.collapse(part[..., None], 1) for part in seen], axis=-1)

    def _look(self, image: jax.Array) -> jax.Array:
        image = image if image.ndim == 4 else image[..., None]
        for channels in self.settings.channels:
            layer = nn.Dense(
                channels,
                kernel_init=orthogonal(math.sqrt(2)),
                dot_general=dense_product,
                dtype=self.settings.compute_dtype,
            )
            image = nn.relu(layer(_patches(image)))
        return image


def _patches(image: jax.Array) -> jax.Array:
    """Each pixel's 3 x 3 neighbourhood, `[B, H', W', 9 C]`, with zeros beyond the edges.

    A dense layer on these is a convolution, whose gradient is much faster on a CPU than XLA's own.
    """
    height, width = image.shape[1:3]
    down, across = (1 + (side > SMALL_SIDE) for side in (height, width))
    padded = jnp.pad(image, ((0, 0), (1, 1), (1, 1), (0, 0)))
    shifts = itertools.product(range(3), repeat=2)
    return jnp.concatenate(
        [padded[:, y : y + height : down, x : x + width : across] for y, x in shifts], axis=-1
    )


class Torso(nn.Module):
    """Encoded observations `[*B, features]` to `[*B, outputs]`, by the torso that is named."""

    settings: NetworkSettings
    observations: ObservationSpec

    @nn.compact
    def __call__(self, features: jax.Array) -> jax.Array:
        if (name := self.settings.torso) == "flat":
            return features
        if name == "conv":
            module = Convolutions(self.settings, name="module")
        else:
            module = references.find(name, nn.Module)(name="module")
        rows = features.reshape(math.prod(features.shape[:-1]), features.shape[-1])
        outputs = module(self.observations.unflatten(rows))
        if getattr(outputs, "ndim", None) != 2 or outputs.shape[0] != rows.shape[0]:
            raise UserError(f"{name} must turn a batch of observations into [batch, features].")
        return outputs.reshape(*features.shape[:-1], outputs.shape[-1]).astype(jnp.float32)


class History(NamedTuple):
    """What came before the observations that a recurrent policy is given.

    Attributes:
        carry: `[*B, memory]`, as it was before the first of them.
        starts: bool `[B, T]`, true where an episode begins, if they are sequences `[B, T, ...]`.
    """

    carry: jax.Array
    starts: jax.Array | None = None


class Memory(nn.Module):
    """A gated recurrent unit (Cho et al., 2014). It returns its state after each input.

    Flax's cell makes six products a step. Here the inputs' share is taken out of the loop, and one
    product is left in it.
    """

    size: int

    @nn.compact
    def __call__(self, inputs: jax.Array, history: History) -> jax.Array:
        drive = nn.Dense(3 * self.size, dot_general=dense_product, name="inputs")(inputs)
        kernel = self.param("kernel", orthogonal(1.0), (self.size, 3 * self.size))

        def step(carry: jax.Array, drive: jax.Array) -> jax.Array:
            own, given = jnp.split(dense_product(carry, kernel), 3, -1), jnp.split(drive, 3, -1)
            # The offset starts the unit off keeping most of what it holds.
            reset, keep = nn.sigmoid(given[0] + own[0]), nn.sigmoid(given[1] + own[1] + 1)
            return keep * carry + (1 - keep) * jnp.tanh(given[2] + reset * own[2])

        if history.starts is None:
            return step(history.carry, drive)

        def advance(carry: jax.Array, now: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
            carry = step(jnp.where(now[1][:, None], 0.0, carry), now[0])
            return carry, carry

        by_time = drive.swapaxes(0, 1), history.starts.T
        return jax.lax.scan(advance, history.carry, by_time)[1].swapaxes(0, 1)
