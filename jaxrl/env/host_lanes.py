"""Copies of a Gymnasium environment, stepped in turn on decisions that are made in one batch."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import jax
import numpy as np

from jaxrl.core import trees
from jaxrl.core.errors import UserError
from jaxrl.core.transitions import Transitions
from jaxrl.env import host_spaces
from jaxrl.policies.actor import Actor, Decision


@jax.jit
def _decide(
    actor: Actor, carry: Any, obs: Any, mask: Any, key: jax.Array, episode: Any, time: Any
) -> Decision:
    def noise(episode: jax.Array, time: jax.Array) -> Any:
        return actor.noise(jax.random.fold_in(jax.random.fold_in(key, episode), time), ())

    carry = trees.select(time == 0, actor.initial_carry(len(time)), carry)
    return actor.decide(carry, obs, mask, jax.vmap(noise)(episode, time))


class Lanes:
    """Episodes in progress, numbered in the order they begin. Lanes past the copies are padding.

    Attributes:
        playing: bool `[width]`.
        episode: int32 `[width]`, the number of each lane's episode.
    """

    def __init__(
        self,
        name: str,
        copies: Sequence[gymnasium.Env],
        masked: bool,
        actor: Actor,
        key: jax.Array,
        width: int,
    ) -> None:
        self._name, self._copies, self._key = name, copies, key
        self._actor, self._carry = jax.device_put(actor), actor.initial_carry(width)
        self._entropy = np.asarray(jax.random.key_data(key)).tolist()
        self._space: Any = copies[0].action_space
        self._choices = int(getattr(self._space, "n", 0))
        self._obs = host_spaces.blank_observations(name, copies[0].observation_space, (width,))
        self._mask = np.ones((width, self._choices), bool) if masked else None
        self.episode, self._time = np.zeros((2, width), np.int32)
        self.playing = np.arange(width) < len(copies)
        self._begun = 0
        for lane in range(len(copies)):
            self._begin(lane)

    def step(self, episodes: float = np.inf) -> Transitions:
        """Move each playing lane, and restart those that end until `episodes` have begun.

        Returns:
            `[width, ...]` on the host, with float64 rewards. Only playing lanes mean anything.
        """
        obs, mask = self._view()
        # JAX may read host arrays in place, so everything is waited for before any is changed.
        self._carry, action, log_prob = jax.block_until_ready(
            _decide(self._actor, self._carry, obs, mask, self._key, self.episode, self._time)
        )
        action = np.asarray(action)
        native = host_spaces.native_actions(self._space, action)
        # A simulator may crash on NaN or take it for 0. A diverged policy must score NaN.
        diverged = np.isnan(action).reshape(len(action), -1).any(axis=1) & self.playing
        reward = np.where(diverged, np.nan, 0.0)
        terminated, truncated = diverged.copy(), np.zeros_like(diverged)
        for lane in np.flatnonzero(self.playing & ~diverged).tolist():
            seen, gain, terminated[lane], truncated[lane], info = self._copies[lane].step(
                native[lane]
            )
            reward[lane] = gain
            self._record(lane, seen, info, terminated[lane] or truncated[lane])
        self._time += 1
        next_obs, next_mask = self._view()
        for lane in np.flatnonzero(terminated | truncated).tolist():
            if self._begun < episodes:
                self._begin(lane)
            else:
                self.playing[lane] = False
        return Transitions(
            obs=obs,
            action=action,
            reward=reward,
            terminated=terminated,
            truncated=truncated,
            next_obs=next_obs,
            mask=mask,
            next_mask=next_mask,
            log_prob=np.asarray(log_prob),
        )

    def rollout(self, steps: int) -> Transitions:
        """Move every lane by `steps` steps. The transitions are `[steps, copies, ...]`."""
        made = [self.step() for _ in range(steps)]
        return jax.tree.map(lambda *rows: np.stack(rows)[:, : len(self._copies)], *made)

    def _view(self) -> tuple[Any, Any]:
        return jax.tree.map(np.copy, (self._obs, self._mask))

    def _begin(self, lane: int) -> None:
        seed = np.random.SeedSequence(self._entropy, spawn_key=(self._begun,)).generate_state(1)
        self.episode[lane], self._time[lane] = self._begun, 0
        self._begun += 1
        self._record(lane, *self._copies[lane].reset(seed=int(seed[0])), ended=False)

    def _record(self, lane: int, obs: Any, info: dict[str, Any], ended: bool) -> None:
        host_spaces.store(self._obs, lane, obs)
        mask: Any = info.get("action_mask")
        if self._mask is None:
            if mask is not None and self._choices:
                raise self._bad_mask("after a step but not after a reset")
            return
        if mask is None and ended:
            mask = np.ones(self._choices)
        if np.shape(mask) != (self._choices,):
            raise self._bad_mask("only at times" if mask is None else f"of shape {np.shape(mask)}")
        self._mask[lane] = mask
        if not (ended or self._mask[lane].any()):
            raise self._bad_mask("with no legal action")

    def _bad_mask(self, problem: str) -> UserError:
        return UserError(
            f'{self._name} gave info["action_mask"] {problem}. Until an episode has ended, give '
            f"one flag for each of the {self._choices} actions, at least one of them true."
        )
