"""Language codes, and the groups that the parity limit compares."""

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from .dataset import LANGUAGES, MAX_GROUPS, OTHER_LANGUAGE, SPLITS

OTHER = "other"
MIN_BENIGN = 200  # at a wrongful rate of 2.5%, fewer would rest on under five messages
MIN_BENIGN_PER_SPLIT = 10

_SPELLINGS = {
    "en": "english eng",
    "ru": "russian rus",
    "uk": "ukrainian ukr",
    "de": "german deu ger",
    "es": "spanish spa",
    "ar": "arabic ara",
    "hi": "hindi",
    "zh": "chinese zho chi",
    "it": "italian ita",
    "fr": "french fra fre",
    "he": "hebrew heb iw",
    "ja": "japanese jpn",
    "hin": "hinglish hi-latn",
    OTHER: "unknown und na n/a nan none null",
}
_CODES = {name: code for code, names in _SPELLINGS.items() for name in names.split()}


def language_codes(tags: Iterable[str]) -> np.ndarray:
    """`[N]` lower-case codes: 'English' and 'en_US' give 'en', 'pt-BR' 'pt', and '' 'other'."""
    return np.array([language_code(tag) for tag in tags], object)


@functools.lru_cache(4096)
def language_code(tag: str) -> str:
    tag = "".join(filter(str.isprintable, tag))  # codes are shown in tables
    parts = re.split(r"[-_]", unicodedata.normalize("NFKC", tag).strip(" .").lower())
    return _CODES.get("-".join(parts[:2])) or _CODES.get(parts[0]) or parts[0] or OTHER


def language_indices(codes: np.ndarray) -> np.ndarray:
    return _look_up(codes, LANGUAGES, OTHER_LANGUAGE)


def _look_up(values: Iterable[str], names: tuple[str, ...], default: int) -> np.ndarray:
    positions = {name: position for position, name in enumerate(names)}
    return np.array([positions.get(value, default) for value in values], np.int32)


@dataclass(frozen=True)
class Grouping:
    """Maps languages or scripts to groups."""

    by: str  # "language" or "script"
    names: tuple[str, ...]
    rest: int  # the group of every language or script that has none of its own

    @classmethod
    def of(cls, by: str, names: tuple[str, ...]) -> "Grouping":
        """The rest are in 'other' or, if there is no such group, in the first and largest."""
        return cls(by, names, rest=names.index(OTHER) if OTHER in names else 0)

    def indices(self, values: Iterable[str]) -> np.ndarray:
        return _look_up(values, self.names, self.rest)


def commonest(values: np.ndarray, limit: int) -> tuple[str, ...]:
    """At most `limit` values, commonest first and ties by name."""
    counts = Counter(values)
    return tuple(sorted(counts, key=lambda name: (-counts[name], name))[:limit])


def choose_groups(by: str, values: np.ndarray, benign: np.ndarray, split: np.ndarray) -> Grouping:
    """Keeps the commonest languages or scripts that have enough benign messages to compare.

    The rest form 'other' or, if even together they are too few, join the largest group.
    """

    def enough(rows: np.ndarray) -> bool:
        counts = np.bincount(split[rows & benign], minlength=len(SPLITS))
        return bool(counts.sum() >= MIN_BENIGN and counts.min() >= MIN_BENIGN_PER_SPLIT)

    candidates = commonest(values[benign & (values != OTHER)], MAX_GROUPS)
    names = tuple(name for name in candidates if enough(values == name))
    rest = _look_up(values, names, -1) < 0
    if names and not enough(rest):
        return Grouping.of(by, names)
    names = names[: MAX_GROUPS - 1]
    return Grouping.of(by, (*names, OTHER) if names else ("all",))
