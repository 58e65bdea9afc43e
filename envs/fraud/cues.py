"""The cues of a text, by the patterns in cues.toml."""

import functools
import tomllib
from collections.abc import Sequence
from importlib import resources
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc

from ..text import features
from .names import CUES


class Cues(NamedTuple):
    packed: np.ndarray  # int32 [N]; bit i is CUES[i]
    markers: np.ndarray  # int32 [N]: how many stock phrases of genuine notices

    def has(self, name: str) -> np.ndarray:
        return self.packed >> CUES.index(name) & 1 == 1

    def pooled(self, sizes: Sequence[int] | np.ndarray) -> "Cues":
        """Those of each conversation, if the texts are conversations of `sizes` end to end."""
        starts = np.cumsum(sizes) - sizes
        packed = np.bitwise_or.reduceat(self.packed, starts)
        return Cues(packed, np.maximum.reduceat(self.markers, starts))


@functools.cache
def _patterns() -> dict[str, Any]:
    return tomllib.loads(resources.files(__package__).joinpath("cues.toml").read_text("utf-8"))


def find_cues(texts: Sequence[str]) -> Cues:
    tidy = pc.replace_substring_regex(features.tidy(texts), r"\s+", " ")

    def matches(pattern: str) -> np.ndarray:
        return np.asarray(pc.match_substring_regex(tidy, pattern)).astype(np.int32)

    cues = [matches("|".join(_patterns()["cues"][name])) << bit for bit, name in enumerate(CUES)]
    markers = [matches(pattern) for pattern in _patterns()["markers"]]
    return Cues(*(np.stack(found).sum(0, dtype=np.int32) for found in (cues, markers)))
