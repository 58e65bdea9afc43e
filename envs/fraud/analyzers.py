"""Any text model as the analyzer. Each distinct conversation is scored once, in batches."""

import contextlib
import dataclasses
import hashlib
import json
import logging
import numbers
import os
import sqlite3
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxrl.core.errors import UserError

from .scripts import Conversation

log = logging.getLogger("jaxrl")

_REPORT_SECONDS = 10
_CACHE_FILE = "scores-1.sqlite"  # the number is the format's


@dataclasses.dataclass(frozen=True)
class Analyzer:
    """A text model.

    Attributes:
        name: For messages.
        ask: From a list of conversations, each a list of texts, to one answer for each.
        read: From an answer to a score, or to None if it is unreadable. Without it, the answers
            are the scores.
        identity: All that the answers depend on besides the text. They are cached on disk under
            it; with None they are not.
    """

    name: str
    ask: Callable[[Any], Any]
    read: Callable[[str], float | None] | None = None
    identity: str | None = None
    batch_size: int = 256

    @classmethod
    def of(cls, scorer: Callable[[Any], Any]) -> "Analyzer":
        if isinstance(scorer, Analyzer):
            return scorer
        return cls(getattr(scorer, "__name__", type(scorer).__name__), scorer)

    def __call__(self, conversations: Sequence[Sequence[str]]) -> np.ndarray:
        """The scores, with NaN for an unreadable reply."""
        return score_all(self, conversations).scores


class Scored(NamedTuple):
    scores: np.ndarray  # [N], NaN where unreadable
    answers: list[Any]  # [N], as the model gave them
    usage: dict[str, int]  # counts of distinct conversations

    @property
    def unreadable(self) -> np.ndarray:
        return np.isnan(self.scores)


def score_all(analyzer: Analyzer, conversations: Sequence[Sequence[str]]) -> Scored:
    """Every batch is saved as it comes, so an interrupted job loses little."""
    if any(isinstance(texts, str) or not len(texts) for texts in conversations):
        raise UserError("A conversation is a list of one or more texts, such as ['Hello'].")
    given = [tuple(texts) for texts in conversations]
    # Texts of like length need the least padding.
    distinct = sorted(dict.fromkeys(given), key=lambda texts: sum(map(len, texts)))
    with _cache(analyzer.identity) as cache:
        answers = cache.find(distinct) if cache else {}
        new = [texts for texts in distinct if texts not in answers]
        report_at = time.monotonic() + _REPORT_SECONDS
        for start in range(0, len(new), analyzer.batch_size):
            if time.monotonic() > report_at:
                log.warning("Scored %s of %s conversations.", f"{start:,}", f"{len(new):,}")
                report_at = time.monotonic() + _REPORT_SECONDS
            fresh = _ask(analyzer, new[start : start + analyzer.batch_size])
            answers |= fresh
            if cache:
                cache.add(fresh)
    read = analyzer.read or float
    scores = {texts: read(answer) for texts, answer in answers.items()}
    found = np.array([scores[texts] for texts in given], float)
    if unreadable := [answers[texts] for texts in distinct if scores[texts] is None]:
        warnings.warn(
            f"{len(unreadable):,} of {len(distinct):,} replies gave no score from 0 to 1, and "
            f"count as flags. One begins {unreadable[0][:80]!r}.",
            stacklevel=2,
        )
    usage = {"asked": len(new), "cached": len(distinct) - len(new)}
    usage["unreadable_replies"] = len(unreadable)
    return Scored(found, [answers[texts] for texts in given], usage)


def check_threshold(threshold: float) -> None:
    if not 0 <= threshold <= 1:
        raise UserError(f"A threshold cannot be {threshold}. Give a score from 0 to 1.")


def _ask(analyzer: Analyzer, batch: list[Conversation]) -> dict[Conversation, Any]:
    result = analyzer.ask([list(texts) for texts in batch])
    answers = result.tolist() if hasattr(result, "tolist") else result
    answers = list(answers) if isinstance(answers, Iterator) else answers
    if not isinstance(answers, list | tuple) or len(answers) != len(batch):
        gave = f"{len(answers)} scores" if isinstance(answers, list | tuple) else repr(answers)[:60]
        raise UserError(
            f"The analyzer {analyzer.name} gave {gave} for {len(batch)} conversations. "
            "Return a list with one score for each."
        )
    if analyzer.read is None:
        answers = [_checked(analyzer.name, *pair) for pair in zip(answers, batch, strict=True)]
    return dict(zip(batch, answers, strict=True))


def _checked(name: str, answer: Any, texts: Conversation) -> float:
    score = answer.tolist() if hasattr(answer, "tolist") else answer
    if not isinstance(score, numbers.Real) or not 0 <= float(score) <= 1:
        raise UserError(
            f"The analyzer {name} gave the score {repr(score)[:60]} to the conversation that "
            f"begins {texts[0][:60]!r}. A score must be a number from 0 to 1."
        )
    return float(score)


@dataclasses.dataclass
class _Cache:
    """Answers under a hash of the model and the text. The text itself is not stored."""

    database: sqlite3.Connection
    identity: str

    def _key(self, texts: Conversation) -> bytes:
        return hashlib.sha256(json.dumps([self.identity, texts]).encode()).digest()

    def find(self, conversations: Sequence[Conversation]) -> dict[Conversation, Any]:
        query = "SELECT answer FROM answers WHERE key = ?"
        rows = ((c, self.database.execute(query, [self._key(c)]).fetchone()) for c in conversations)
        return {texts: json.loads(row[0]) for texts, row in rows if row}

    def add(self, answers: dict[Conversation, Any]) -> None:
        rows = [(self._key(texts), json.dumps(answer)) for texts, answer in answers.items()]
        with self.database:
            self.database.executemany("INSERT OR REPLACE INTO answers VALUES (?, ?)", rows)


@contextlib.contextmanager
def _cache(identity: str | None) -> Iterator[_Cache | None]:
    if identity is None:
        yield None
        return
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxrl-fraud"
    path = folder / _CACHE_FILE
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            database = stack.enter_context(contextlib.closing(sqlite3.connect(path, timeout=60)))
            database.execute("PRAGMA synchronous = OFF")
            database.execute("CREATE TABLE IF NOT EXISTS answers (key BLOB PRIMARY KEY, answer)")
        except (OSError, sqlite3.Error) as error:
            raise UserError(
                f"The score cache {path} cannot be used: {error}. Delete it, or give --no-cache."
            ) from None
        yield _Cache(database, identity)
