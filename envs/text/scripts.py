"""The writing system of a text, which unlike its language can be told without a model."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_ALPHABETS = (
    *("Latin", "Cyrillic", "Greek", "Arabic", "Hebrew", "Armenian", "Georgian", "Ethiopic"),
    *("Devanagari", "Bengali", "Gurmukhi", "Gujarati", "Oriya", "Tamil", "Telugu", "Kannada"),
    *("Malayalam", "Sinhala", "Thai", "Lao", "Khmer", "Myanmar", "Hangul", "Han"),
)
_LETTERS = {name.lower(): rf"\p{{{name}}}" for name in _ALPHABETS}
_KANA = r"[\p{Hiragana}\p{Katakana}]"


def main_scripts(texts: Iterable[str]) -> np.ndarray:
    """`[N]` lower-case names of the script with most letters, links and mentions aside.

    Han or kana with any kana is 'japanese'. A text with no letters of a known script is 'other'.
    """
    words = pc.replace_substring_regex(pa.array(texts, pa.large_string()), r"https?://\S+|@\S+", "")
    names = np.full(len(words), "other", object)
    plain = np.asarray(pc.string_is_ascii(words))
    names[plain & np.asarray(pc.match_substring_regex(words, "[A-Za-z]"))] = "latin"
    rows, words = np.flatnonzero(~plain), words.filter(~plain)
    kana = _count(words, _KANA)
    most = np.zeros(len(rows), np.int64)
    for name, pattern in _LETTERS.items():
        count = _count(words, pattern) + (kana if name == "han" else 0)
        names[rows[count > most]] = name
        most = np.maximum(most, count)
    names[rows[(names[rows] == "han") & (kana > 0)]] = "japanese"
    return names


def _count(texts: pa.Array, pattern: str) -> np.ndarray:
    return np.asarray(pc.count_substring_regex(texts, pattern))
