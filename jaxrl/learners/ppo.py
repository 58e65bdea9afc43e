"""Proximal policy optimisation (Schulman et al., 2017), with masks, limits and a gentle start."""

import functools
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import pydantic
from flax import struct

from jaxrl.core import losses, returns, trees
from jaxrl.core.descent import Metrics, Trainable
from jaxrl.core.distributions import Distribution
from jaxrl.core.pairing import side_by_side
from jaxrl.core.settings import Count, Delay, Duration, Fraction, Positive, Weight
from jaxrl.core.shuffle import minibatch_rows
from jaxrl.core.transitions import Transitions
from jaxrl.data import hooks, replay
from jaxrl.env import rollout, tally
from jaxrl.env.base import Environment
from jaxrl.learners.base import Learner, RolloutSettings
from jaxrl.learners.critic import Critic
from jaxrl.learners.lagrangian import Lagrangian
from jaxrl.policies.actor import Uniform
from jaxrl.policies.policy import Policy


class PPOSettings(RolloutSettings):
    """The `[ppo]` table. docs/ppo.md describes each key."""

    total_steps: Duration = 500_000
    num_envs: Count = 64
    num_steps: Count = 64
    num_minibatches: Count = 8
    epochs: Count = 4
    learning_rate: Positive = 1e-3
    anneal: bool = True
    gamma: Fraction = 0.99
    gae_lambda: Fraction = 0.95
    clip: Positive = 0.2
    entropy_weight: Weight = 0.01
    max_grad_norm: Positive = 0.5
    warmup_updates: Delay = 0
    kl_anchor: bool = False
    kl_weight: Weight = 0.1
    enforce_limits: bool = True
    multiplier_learning_rate: Positive = 0.02
    multiplier_damping: Weight = 1.0
    limit_margin: Fraction = 0.05

    def taking_over(self) -> Self:
        """For a start from a trained policy, which an untrained critic's advice would erase."""
        if "warmup_updates" in self.model_fields_set:
            return self
        return self.model_copy(update={"warmup_updates": min(5, self.num_updates // 2)})

    @pydantic.model_validator(mode="after")
    def _sizes_fit(self) -> Self:
        size = self.rollout_size
        if size % self.num_minibatches or size < 2 * self.num_minibatches:
            fitting = [n for n in range(1, min(size // 2, 4096) + 1) if size % n == 0] or [1]
            nearest = min(fitting, key=lambda n: abs(n - self.num_minibatches))
            raise ValueError(
                f"num_minibatches = {self.num_minibatches} must divide num_envs x num_steps = "
                f"{self.num_envs} x {self.num_steps} = {size} into parts of at least 2. "
                f"Try ppo.num_minibatches={nearest}."
            )
        if self.warmup_updates >= self.num_updates:
            raise ValueError(
                f"total_steps = {self.total_steps} makes {self.num_updates} updates of {size} "
                f"steps, all within warmup_updates = {self.warmup_updates}, so the policy would "
                "never change. Raise ppo.total_steps or lower ppo.warmup_updates."
            )
        return self


class PPOState(struct.PyTreeNode):
    """`policy` holds the normaliser; its parameters live in `actor`, beside their optimiser."""

    key: jax.Array
    update: jax.Array
    policy: Policy
    actor: Trainable
    critic: Critic
    anchor: Policy | None
    lagrangian: Lagrangian | None
    lanes: rollout.Lanes
    running: tally.Totals


class Batch(struct.PyTreeNode):
    """Rows `[R, ...]` for the policy loss. `anchor` is the starting policy's distribution."""

    features: jax.Array
    mask: jax.Array | None
    action: jax.Array
    log_prob: jax.Array
    advantage: jax.Array
    anchor: Distribution | None


class PPO(Learner):
    """One update is one rollout, then some epochs over it for the actor and for the critic.

    The two have their own optimisers and gradient clips, so neither's scale disturbs the other and
    they can be fitted at the same time.
    """

    settings: PPOSettings
    env_params: Any
    limits: dict[str, float]
    env: Environment = struct.field(pytree_node=False)

    uses_pairs: ClassVar[bool] = True

    @classmethod
    def create(cls, env: Environment, params: Any, settings: PPOSettings) -> Self:
        return cls(settings, params, env.limits(params) if settings.enforce_limits else {}, env)

    @property
    def num_updates(self) -> int:
        return self.settings.num_updates

    @property
    def steps_per_update(self) -> int:
        return self.settings.rollout_size

    @property
    def idle_updates(self) -> int:
        return self.settings.warmup_updates

    def check_memory(self, seeds: int) -> None:
        # Tracing a step takes longer than is worth spending on a rollout that is surely small.
        if self.settings.rollout_size * seeds > 2**16:
            actor = Uniform(self.env.action_spec(self.env_params))
            step = hooks.example_step(self.env, self.env_params, actor)
            replay.check_memory(step, self.settings.rollout_size, seeds, "ppo.num_envs x num_steps")

    def init(self, key: jax.Array, policy: Policy) -> PPOState:
        key, critic_key, lanes_key = jax.random.split(key, 3)
        lanes = self.settings.num_envs
        running = tally.empty(self.env, self.env_params, lanes)
        lagrangian = None
        if self.limits:
            lagrangian = Lagrangian.create(self.env, self.limits, trees.take(running, 0))
        return PPOState(
            key=key,
            update=jnp.int32(0),
            policy=policy.replace(params=None),
            actor=Trainable.create(policy.params),
            critic=Critic.create(critic_key, policy.spec),
            anchor=policy if self.settings.kl_anchor else None,
            lagrangian=lagrangian,
            lanes=rollout.start(self.env, self.env_params, policy, lanes_key, lanes),
            running=running,
        )

    def policy(self, state: PPOState) -> Policy:
        return state.policy.replace(params=state.actor.params)

    def update(self, state: PPOState) -> tuple[PPOState, Metrics]:
        key = jax.random.fold_in(state.key, state.update)
        rollout_key, shuffle_key = jax.random.split(key)
        lanes, steps = rollout.rollout(
            self.env,
            self.env_params,
            self.policy(state),
            state.lanes,
            rollout_key,
            self.settings.num_steps,
        )
        running, metrics = tally.add(state.running, steps)
        if state.lagrangian is not None:
            lagrangian, penalty, multipliers = state.lagrangian.penalise(
                self.env,
                self.limits,
                steps,
                learning_rate=self.settings.multiplier_learning_rate * self._warm(state),
                damping=self.settings.multiplier_damping * self._warm(state),
                margin=self.settings.limit_margin,
            )
            state = state.replace(lagrangian=lagrangian)
            steps = steps.replace(reward=steps.reward - penalty)
            metrics |= multipliers
        state, fit_metrics = self.learn(state, steps, shuffle_key)
        state = state.replace(update=state.update + 1, lanes=lanes, running=running)
        return state, metrics | fit_metrics

    def learn(
        self, state: PPOState, steps: Transitions, key: jax.Array
    ) -> tuple[PPOState, Metrics]:
        """Fit the actor and the critic to a rollout `[T, N]` of the current policy."""
        settings, policy = self.settings, self.policy(state)
        batch, targets = self.batch(state, steps)
        size = settings.rollout_size
        rows = minibatch_rows(key, size, size // settings.num_minibatches, settings.epochs)
        remaining = 1 - state.update / settings.num_updates if settings.anneal else 1.0
        rates = {
            "learning_rate": settings.learning_rate * remaining,
            "max_grad_norm": settings.max_grad_norm,
        }
        loss = functools.partial(self.policy_loss, policy, remaining)
        (actor, actor_metrics), (critic, critic_metrics) = side_by_side(
            lambda: state.actor.fit(loss, batch, rows, **rates),
            lambda: state.critic.fit(batch.features, targets, rows, **rates),
        )
        # The normaliser moves only now, so acting and re-scoring saw the same features.
        moved = actor, state.policy.adapt_to(steps.obs)
        actor, policy = trees.select(self._warm(state), moved, (state.actor, state.policy))
        state = state.replace(policy=policy, actor=actor, critic=critic)
        return state, actor_metrics | critic_metrics

    def batch(self, state: PPOState, steps: Transitions) -> tuple[Batch, jax.Array]:
        """A rollout as rows for the policy loss, and the critic's target for each."""
        rows = trees.merge_leading_axes(steps)
        features = state.policy.encode(rows.obs)
        value = state.critic.value(features).reshape(steps.reward.shape)
        advantage = returns.advantages(
            steps.reward,
            value,
            state.critic.successor_values(state.policy, steps, value),
            steps.terminated,
            steps.truncated,
            gamma=self.settings.gamma,
            gae_lambda=self.settings.gae_lambda,
        )
        anchor = None if state.anchor is None else state.anchor.distribution(rows.obs, rows.mask)
        batch = Batch(features, rows.mask, rows.action, rows.log_prob, advantage.ravel(), anchor)
        return batch, (advantage + value).ravel()

    def policy_loss(
        self, policy: Policy, remaining: Any, params: Any, batch: Batch
    ) -> tuple[jax.Array, Metrics]:
        """The loss of one minibatch. `remaining` falls from 1 to 0 in an annealed run."""
        settings = self.settings
        distribution = policy.score(params, batch.features, batch.mask)
        log_ratio = distribution.log_prob(batch.action) - batch.log_prob
        ratio = jnp.exp(log_ratio)
        advantage = losses.standardised(batch.advantage)
        terms = {
            "policy_loss": losses.clipped_surrogate(ratio, advantage, settings.clip),
            "entropy": distribution.entropy(),
            "approx_kl": ratio - 1 - log_ratio,
            "clip_fraction": jnp.abs(ratio - 1) > settings.clip,
        }
        loss = terms["policy_loss"] - settings.entropy_weight * remaining * terms["entropy"]
        if batch.anchor is not None:
            terms["anchor_kl"] = distribution.kl(batch.anchor)
            loss += settings.kl_weight * terms["anchor_kl"]
        return loss.mean(), jax.tree.map(jnp.mean, terms)

    def _warm(self, state: PPOState) -> jax.Array:
        """Whether the critic's warm-up, in which the policy stays frozen, is over."""
        return state.update >= self.settings.warmup_updates
