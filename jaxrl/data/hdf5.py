"""What the readers of arrays, D4RL's and Minari's, share."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl.core.errors import UserError
from jaxrl.data.dataset import Source
from jaxrl.data.dataset_settings import DatasetSettings

_FOR_TABLES = (
    "categorical",
    "mask",
    "episode",
    "order",
    "terminated",
    "truncated",
    "group",
    "time",
)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    import h5py

    try:
        with h5py.File(path, "r", locking=False) as file:
            yield file
    except (OSError, RuntimeError) as error:
        raise UserError(f"Cannot read {path}: {error}. Check that the file is whole.") from None


def refuse_table_settings(path: Path, settings: DatasetSettings) -> None:
    for name in ("features", *_FOR_TABLES):
        if getattr(settings, name):
            raise UserError(f"'dataset.{name}' names a column, and {path} has none. Remove it.")


def refuse_nan_rewards(reward: np.ndarray, row: np.ndarray, source: Source) -> None:
    """An array has no blanks, so a NaN in it is damage."""
    if (wrong := np.isnan(reward)).any():
        raise source.error(row[wrong.argmax()], "the reward is NaN. Correct or remove the row.")


def reference_returns(metadata: dict[str, Any]) -> tuple[float, float] | None:
    low, high = metadata.get("ref_min_score"), metadata.get("ref_max_score")
    return None if low is None or high is None else (float(low), float(high))
