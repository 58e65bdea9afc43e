"""Which episodes are for training, for selection and for the final test."""

import dataclasses

import numpy as np

from jaxrl.data.dataset_settings import DatasetSettings

TRAIN, VALIDATION, TEST = range(3)


@dataclasses.dataclass(frozen=True, eq=False)
class Partition:
    """Each episode's part, int8 `[episodes]`. If `problem` says why not, all are for training."""

    part: np.ndarray
    problem: str | None = None


def partition(settings: DatasetSettings, episodes: int, by: np.ndarray | None = None) -> Partition:
    """Deal out episodes at random, or according to `by` `[episodes]`: their groups or times."""
    if by is None:
        unit, units, noun = np.arange(episodes), episodes, "episodes"
    else:
        values, unit = np.unique(by, return_inverse=True)
        units, noun = len(values), f"values of '{settings.group or settings.time}'"
    shares = settings.test, settings.validation
    test, validation = (max(1, round(share * units)) if share else 0 for share in shares)
    if test + validation >= units:
        problem = (
            f"is too small to split: it has {units} {noun}, and needs {test} for the test, "
            f"{validation} for validation and at least 1 for training. Log more, or lower "
            "dataset.test and dataset.validation."
        )
        return Partition(np.full(episodes, TRAIN, np.int8), problem)
    if settings.time:
        # Times hold unequal numbers of episodes, so cut where the shares of episodes fall.
        later = 1 - np.cumsum(np.bincount(unit)) / episodes
        test = test and int(
            np.clip(np.sum(later < shares[0] - 1e-9), 1, units - 1 - (validation > 0))
        )
        held_out = np.sum(later < sum(shares) - 1e-9)
        validation = validation and int(np.clip(held_out - test, 1, units - 1 - test))
    sizes = units - validation - test, validation, test
    part = np.repeat(np.array([TRAIN, VALIDATION, TEST], np.int8), sizes)
    if not settings.time:
        # NumPy keeps this generator's stream fixed, so a run resumes with the same split.
        np.random.RandomState(settings.split_seed % 2**32).shuffle(part)
    return Partition(part[unit])
