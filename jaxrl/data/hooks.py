"""Step hooks: pure functions called after every step of a rollout."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl.core.descent import Metrics
from jaxrl.core.errors import UserError
from jaxrl.core.transitions import Transitions
from jaxrl.data.replay import Replay
from jaxrl.env import rollout
from jaxrl.env.base import Environment
from jaxrl.policies.actor import Actor

Draw = Callable[[jax.Array, tuple[int, ...]], Any]
Train = Callable[[Any, Transitions, Any], tuple[Any, Metrics]]


def no_noise(key: jax.Array, shape: tuple[int, ...]) -> None:
    return None


@dataclasses.dataclass(frozen=True)
class Hook:
    """What to do with each step. It also serves as a decorator for `call`.

    Attributes:
        call: `(state, step, noise) -> (state, output)`, where `step` is Transitions `[lanes]`.
        noise: `(key, (steps,)) -> noise [steps, ...]`, drawn for a whole run before it starts.
    """

    call: Callable[[Any, Transitions, Any], tuple[Any, Any]]
    noise: Draw = no_noise


def run(
    env: Environment,
    params: Any,
    actor: Actor | Callable[[Any], Actor],
    lanes: rollout.Lanes,
    key: jax.Array,
    steps: int,
    hook: Hook,
    state: Any,
) -> tuple[rollout.Lanes, Any, Any]:
    """A rollout that calls `hook` after each step. Returns the lanes, its state and its outputs.

    To act with what the hook is training, give as `actor` a function of the hook's state.
    """
    actor_for = (lambda _: actor) if isinstance(actor, Actor) else actor
    rollout_key, hook_key = jax.random.split(key)
    draws = rollout.draw(env, params, actor_for(state), lanes, rollout_key, steps)

    def advance(loop: tuple[rollout.Lanes, Any], drawn: tuple[Any, Any]) -> tuple[Any, Any]:
        lanes, step = rollout.step(env, params, actor_for(loop[1]), loop[0], drawn[0])
        state, output = hook.call(loop[1], step, drawn[1])
        return (lanes, state), output

    noise = hook.noise(hook_key, (steps,))
    (lanes, state), outputs = jax.lax.scan(advance, (lanes, state), (draws, noise))
    return lanes, state, outputs


def example_step(env: Environment, params: Any, actor: Actor) -> Transitions:
    """The shapes `[1, ...]` of what a hook is given, from which to make a `Replay`."""

    def first_step(key: jax.Array) -> Transitions:
        lanes = rollout.start(env, params, actor, key, 1)
        steps = rollout.rollout(env, params, actor, lanes, key, 1)[1]
        return jax.tree.map(lambda leaf: leaf[0], steps)

    return jax.eval_shape(first_step, jax.random.key(0))


def together(*hooks: Hook) -> Hook:
    """Call several hooks on each step. The states and the outputs are tuples in the same order."""

    def call(states: tuple[Any, ...], step: Transitions, noises: Any) -> tuple[Any, Any]:
        each = zip(hooks, states, noises, strict=True)
        states, outputs = zip(
            *(h.call(state, step, noise) for h, state, noise in each), strict=True
        )
        return states, outputs

    def noise(key: jax.Array, shape: tuple[int, ...]) -> tuple[Any, ...]:
        return tuple(hook.noise(jax.random.fold_in(key, i), shape) for i, hook in enumerate(hooks))

    return Hook(call, noise)


@Hook
def log(state: None, step: Transitions, noise: None) -> tuple[None, Transitions]:
    """Output each step whole. Stacked by `run`, they are what `DecisionLog.write` takes."""
    return state, step


@Hook
def store(replay: Replay, step: Transitions, noise: None) -> tuple[Replay, None]:
    """Append each step to the replay buffer that is the state."""
    return replay.add(step), None


@struct.dataclass
class Training:
    """The state of `store_and_train`. `phase` is the number of calls modulo the frequency."""

    replay: Replay
    agent: Any
    phase: jax.Array


@dataclasses.dataclass(frozen=True)
class TrainingRule:
    """Train on every `frequency`-th call once `max(batch_size, burn_in)` rows are stored.

    Calls count from 0, through burn-in and across episodes. Each adds one row for every lane.
    """

    capacity: int
    batch_size: int
    burn_in: int = 0
    frequency: int = 1
    gradient_steps: int = 1

    def __post_init__(self) -> None:
        for name in ("batch_size", "frequency", "gradient_steps"):
            if getattr(self, name) < 1:
                raise UserError(f"{name} = {getattr(self, name)} must be at least 1.")
        if self.rows_needed > self.capacity:
            name = "burn_in" if self.burn_in > self.batch_size else "batch_size"
            raise UserError(
                f"{name} = {self.rows_needed:,} is more than the {self.capacity:,} rows that the "
                f"buffer holds, so training would never start. Lower {name} or enlarge the buffer."
            )

    @property
    def rows_needed(self) -> int:
        return max(self.batch_size, self.burn_in)

    def start(self, example: Transitions, agent: Any) -> Training:
        """An empty buffer for rows like `example`, beside `agent`, the pytree to be trained."""
        return Training(Replay.empty(example, self.capacity), agent, jnp.int32(0))


def store_and_train(rule: TrainingRule, train: Train, train_noise: Draw = no_noise) -> Hook:
    """Store each step, then train if `rule` says so. The state comes from `rule.start`.

    Args:
        rule: When to train, and on how much.
        train: `(agent, batches, noise) -> (agent, metrics)`. The batches are drawn uniformly and
            are `[gradient_steps, batch_size, ...]`.
        train_noise: Draws the noise of `train`, given a shape that ends in those two axes.

    Returns:
        A hook that outputs whether it trained, and the metrics, which are 0 where it did not.
    """

    def call(state: Training, step: Transitions, noise: Any) -> tuple[Training, Any]:
        replay = state.replay.add(step)
        due = (replay.size >= rule.rows_needed) & (state.phase == 0)
        agent, metrics = _only_if(
            due, lambda agent: train(agent, replay.sample(noise[0]), noise[1]), state.agent
        )
        return Training(replay, agent, (state.phase + 1) % rule.frequency), (due, metrics)

    def draw(key: jax.Array, shape: tuple[int, ...]) -> tuple[jax.Array, Any]:
        rows_key, train_key = jax.random.split(key)
        shape = (*shape, rule.gradient_steps, rule.batch_size)
        return Replay.noise(rows_key, shape), train_noise(train_key, shape)

    return Hook(call, draw)


def _only_if(due: jax.Array, work: Callable[[Any], tuple[Any, Any]], agent: Any) -> tuple[Any, Any]:
    """`work(agent)` if `due`, or else the agent and zeros.

    Under `vmap` a `cond` always runs both branches, while this loop runs only if some seed is due.
    """
    job = jax.jit(work)  # jit, so that it is traced once
    zeros = jax.tree.map(jnp.zeros_like, job.eval_shape(agent)[1])
    return jax.lax.while_loop(
        lambda loop: loop[0], lambda loop: (jnp.bool_(False), *job(loop[1])), (due, agent, zeros)
    )[1:]
