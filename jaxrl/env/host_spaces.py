"""Gymnasium's spaces as our specs, and values moved between the two."""

from typing import Any

import numpy as np
from gymnasium import spaces

from jaxrl.core.actions import ActionSpec, Continuous, Discrete
from jaxrl.core.errors import UserError

_ARRAYS = spaces.Box, spaces.Discrete, spaces.MultiBinary, spaces.MultiDiscrete


def blank_observations(name: str, space: spaces.Space, batch: tuple[int, ...]) -> Any:
    """float32 zeros `[*batch, ...]`, nested as the space is."""
    if isinstance(space, spaces.Dict):
        return {key: blank_observations(name, part, batch) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(blank_observations(name, part, batch) for part in space)
    if isinstance(space, _ARRAYS):
        return np.zeros((*batch, *(space.shape or ())), np.float32)
    raise UserError(f"{name} observes {space}. Wrap it to give arrays of fixed shapes.")


def store(batch: Any, lane: int, obs: Any) -> None:
    """Copy one observation into a row of `blank_observations`."""
    if isinstance(batch, np.ndarray):
        batch[lane] = obs
        return
    for key in batch if isinstance(batch, dict) else range(len(batch)):
        store(batch[key], lane, obs[key])


def action_spec(name: str, space: spaces.Space) -> ActionSpec:
    """Discrete actions count from 0 wherever the space starts, and a Box is flattened."""
    if isinstance(space, spaces.Discrete):
        return Discrete(int(space.n))
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
        return Continuous(tuple(space.low.ravel().tolist()), tuple(space.high.ravel().tolist()))
    raise UserError(f"{name} acts in {space}. Wrap it to take a Discrete or a Box of floats.")


def native_actions(space: Any, actions: np.ndarray) -> Any:
    """A batch of our actions as the environment takes them, clipped to its bounds."""
    if isinstance(space, spaces.Discrete):
        return (actions + space.start).tolist()
    shaped = actions.reshape(len(actions), *space.shape).astype(space.dtype)
    return np.clip(shaped, space.low, space.high)
