"""The environment contract: gymnax's, plus optional extras."""

import functools
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments import environment, spaces

from jaxrl.core import trees
from jaxrl.core.actions import ActionSpec, Continuous, Discrete, MultiDiscrete, has_choice, is_legal
from jaxrl.core.errors import UserError
from jaxrl.policies.actor import Actor

Split = Literal["train", "validation", "test"]
Numbers = Mapping[str, Any]


class Outcome(NamedTuple):
    """What one step led to, before any reset."""

    obs: Any
    state: Any
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    info: dict[str, Any]


def _heads(space: Any) -> MultiDiscrete | None:
    if isinstance(space, spaces.Tuple) and all(
        isinstance(s, spaces.Discrete) for s in space.spaces
    ):
        return MultiDiscrete(tuple(int(part.n) for part in space.spaces))
    return None


class Environment(environment.Environment):
    """A gymnax environment with optional masks, baselines, metrics, limits and data splits.

    Write `step_env`, `reset_env`, `default_params` and the spaces as for gymnax. `step_env` may put
    named costs and tallies, scalars or vectors, in `info["counts"]`. Keep large tables in the
    params, so that they are arguments of the compiled program and shared by all lanes.
    """

    def action_mask(self, state: Any, params: Any) -> jax.Array | None:
        """bool `[actions]`, true where legal. None means that every action always is.

        With a Tuple of Discrete spaces, it is their masks end to end.
        """
        return None

    def baselines(self, params: Any) -> dict[str, Actor]:
        """Actors or functions `(obs, mask) -> action` to compare with. BC clones "teacher"."""
        return {}

    def metrics(self, totals: Numbers) -> dict[str, Any]:
        """Named figures from `totals`, the mean episode's sum of each count, "return" and "length".

        Use array arithmetic only, and allow leading batch axes: intervals come from calling this on
        resampled totals, and penalties from its gradient. A figure may have a last axis with one
        value per group; it is reported as its largest value, and a limit holds for every group.
        Let 0 / 0 be NaN, which stands for "no data".
        """
        return dict(totals)

    def limits(self, params: Any) -> dict[str, float]:
        """Upper bounds on metrics. PPO enforces them and checkpoint selection respects them."""
        return {}

    def split(self, params: Any, name: Split) -> Any:
        """The params, of unchanged shapes, that draw episodes from one part of the data."""
        return params

    def num_instances(self, params: Any) -> int | None:
        """How many fixed episodes there are, if evaluation should play each of them once."""
        return None

    def reset_instance(self, key: jax.Array, index: jax.Array, params: Any) -> tuple[Any, Any]:
        """`reset_env` for evaluation episode `index`, which is below `num_instances`."""
        return self.reset_env(key, params)

    def carry_over(self, ended: Any, fresh: Any) -> Any:
        """The `fresh` state, with whatever outlives a reset copied from the `ended` one.

        What is carried must not alter the first observation, which is made before this call.
        """
        return fresh

    def legal_actions(self, state: Any, params: Any) -> jax.Array | None:
        """`action_mask`, but all false if one of several heads has no legal action."""
        mask, heads = self.action_mask(state, params), _heads(self.action_space(params))
        return mask if mask is None or heads is None else mask & has_choice(heads, mask)

    def allows(self, action: jax.Array, mask: jax.Array | None, params: Any) -> jax.Array:
        """bool `[...]`: a discrete action is in range and legal. Continuous ones always pass."""
        space = self.action_space(params)
        choices = Discrete(int(space.n)) if isinstance(space, spaces.Discrete) else _heads(space)
        return (
            jnp.ones(action.shape[:-1], bool)
            if choices is None
            else is_legal(choices, action, mask)
        )

    def blank_action(self, params: Any) -> jax.Array:
        """Zeros in the shape and dtype of an action."""
        space = self.action_space(params)
        if heads := _heads(space):
            return jnp.zeros(len(heads.sizes), jnp.int32)
        return jnp.zeros(space.shape, jnp.float32 if isinstance(space, spaces.Box) else jnp.int32)

    def advance(self, key: jax.Array, state: Any, action: jax.Array, params: Any) -> Outcome:
        """`step_env` on the clipped action, and the time limit, with steady dtypes and no reset."""
        space = self.action_space(params)
        if isinstance(space, spaces.Box):
            action = jnp.clip(action, space.low, space.high)
        obs, next_state, reward, terminated, info = self.step_env(key, state, action, params)
        return Outcome(
            obs=obs,
            state=trees.cast_like(next_state, state),
            reward=jnp.asarray(reward, jnp.float32).reshape(()),
            terminated=jnp.asarray(terminated, bool).reshape(()),
            truncated=jnp.asarray(self.is_truncated(next_state, params), bool).reshape(()),
            info=info,
        )

    def restart_if_done(self, outcome: Outcome, fresh: tuple[Any, Any]) -> tuple[Any, Any]:
        """The `(obs, state)` to go on from. This is the one auto-reset, for `step` and rollouts."""
        obs, state = trees.cast_like(fresh, (outcome.obs, outcome.state))
        restarted = obs, self.carry_over(outcome.state, state)
        done = outcome.terminated | outcome.truncated
        return trees.select(done, restarted, (outcome.obs, outcome.state))

    def steady(self, start: tuple[Any, Any], params: Any) -> tuple[Any, Any]:
        """A reset's `(obs, state)` in dtypes that a step keeps, so that it can be scanned."""
        key = jax.random.key(0)
        start = jax.tree.map(jnp.asarray, start)
        action = self.blank_action(params)
        stepped = jax.eval_shape(self.step_env, key, start[1], action, params)[:2]

        def promote(first: jax.Array, later: jax.Array) -> jax.Array:
            return jnp.asarray(first, jnp.result_type(first, later))

        return jax.tree.map(promote, start, stepped)

    def action_spec(self, params: Any) -> ActionSpec:
        """The action space as a static spec. Call it outside `jit`, where bounds are known."""
        space = self.action_space(params)
        if isinstance(space, spaces.Discrete):
            return Discrete(int(space.n))
        if isinstance(space, spaces.Box) and len(space.shape) == 1:
            low, high = (np.broadcast_to(side, space.shape) for side in (space.low, space.high))
            return Continuous(tuple(map(float, low)), tuple(map(float, high)))
        if heads := _heads(space):
            return heads
        raise UserError(
            f"{self.name} acts in a {type(space).__name__} that jaxrl cannot. Use gymnax's "
            "Discrete, a Tuple of Discretes, or a one-dimensional Box."
        )

    @functools.partial(jax.jit, static_argnames="self")
    def reset(self, key: jax.Array, params: Any = None) -> tuple[Any, Any]:
        """Start an episode and return `(obs, state)`."""
        params = self.default_params if params is None else params
        return self.steady(self.reset_env(key, params), params)

    @functools.partial(jax.jit, static_argnames="self")
    def step(self, key: jax.Array, state: Any, action: Any, params: Any = None) -> tuple[Any, ...]:
        """gymnax's auto-resetting step. `info` also holds "final_mask" if there are masks."""
        params = self.default_params if params is None else params
        step_key, reset_key = jax.random.split(key)
        outcome = self.advance(step_key, state, action, params)
        obs, state = self.restart_if_done(outcome, self.reset_env(reset_key, params))
        info = {
            **outcome.info,
            "terminated": outcome.terminated,
            "truncated": outcome.truncated,
            "final_observation": outcome.obs,
        }
        if (mask := self.action_mask(outcome.state, params)) is not None:
            info["final_mask"] = mask
        return obs, state, outcome.reward, outcome.terminated, outcome.truncated, info
