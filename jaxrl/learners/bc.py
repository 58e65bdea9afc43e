"""Behaviour cloning: maximum likelihood, keeping the epoch that fits held-out rows best."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl.core import losses, trees
from jaxrl.core.actions import Continuous
from jaxrl.core.descent import Metrics, Trainable
from jaxrl.core.settings import Count, Duration, LearnerSettings, Positive
from jaxrl.core.shuffle import minibatch_rows
from jaxrl.core.transitions import Transitions
from jaxrl.data import sequences
from jaxrl.learners.base import Learner
from jaxrl.policies.policy import Policy
from jaxrl.policies.torsos import History

# A minibatch of fewer sequences would be too much like one episode.
MIN_SEQUENCES = 8


class BCSettings(LearnerSettings):
    """The `[bc]` table."""

    teacher_steps: Duration = 65_536
    epochs: Duration = 10
    batch_size: Count = 256
    learning_rate: Positive = 3e-3
    anneal: bool = True
    max_grad_norm: Positive = 0.5
    sequence_length: Count = 1024


class Examples(struct.PyTreeNode):
    """What to do in each of `N` situations: `obs` `[N, ...]`, `mask` `[N, A]` or None, `action`.

    For a policy with a memory they are sequences `[N, T, ...]` with a `history`, and `weight`
    `[N, T]` is false for padding.
    """

    obs: Any
    mask: Any
    action: Any
    history: History | None = None
    weight: Any = None

    @classmethod
    def of(cls, rows: Transitions) -> "Examples":
        return cls(rows.obs, rows.mask, rows.action)

    def in_sequences(self, episode: np.ndarray, longest: int, memory: int) -> "Examples":
        """Host rows as `sequences.pack` lays them out, for a memory of that size."""
        rows, starts, real = sequences.pack(episode, longest)
        history = History(np.zeros((len(rows), memory), np.float32), starts)  # type: ignore[arg-type]
        return trees.take(self, rows).replace(history=history, weight=real)

    @property
    def span(self) -> int:
        """How many steps each example holds."""
        return 1 if self.history is None else self.action.shape[1]

    def per_batch(self, steps: int) -> int:
        """How many examples make a minibatch of about so many steps."""
        wanted = steps if self.history is None else max(steps // self.span, MIN_SEQUENCES)
        return min(wanted, len(self.action))


def likeness(policy: Policy, params: Any, batch: Examples) -> dict[str, jax.Array]:
    """Each example's "log_likelihood", and its "accuracy" or, if continuous, squared "error"."""
    distribution = policy.score(params, policy.encode(batch.obs), batch.mask, batch.history)
    log_likelihood, mode = distribution.log_prob(batch.action), distribution.mode()
    if isinstance(actions := policy.spec.actions, Continuous):
        error = jnp.square(actions.clip(mode) - actions.clip(batch.action)).mean(axis=-1)
        return {"log_likelihood": log_likelihood, "error": error}
    same = (mode == batch.action).reshape(*log_likelihood.shape, -1).all(axis=-1)
    return {"log_likelihood": log_likelihood, "accuracy": same}


def cloning_loss(policy: Policy, params: Any, batch: Examples) -> tuple[jax.Array, Metrics]:
    figures = likeness(policy, params, batch)
    means = {name: losses.mean(values, batch.weight) for name, values in figures.items()}
    loss = -means.pop("log_likelihood")
    return loss, {"loss": loss, **means}


class BCState(struct.PyTreeNode):
    key: jax.Array
    epoch: jax.Array
    actor: Trainable
    best: Policy
    best_loss: jax.Array


class BC(Learner):
    """One update is one epoch over `train`. `validation` only picks among the epochs."""

    settings: BCSettings
    train: Examples
    validation: Examples

    @property
    def num_updates(self) -> int:
        return self.settings.epochs

    @property
    def batch_size(self) -> int:
        return self.train.per_batch(self.settings.batch_size)

    @property
    def steps_per_update(self) -> int:
        return len(self.train.action) // self.batch_size * self.batch_size * self.train.span

    def init(self, key: jax.Array, policy: Policy) -> BCState:
        policy = policy.adapt_to(self.train.obs).settled()
        actor = Trainable.create(policy.params)
        return BCState(key, jnp.int32(0), actor, policy, jnp.float32(jnp.inf))

    def loss(self, policy: Policy, params: Any, batch: Examples) -> tuple[jax.Array, Metrics]:
        return cloning_loss(policy, params, batch)

    def update(self, state: BCState) -> tuple[BCState, Metrics]:
        settings = self.settings
        key = jax.random.fold_in(state.key, state.epoch)
        remaining = 1 - state.epoch / settings.epochs if settings.anneal else 1.0
        loss = functools.partial(self.loss, state.best)
        actor, metrics = state.actor.fit(
            loss,
            self.train,
            minibatch_rows(key, len(self.train.action), self.batch_size),
            learning_rate=settings.learning_rate * remaining,
            max_grad_norm=settings.max_grad_norm,
        )
        held_out = loss(actor.params, self.validation)[1]
        best, best_loss = trees.select(
            held_out["loss"] < state.best_loss,
            (state.best.replace(params=actor.params), held_out["loss"]),
            (state.best, state.best_loss),
        )
        metrics |= {f"validation_{name}": value for name, value in held_out.items()}
        return BCState(state.key, state.epoch + 1, actor, best, best_loss), metrics

    def policy(self, state: BCState) -> Policy:
        return state.best
