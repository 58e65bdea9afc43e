"""The writing system of a text, which unlike its language can be told without a model."""

import functools
import re
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_ALPHABETS = (
    *("Latin", "Cyrillic", "Greek", "Arabic", "Hebrew", "Armenian", "Georgian", "Ethiopic"),
    *("Devanagari", "Bengali", "Gurmukhi", "Gujarati", "Oriya", "Tamil", "Telugu", "Kannada"),
    *("Malayalam", "Sinhala", "Thai", "Lao", "Khmer", "Myanmar", "Hangul", "Han"),
)
_HAN, _KANA, _NONE = range(len(_ALPHABETS) - 1, len(_ALPHABETS) + 2)
_CODE_POINTS = 0x33000  # no letter lies beyond
_NOT_WORDS = re.compile(r"https?://\S+|@\S+")
_ASCII_LETTER = re.compile("[A-Za-z]")


def main_scripts(texts: Iterable[str]) -> np.ndarray:
    """`[N]`: the `main_script` of each text."""
    return np.array([main_script(text) for text in texts], object)


def main_script(text: str) -> str:
    """The lower-case name of the script with most letters, links and mentions aside.

    Han or kana with any kana is 'japanese'. A text with no letters of a known script is 'other'.
    """
    words = _NOT_WORDS.sub("", text)
    if words.isascii():
        return "latin" if _ASCII_LETTER.search(words) else "other"
    points = np.frombuffer(words.encode("utf-32-le", "replace"), "<u4")
    counts = np.bincount(_script_table().take(points, mode="clip"), minlength=_NONE)
    counts[_HAN] += counts[_KANA]
    most = counts[:_KANA].argmax()
    if not counts[most]:
        return "other"
    return "japanese" if most == _HAN and counts[_KANA] else _ALPHABETS[most].lower()


@functools.cache
def _script_table() -> np.ndarray:
    """Each code point's script. Python's own Unicode tables have none, and Arrow's do."""
    points = np.setdiff1d(np.arange(_CODE_POINTS), np.arange(0xD800, 0xE000), assume_unique=True)
    letters = pa.array(list(points.astype("<u4").tobytes().decode("utf-32-le")))
    patterns = [*(rf"\p{{{name}}}" for name in _ALPHABETS), r"[\p{Hiragana}\p{Katakana}]"]
    table = np.full(_CODE_POINTS, _NONE, np.uint8)
    for script, pattern in enumerate(patterns):
        table[points[np.asarray(pc.match_substring_regex(letters, pattern))]] = script
    return table
