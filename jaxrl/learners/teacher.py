"""Examples for cloning, from a teacher's own rollouts."""

import functools
from typing import Any

import jax
import numpy as np

from jaxrl.core import trees
from jaxrl.core.actions import ActionSpec, action_shape, is_legal
from jaxrl.core.errors import UserError
from jaxrl.data import hooks, replay
from jaxrl.env import rollout
from jaxrl.env.base import Environment
from jaxrl.env.episodes import no_legal_action
from jaxrl.learners.bc import Examples
from jaxrl.policies.actor import Actor

# Few lanes and long runs, so that the late parts of long episodes are seen too.
LANES, STEPS = 16, 128

_start = jax.jit(rollout.start, static_argnames=("env", "lanes"))


@functools.partial(jax.jit, static_argnames="env")
def _watch(
    env: Environment, params: Any, teacher: Actor, lanes: rollout.Lanes, key: jax.Array, part: int
) -> tuple[rollout.Lanes, tuple[Examples, jax.Array]]:
    key = jax.random.fold_in(key, part)
    lanes, steps = rollout.rollout(env, params, teacher, lanes, key, STEPS)
    return lanes, trees.merge_leading_axes((Examples.of(steps), steps.done))


def demonstrations(
    env: Environment, params: Any, teacher: Actor, key: jax.Array, steps: int
) -> tuple[Examples, np.ndarray]:
    """`steps` of the teacher's decisions and each one's episode, refused if one is illegal."""
    replay.check_memory(hooks.example_step(env, params, teacher), steps, 1, "bc.teacher_steps")
    start_key, play_key = jax.random.split(key)
    lanes, parts = _start(env, params, teacher, start_key, LANES), []
    for part in range(-(-steps // (LANES * STEPS))):
        lanes, watched = _watch(env, params, teacher, lanes, play_key, part)
        parts.append(watched)
    examples, done = jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)
    done = done.reshape(-1, LANES)
    episode = (done.cumsum(axis=0) - done) * LANES + np.arange(LANES)
    examples = trees.take(examples, slice(steps))
    if examples.mask is not None and not examples.mask.any(axis=-1).all():
        raise no_legal_action(env, "to its teacher")
    _check_actions(examples, env.action_spec(params), f"The teacher of {env.name}")
    return examples, episode.ravel()[:steps]


def _check_actions(examples: Examples, actions: ActionSpec, who: str) -> None:
    action = examples.action
    shape = action_shape(actions)
    if action.shape[1:] != shape:
        raise UserError(f"{who} gives actions of shape {action.shape[1:]}; they must be {shape}.")
    legal = is_legal(actions, action, examples.mask)
    if not legal.all():
        row = np.argmin(legal)
        allowed = "" if examples.mask is None else f" (legal: {np.flatnonzero(examples.mask[row])})"
        raise UserError(
            f"{who} chose the illegal action {action[row]} in row {row}{allowed}, and in "
            f"{np.sum(~legal)} of {len(legal)} rows in all. Make it choose a legal action."
        )
