"""Adam with gradient clipping, and the one minibatch loop."""

from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax.flatten_util import ravel_pytree

from jaxrl.core import sharding, trees

Metrics = dict[str, Any]
Loss = Callable[[Any, Any], tuple[jax.Array, Metrics]]

_ADAM = optax.scale_by_adam(eps=1e-5)
# Past this many parameters, joining the layers into one vector costs more than it saves.
MAX_JOINED = 1 << 17


def _joined(params: Any) -> tuple[Any, Callable[[Any], Any]]:
    """A small network's parameters as one vector, a large one's as they are, and the way back."""
    leaves = jax.tree.leaves(params)
    if sum(jnp.size(leaf) for leaf in leaves) > MAX_JOINED:
        return params, lambda same: same
    return ravel_pytree(params)


class Trainable(struct.PyTreeNode):
    """Parameters and their optimiser's state.

    The optimiser sees a small network's parameters as one vector, so a step is a few large
    operations and not a few for each layer.
    """

    params: Any
    adam: Any

    @classmethod
    def create(cls, params: Any) -> "Trainable":
        return cls(params, _ADAM.init(_joined(params)[0]))

    def step(
        self, loss: Loss, batch: Any, *, learning_rate: chex.Numeric, max_grad_norm: chex.Numeric
    ) -> tuple["Trainable", Metrics]:
        """One step down `loss(params, batch) -> (value, metrics)`. Adds the metric "grad_norm"."""
        vector, unravel = _joined(self.params)
        gradient, metrics = jax.grad(loss, has_aux=True)(self.params, sharding.spread(batch))
        gradient = _joined(gradient)[0]
        norm = optax.tree.norm(gradient)
        shrink = max_grad_norm / jnp.maximum(norm, max_grad_norm)
        direction, adam = _ADAM.update(optax.tree.scale(shrink, gradient), self.adam)
        params = unravel(
            jax.tree.map(lambda old, way: old - learning_rate * way, vector, direction)
        )
        return Trainable(params, adam), {**metrics, "grad_norm": norm}

    def fit(
        self, loss: Loss, data: Any, rows: jax.Array, **rates: chex.Numeric
    ) -> tuple["Trainable", Metrics]:
        """A `step` for each minibatch of `data` named in `rows` `[minibatches, batch_size]`.

        The metrics are means over the minibatches.
        """
        vector, unravel = _joined(self.params)
        data = sharding.everywhere(data)  # once, since any device may draw any row

        def vector_loss(vector: jax.Array, batch: Any) -> tuple[jax.Array, Metrics]:
            return loss(unravel(vector), batch)

        def step(flat: Trainable, batch_rows: jax.Array) -> tuple[Trainable, Metrics]:
            return flat.step(vector_loss, trees.gather(data, sharding.spread(batch_rows)), **rates)

        flat, metrics = jax.lax.scan(step, self.replace(params=vector), rows)
        return flat.replace(params=unravel(flat.params)), jax.tree.map(jnp.mean, metrics)
