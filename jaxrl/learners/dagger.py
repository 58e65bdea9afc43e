"""DAgger (Ross et al., 2011): the teacher labels the states that its student reaches."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl.core import trees
from jaxrl.core.actions import is_legal
from jaxrl.core.descent import Metrics, Trainable
from jaxrl.core.errors import UserError
from jaxrl.core.settings import Count, Delay, LearnerSettings, Positive
from jaxrl.core.transitions import Transitions
from jaxrl.data import hooks, replay
from jaxrl.env import rollout, tally
from jaxrl.env.base import Environment
from jaxrl.learners.base import Learner
from jaxrl.learners.bc import Examples, cloning_loss
from jaxrl.policies.actor import Actor, Decision
from jaxrl.policies.policy import Policy


class DAggerSettings(LearnerSettings):
    """The `[dagger]` table. docs/cloning.md describes each key."""

    rounds: Count = 16
    num_envs: Count = 32
    num_steps: Count = 128
    teacher_rounds: Delay = 1
    gradient_steps: Count = 256
    batch_size: Count = 256
    learning_rate: Positive = 3e-3
    anneal: bool = True
    max_grad_norm: Positive = 0.5

    @property
    def labels(self) -> int:
        return self.rounds * self.num_envs * self.num_steps


class DAggerState(struct.PyTreeNode):
    """`policy` holds only the normaliser. `examples` has room for every round's."""

    key: jax.Array
    round: jax.Array
    policy: Policy
    actor: Trainable
    examples: Examples
    lanes: rollout.Lanes
    teacher_carry: Any
    running: tally.Totals


class _Overruled(Actor):
    """The student sees everything, but where `overruled` the action is the one `given`."""

    student: Actor
    given: jax.Array
    overruled: jax.Array

    def initial_carry(self, lanes: int) -> Any:
        return self.student.initial_carry(lanes)

    def decide(self, carry: Any, obs: Any, mask: jax.Array | None, noise: Any) -> Decision:
        carry, action, log_prob = self.student.decide(carry, obs, mask, noise)
        return carry, jnp.where(self.overruled, self.given, action), log_prob


class DAgger(Learner):
    """One update is one round: play, label, then fit to the labels of all rounds so far."""

    settings: DAggerSettings
    env_params: Any
    teacher: Actor
    env: Environment = struct.field(pytree_node=False)

    @property
    def num_updates(self) -> int:
        return self.settings.rounds

    @property
    def steps_per_update(self) -> int:
        return self.settings.num_envs * self.settings.num_steps

    def check_memory(self, seeds: int) -> None:
        step = hooks.example_step(self.env, self.env_params, self.teacher)
        replay.check_memory(step, self.settings.labels, seeds, "dagger.rounds")

    def check_metrics(self, named: Mapping[str, np.ndarray]) -> None:
        if count := named["illegal_labels"].sum():
            raise UserError(
                f"The teacher of {self.env.name} chose an illegal action in {count:.0f} of the "
                "states that its student reached. Make it choose a legal action everywhere."
            )

    def init(self, key: jax.Array, policy: Policy) -> DAggerState:
        key, lanes_key = jax.random.split(key)
        settings, lanes = self.settings, self.settings.num_envs
        state = DAggerState(
            key=key,
            round=jnp.int32(0),
            policy=policy.replace(params=None),
            actor=Trainable.create(policy.params),
            examples=Examples(None, None, None),
            lanes=rollout.start(self.env, self.env_params, policy, lanes_key, lanes),
            teacher_carry=self.teacher.initial_carry(lanes),
            running=tally.empty(self.env, self.env_params, lanes),
        )
        one_round = jax.eval_shape(self._play, state, key)[2]
        room = jax.tree.map(
            lambda x: jnp.zeros((settings.rounds * x.shape[0], *x.shape[1:]), x.dtype), one_round
        )
        return state.replace(examples=room)

    def policy(self, state: DAggerState) -> Policy:
        return state.policy.replace(params=state.actor.params)

    def update(self, state: DAggerState) -> tuple[DAggerState, Metrics]:
        settings = self.settings
        play_key, rows_key = jax.random.split(jax.random.fold_in(state.key, state.round))
        state, steps, new = self._play(state, play_key)
        running, metrics = tally.add(state.running, steps)
        metrics["illegal_labels"] = (
            ~is_legal(state.policy.spec.actions, new.action, new.mask)
        ).sum()
        count = len(new.action)
        examples = jax.tree.map(
            lambda held, part: jax.lax.dynamic_update_slice_in_dim(
                held, part, state.round * count, 0
            ),
            state.examples,
            new,
        )
        policy = state.policy.adapt_to(new.obs).settled()
        shape = settings.gradient_steps, examples.per_batch(settings.batch_size)
        remaining = 1 - state.round / settings.rounds if settings.anneal else 1.0
        actor, fit_metrics = state.actor.fit(
            functools.partial(cloning_loss, policy),
            examples,
            jax.random.randint(rows_key, shape, 0, (state.round + 1) * count),
            learning_rate=settings.learning_rate * remaining,
            max_grad_norm=settings.max_grad_norm,
        )
        state = state.replace(policy=policy, actor=actor, examples=examples, running=running)
        return state.replace(round=state.round + 1), metrics | fit_metrics

    def _play(
        self, state: DAggerState, key: jax.Array
    ) -> tuple[DAggerState, Transitions, Examples]:
        env, params, settings = self.env, self.env_params, self.settings
        student, teacher = self.policy(state).greedy(), self.teacher
        draws = rollout.draw(env, params, teacher, state.lanes, key, settings.num_steps)

        def step(loop: tuple[rollout.Lanes, Any], drawn: rollout.Draws) -> tuple[Any, Any]:
            lanes, carry = loop
            mask = jax.vmap(env.legal_actions, (0, None))(lanes.state, params)
            carry, label, _ = teacher.decide(carry, lanes.obs, mask, drawn.noise)
            actor = _Overruled(student, label, state.round < settings.teacher_rounds)
            lanes, moved = rollout.step(env, params, actor, lanes, drawn.replace(noise=None))
            carry = trees.select(moved.done, teacher.initial_carry(settings.num_envs), carry)
            return (lanes, carry), (moved, label)

        first = state.lanes, state.teacher_carry
        (lanes, carry), (steps, labels) = jax.lax.scan(step, first, draws)
        history = rollout.history(state.lanes, steps)
        examples = rollout.as_rows(Examples(steps.obs, steps.mask, labels), history)
        state = state.replace(lanes=lanes, teacher_carry=carry)
        return state, steps, examples.replace(history=history)
