"""Adam with gradient clipping, and the one minibatch loop."""

from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import optax
from flax import struct

from jaxrl.core import trees

Metrics = dict[str, Any]
Loss = Callable[[Any, Any], tuple[jax.Array, Metrics]]

_ADAM = optax.scale_by_adam(eps=1e-5)


@struct.dataclass
class Trainable:
    """Parameters and their optimiser's state."""

    params: Any
    adam: Any

    @classmethod
    def create(cls, params: Any) -> "Trainable":
        return cls(params, _ADAM.init(params))

    def step(
        self, loss: Loss, batch: Any, *, learning_rate: chex.Numeric, max_grad_norm: chex.Numeric
    ) -> tuple["Trainable", Metrics]:
        """One step down `loss(params, batch) -> (value, metrics)`. Adds the metric "grad_norm"."""
        gradient, metrics = jax.grad(loss, has_aux=True)(self.params, batch)
        norm = optax.tree.norm(gradient)
        shrink = max_grad_norm / jnp.maximum(norm, max_grad_norm)
        direction, adam = _ADAM.update(optax.tree.scale(shrink, gradient), self.adam)
        params = optax.tree.add_scale(self.params, -learning_rate, direction)
        return Trainable(params, adam), {**metrics, "grad_norm": norm}

    def fit(
        self,
        loss: Loss,
        data: Any,
        rows: jax.Array,
        *,
        learning_rate: chex.Numeric,
        max_grad_norm: chex.Numeric,
    ) -> tuple["Trainable", Metrics]:
        """One step for each minibatch of `data` named in `rows` `[minibatches, batch_size]`.

        The metrics are means over the minibatches.
        """

        def step(trainable: Trainable, batch_rows: jax.Array) -> tuple[Trainable, Metrics]:
            batch = trees.gather(data, batch_rows)
            return trainable.step(
                loss, batch, learning_rate=learning_rate, max_grad_norm=max_grad_norm
            )

        trainable, metrics = jax.lax.scan(step, self, rows)
        return trainable, jax.tree.map(jnp.mean, metrics)
