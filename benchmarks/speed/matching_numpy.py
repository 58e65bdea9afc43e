"""The matching task for Gymnasium."""

from typing import Any

import gymnasium
import numpy as np

from . import matching


class Matching(gymnasium.Env):
    def __init__(self, tables: matching.Tables) -> None:
        self.tables = tables
        self.action_space = gymnasium.spaces.Discrete(matching.ACTIONS)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (matching.FEATURES,))

    def observe(self) -> np.ndarray:
        elapsed = np.float32(self.time / matching.LENGTH)
        return np.append(self.tables.requests[self.request], elapsed)

    def action_masks(self) -> np.ndarray:
        return self.tables.legal[self.request]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.time, self.request = 0, self.np_random.integers(matching.REQUESTS)
        return self.observe(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        reward = float(self.tables.requests[self.request] @ self.tables.items[action])
        self.time, self.request = self.time + 1, self.np_random.integers(matching.REQUESTS)
        return self.observe(), reward, self.time == matching.LENGTH, False, {}
