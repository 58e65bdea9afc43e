"""The SQLite file in which live moderation keeps its ledgers, decisions and outcomes."""

import contextlib
import json
import secrets
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxrl.core.errors import UserError

from .dataset import PathLike

FORMAT = 1
_APPLICATION = int.from_bytes(b"jxrl")
_TABLES = (
    "settings (name TEXT PRIMARY KEY, value TEXT)",
    """threads (thread TEXT PRIMARY KEY, clock INTEGER, heat BLOB, recent TEXT, memory BLOB,
        memory_to INTEGER, policy TEXT) WITHOUT ROWID""",
    """authors (thread TEXT, user TEXT, ledger BLOB, back_at REAL, PRIMARY KEY (thread, user))
        WITHOUT ROWID""",
    """decisions (number INTEGER PRIMARY KEY, id TEXT UNIQUE, thread TEXT, user TEXT, slot INTEGER,
        time REAL, policy TEXT, action TEXT, propensity REAL, score REAL, mask INTEGER,
        features BLOB, reward REAL)""",
)


class Thread(NamedTuple):
    clock: int  # the next message's slot
    heat: bytes
    recent: str = "[]"  # JSON: the last texts, kept only for a policy that sees embeddings
    memory: bytes | None = None  # a recurrent policy's
    memory_to: int = 0  # the first slot that it has not seen
    policy: str = ""  # whose memory it is


class Author(NamedTuple):
    ledger: bytes
    back_at: float = 0.0  # the first slot in which they may post; infinite if banned


class Entry(NamedTuple):
    """One message. `mask` and `features` are None if its author was muted or banned."""

    number: int
    id: str
    thread: str
    user: str
    slot: int
    time: float
    policy: str
    action: str
    propensity: float | None = None
    score: float | None = None
    mask: int | None = None  # bit `a` is set if action `a` was legal
    features: bytes | None = None
    reward: float | None = None


class Store:
    """Threads and processes may share one. Use its methods within `transaction`."""

    def __init__(self, path: PathLike | None, *, create: bool = True) -> None:
        """With no path, it lives in memory."""
        self.name, self._lock = str(path or "The state"), threading.RLock()
        file = None if path is None else Path(path).expanduser().resolve()
        if file is not None and not file.is_file():
            if not create or file.exists():
                raise UserError(f"{path} is not a file. Name the --state of `moderation decide`.")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.touch(0o600)  # It says who was sanctioned.
        with self._errors():
            self._db = sqlite3.connect(
                file or ":memory:", timeout=30, isolation_level=None, check_same_thread=False
            )
        try:
            with self.transaction():
                self._check_or_create(create)
                self._prefix = self.setting("prefix")
            with self._errors():
                # A commit then outlives the process without waiting for the disk.
                self._db.execute("PRAGMA journal_mode = WAL")
                self._db.execute("PRAGMA synchronous = NORMAL")
        except UserError:
            self.close()
            raise

    def _check_or_create(self, create: bool) -> None:
        if create and not self._one("SELECT 1 FROM sqlite_master"):
            for table in _TABLES:
                self._db.execute(f"CREATE TABLE {table}")
            self._db.execute(f"PRAGMA application_id = {_APPLICATION}")
            self.remember("format", FORMAT)
            self.remember("prefix", f"m{secrets.token_hex(4)}")
        if self._one("PRAGMA application_id")[0] != _APPLICATION:
            raise UserError(f"{self.name} is not a moderator's state. Choose another --state.")
        if (found := self.setting("format")) > FORMAT:
            raise UserError(f"{self.name} has format {found}, not {FORMAT}. Upgrade jaxrl.")

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise UserError(f"{self.name} cannot be used as a state: {error}.") from None

    @contextlib.contextmanager
    def transaction(self, *, writes: bool = True) -> Iterator[None]:
        """All that the block writes is kept, or none of it."""
        with self._lock, self._errors():
            self._db.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
            with self._db:
                yield

    def close(self) -> None:
        self._db.close()

    def _one(self, query: str, *values: Any) -> Any:
        return self._db.execute(query, values).fetchone()

    def _put(self, table: str, *values: Any) -> None:
        self._db.execute(f"REPLACE INTO {table} VALUES (?{',?' * (len(values) - 1)})", values)

    def setting(self, name: str) -> Any:
        row = self._one("SELECT value FROM settings WHERE name = ?", name)
        return row and json.loads(row[0])

    def remember(self, name: str, value: Any) -> None:
        self._put("settings", name, json.dumps(value))

    def thread(self, thread: str) -> Thread | None:
        row = self._one("SELECT * FROM threads WHERE thread = ?", thread)
        return row and Thread(*row[1:])

    def author(self, thread: str, user: str) -> Author | None:
        row = self._one("SELECT * FROM authors WHERE thread = ? AND user = ?", thread, user)
        return row and Author(*row[2:])

    def entry(self, id: str) -> Entry | None:
        row = self._one("SELECT * FROM decisions WHERE id = ?", id)
        return row and Entry(*row)

    def next_entry(self) -> tuple[int, str]:
        """Its number, and an id that no other state gives."""
        number = (self._one("SELECT max(number) FROM decisions")[0] or 0) + 1
        return number, f"{self._prefix}-{number}"

    def add(self, entry: Entry, thread: Thread, author: Author) -> None:
        self._db.execute(f"INSERT INTO decisions VALUES (?{',?' * (len(entry) - 1)})", entry)
        self._put("threads", entry.thread, *thread)
        self._put("authors", entry.thread, entry.user, *author)

    def forget(self, thread: str, user: str) -> bool:
        query = "DELETE FROM authors WHERE thread = ? AND user = ?"
        return self._db.execute(query, (thread, user)).rowcount > 0

    def set_reward(self, number: int, reward: float) -> None:
        self._db.execute("UPDATE decisions SET reward = ? WHERE number = ?", (reward, number))

    def decisions(self, by_author: bool) -> Iterator[Entry]:
        """Those that the policy made, oldest first."""
        order = "thread, user, number" if by_author else "number"
        rows = self._db.execute(f"SELECT * FROM decisions WHERE mask IS NOT NULL ORDER BY {order}")
        return map(Entry._make, rows)
