"""Flax Linen networks and their settings."""

import functools
import math
from typing import Annotated, Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import pydantic

from jaxrl.core.products import dense_product
from jaxrl.core.references import Reference
from jaxrl.core.settings import Settings

Width = Annotated[int, pydantic.Field(gt=0, le=16_384)]
Layers = Annotated[tuple[Width, ...], pydantic.Field(max_length=64)]


class NetworkSettings(Settings):
    """The `[network]` table. docs/networks.md describes each key."""

    hidden: Layers = (64, 64)
    activation: Literal["tanh", "relu", "swish", "gelu", "elu"] = "tanh"
    critic_hidden: Layers | None = None
    torso: Reference = "flat"
    channels: Layers = (16,)
    memory: Annotated[int, pydantic.Field(ge=0, le=4096)] = 0
    head: Reference | None = None
    gaussian: Literal["plain", "bounded"] = "plain"
    normalise_observations: bool = True
    compute_dtype: Literal["float32", "bfloat16"] = "float32"

    @pydantic.field_validator("torso")
    @classmethod
    def _known_torso(cls, name: str) -> str:
        if name not in ("flat", "conv") and ":" not in name:
            raise ValueError('Give "flat", "conv", or a Flax module as "my_file:MyTorso"')
        return name

    @property
    def for_critics(self) -> "NetworkSettings":
        hidden = self.hidden if self.critic_hidden is None else self.critic_hidden
        return self.model_copy(update={"hidden": hidden})


def orthogonal(gain: float) -> nn.initializers.Initializer:
    """Flax's orthogonal initialiser, one seed at a time.

    A batched QR factorisation waits on XLA's CPU thread pool from inside it, and deadlocks when
    every thread of the pool does so at once.
    """

    def init(key: jax.Array, shape: Any, dtype: Any = jnp.float32, *_: Any) -> jax.Array:
        draw = functools.partial(nn.initializers.orthogonal(gain), shape=shape, dtype=dtype)
        return jax.custom_batching.sequential_vmap(draw)(key)

    return init


class MLP(nn.Module):
    """`[*B, features]` to `[*B, outputs]`. Parameters and the last layer are always float32."""

    settings: NetworkSettings
    outputs: int
    output_gain: float = 1.0

    @nn.compact
    def __call__(self, features: jax.Array) -> jax.Array:
        activation = getattr(nn, self.settings.activation)
        dense = functools.partial(nn.Dense, dot_general=dense_product)
        for width in self.settings.hidden:
            init = orthogonal(math.sqrt(2))
            layer = dense(width, kernel_init=init, dtype=self.settings.compute_dtype)
            features = activation(layer(features))
        init = orthogonal(self.output_gain)
        return dense(self.outputs, kernel_init=init, dtype=jnp.float32)(features)
