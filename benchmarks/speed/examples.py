"""Rows for behaviour cloning: a fixed random network's choices among 10 actions."""

from typing import NamedTuple

import numpy as np

from .job import Job

ROWS, HELD_OUT, FEATURES, ACTIONS = 1_000_000, 10_000, 32, 10


class Rows(NamedTuple):
    obs: np.ndarray  # float32 [N, FEATURES]
    action: np.ndarray  # int32 [N]


def rows(count: int, seed: int) -> Rows:
    teacher = np.random.default_rng(0)
    first = teacher.standard_normal((FEATURES, 16), np.float32) / np.float32(FEATURES**0.5)
    second = teacher.standard_normal((16, ACTIONS), np.float32)
    obs = np.random.default_rng(seed).standard_normal((count, FEATURES), np.float32)
    return Rows(obs, (np.tanh(obs @ first) @ second).argmax(axis=1).astype(np.int32))


def for_job(job: Job) -> tuple[Rows, Rows, int]:
    """The training rows, the test rows and the epochs. A short job gets fewer rows."""
    steps = max(job.settings["total_steps"], job.settings["batch_size"])
    count = min(steps, ROWS)
    return rows(count, seed=1), rows(HELD_OUT, seed=2), round(steps / count)
