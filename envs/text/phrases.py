"""Lists of words and phrases to look for in texts, whatever their case and punctuation."""

import os
import string
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from jaxrl.core.errors import UserError

_PUNCTUATION = str.maketrans(dict.fromkeys(string.punctuation + "‘’“”«»¡¿…–—،؟।。、", " "))


def _words(text: str) -> tuple[str, ...]:
    return tuple(unicodedata.normalize("NFKC", text).casefold().translate(_PUNCTUATION).split())


class Phrases:
    """Phrases of whole words. `source` is a list of them, or a UTF-8 file with one a line."""

    def __init__(self, source: str | os.PathLike[str] | Iterable[str]) -> None:
        if isinstance(source, str | os.PathLike):
            try:
                source = Path(source).read_text(encoding="utf-8-sig").splitlines()
            except (OSError, UnicodeDecodeError):
                raise UserError(
                    f"Cannot read {source}. Give UTF-8 text, a phrase a line."
                ) from None
        self._phrases = set(map(_words, source)) - {()}
        self._openings = {phrase[0] for phrase in self._phrases}
        self._lengths = set(map(len, self._phrases))

    def occur_in(self, text: str) -> bool:
        words = _words(text)
        return not self._openings.isdisjoint(words) and any(
            words[start : start + length] in self._phrases
            for start in range(len(words))
            for length in self._lengths
        )

    def include(self, text: str) -> bool:
        """Whether the whole text is one of the phrases."""
        return _words(text) in self._phrases
