"""Behaviour cloning: maximum likelihood, keeping the epoch that fits held-out rows best."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl.core import trees
from jaxrl.core.actions import Discrete
from jaxrl.core.descent import Metrics, Trainable
from jaxrl.core.settings import Count, Duration, LearnerSettings, Positive
from jaxrl.core.shuffle import minibatch_rows
from jaxrl.core.transitions import Transitions
from jaxrl.learners.base import Learner
from jaxrl.policies.policy import Policy


class BCSettings(LearnerSettings):
    """The `[bc]` table."""

    teacher_steps: Duration = 65_536
    epochs: Duration = 10
    batch_size: Count = 256
    learning_rate: Positive = 3e-3
    anneal: bool = True
    max_grad_norm: Positive = 0.5


class Examples(struct.PyTreeNode):
    """What to do in each of `N` situations: `obs` `[N, ...]`, `mask` `[N, A]` or None, `action`."""

    obs: Any
    mask: Any
    action: Any

    @classmethod
    def of(cls, rows: Transitions) -> "Examples":
        return cls(rows.obs, rows.mask, rows.action)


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
        return min(self.settings.batch_size, len(self.train.action))

    @property
    def steps_per_update(self) -> int:
        return len(self.train.action) // self.batch_size * self.batch_size

    def init(self, key: jax.Array, policy: Policy) -> BCState:
        policy = policy.adapt_to(self.train.obs).settled()
        actor = Trainable.create(policy.params)
        return BCState(key, jnp.int32(0), actor, policy, jnp.float32(jnp.inf))

    def loss(self, policy: Policy, params: Any, batch: Examples) -> tuple[jax.Array, Metrics]:
        distribution = policy.score(params, policy.encode(batch.obs), batch.mask)
        loss = -distribution.log_prob(batch.action).mean()
        if isinstance(policy.spec.actions, Discrete):
            return loss, {"loss": loss, "accuracy": (distribution.mode() == batch.action).mean()}
        return loss, {"loss": loss, "error": jnp.square(distribution.mode() - batch.action).mean()}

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
