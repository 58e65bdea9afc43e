"""Limits on an environment's metrics, as penalties with one learned multiplier each.

A limited metric is any smooth function of an episode's totals, such as a rate or a ratio of rates.
Its gradient prices each count, so the cost of a step is what that step does to the metric.
"""

import chex
import jax
import jax.numpy as jnp
from flax import struct
from jax.flatten_util import ravel_pytree

from jaxrl.core.descent import Metrics
from jaxrl.core.transitions import Transitions
from jaxrl.env.base import Environment
from jaxrl.env.episodes import step_counts
from jaxrl.env.tally import Totals

# The weight of the newest batch in the running means. Rare costs need several batches to measure.
SMOOTHING = 0.2


class Lagrangian(struct.PyTreeNode):
    """The multipliers, shaped like their metrics, and running per-step means.

    A multiplier is the size of its penalty relative to the reward, both as root mean squares, so
    neither the reward's units nor the cost's matter.
    """

    multipliers: dict[str, jax.Array]
    counts: Totals
    squares: Totals
    ends: jax.Array

    @classmethod
    def create(cls, env: Environment, limits: dict[str, float], example: Totals) -> "Lagrangian":
        """`example` has the shapes of one episode's totals."""
        zeros = jax.tree.map(jnp.zeros_like, example)
        metrics = env.metrics(zeros)
        multipliers = {name: jnp.zeros_like(metrics[name]) for name in limits}
        return cls(multipliers, zeros, zeros, jnp.float32(0))

    def penalise(
        self,
        env: Environment,
        limits: dict[str, float],
        steps: Transitions,
        *,
        learning_rate: chex.Numeric,
        damping: chex.Numeric,
        margin: chex.Numeric,
    ) -> tuple["Lagrangian", jax.Array, Metrics]:
        """Learn from a rollout `[T, N]`, and return the penalty `[T, N]` of each of its steps."""
        counts = step_counts(steps.reward, steps.counts)
        batch = counts, jax.tree.map(jnp.square, counts), steps.done
        means, squares, ends = jax.tree.map(
            lambda old, new: old + SMOOTHING * (new.mean(axis=(0, 1)) - old),
            (self.counts, self.squares, self.ends),
            batch,
        )
        totals, unflatten = ravel_pytree(means)
        totals /= jnp.maximum(ends, SMOOTHING / steps.done.size)

        def limited(totals: jax.Array) -> dict[str, jax.Array]:
            metrics = env.metrics(unflatten(totals))
            return {name: metrics[name] for name in limits}

        # Forward mode keeps one group's 0 / 0 out of the other groups' slopes.
        values, slopes = limited(totals), jax.jacfwd(limited)(totals)
        multipliers, price = {}, jnp.zeros_like(totals)
        for name, limit in limits.items():
            excess = _relative_excess(values[name], limit - margin * jnp.abs(limit))
            multipliers[name] = jnp.maximum(0, self.multipliers[name] + learning_rate * excess)
            slope = _unit_slope(slopes[name], ravel_pytree(squares)[0])
            # A multiplier alone only integrates, so it and the policy would circle the solution.
            weight = jnp.maximum(0, multipliers[name] + damping * excess)
            price += (weight[..., None] * slope).reshape(-1, len(price)).sum(axis=0)
        prices = unflatten(price * jnp.sqrt(squares["return"]))
        penalty = sum(
            (count * prices[name]).reshape(*steps.done.shape, -1).sum(axis=-1)
            for name, count in counts.items()
        )
        metrics = {f"multiplier_{name}": value.max() for name, value in multipliers.items()}
        return Lagrangian(multipliers, means, squares, ends), jnp.asarray(penalty), metrics


def _relative_excess(value: jax.Array, target: jax.Array) -> jax.Array:
    """How far `value` is above `target`, within [-1, 1]. 0 where there is no data."""
    return jnp.clip(jnp.nan_to_num((value - target) / jnp.abs(target)), -1, 1)


def _unit_slope(slope: jax.Array, mean_squares: jax.Array) -> jax.Array:
    """Scale each row of prices `[..., counts]` so that a step's cost is of the order of 1."""
    slope = jnp.where(jnp.isfinite(slope), slope, 0.0)
    size = jnp.sqrt((slope**2 * mean_squares).sum(axis=-1, keepdims=True))
    return jnp.where(size > 0, slope / size, 0.0)
