"""A task with 300 actions, of which about 60 are legal at a time: its tables.

Each step shows a random request. The reward is its dot product with the chosen item, so the best
legal item differs from one request to the next. An episode has 16 steps.
"""

from typing import NamedTuple

import numpy as np

ACTIONS, TRAITS, REQUESTS, LENGTH = 300, 16, 4096, 16
# The request, and the share of the episode gone by.
FEATURES = TRAITS + 1


class Tables(NamedTuple):
    requests: np.ndarray  # float32 [REQUESTS, TRAITS]
    items: np.ndarray  # float32 [ACTIONS, TRAITS]
    legal: np.ndarray  # bool [REQUESTS, ACTIONS]


def tables() -> Tables:
    rng = np.random.default_rng(0)
    return Tables(
        requests=rng.standard_normal((REQUESTS, TRAITS), np.float32),
        items=rng.standard_normal((ACTIONS, TRAITS), np.float32) / TRAITS,
        legal=rng.random((REQUESTS, ACTIONS)) < 0.2,
    )
