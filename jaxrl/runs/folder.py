"""The layout of a run folder."""

import contextlib
import dataclasses
import itertools
import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock

from jaxrl.core.errors import UserError

KEPT_CHECKPOINTS = 2


def to_json(value: Any, **options: Any) -> str:
    """Strict JSON, in which a number that is not finite becomes null."""

    def strict(node: Any) -> Any:
        if isinstance(node, dict):
            return {key: strict(item) for key, item in node.items()}
        if isinstance(node, list | tuple):
            return [strict(item) for item in node]
        return None if isinstance(node, float) and not math.isfinite(node) else node

    return json.dumps(strict(value), **options)


def write_whole(path: Path, text: str) -> None:
    """Replace a file in one step, so that an interruption leaves the old one or the new one."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


@dataclasses.dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def free(cls, path: str | Path) -> "RunFolder":
        folder = cls(Path(path).expanduser().resolve())
        folder.check_free()
        return folder

    @classmethod
    def claim(cls, name: str) -> "RunFolder":
        """Make the first of runs/NAME, runs/NAME-2, ... that no other run has made."""
        path = Path("runs", name).resolve()
        path.parent.mkdir(exist_ok=True)
        for number in itertools.count(2):
            with contextlib.suppress(FileExistsError):
                path.mkdir()
                break
            path = path.with_name(f"{name}-{number}")
        return cls(path)

    @classmethod
    def open(cls, path: str | Path) -> "RunFolder":
        folder = cls(Path(path).expanduser().resolve())
        if not folder.recipe.is_file():
            raise UserError(f"{path} is not a run folder: it has no {folder.recipe.name}.")
        return folder

    def check_free(self) -> None:
        if self.recipe.exists():
            raise UserError(
                f"{self.path} already holds a run. Continue it with `jaxrl resume`, "
                "or choose another --out."
            )
        if self.path.is_file() or set(self.path.glob("*")) - {self._lock}:
            raise UserError(f"{self.path} exists and is not an empty folder. Choose another --out.")

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Keep other processes out. The system frees the lock when its holder dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self._lock).acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(f"Another process is writing to {self.path}.") from None
        with lock:
            yield

    @property
    def _lock(self) -> Path:
        return self.path / ".lock"

    @property
    def recipe(self) -> Path:
        return self.path / "recipe.toml"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    @property
    def inputs(self) -> Path:
        return self.path / "inputs.json"

    @property
    def fingerprints(self) -> Path:
        return self.path / "fingerprints.npz"

    @property
    def curves(self) -> Path:
        return self.path / "curves.png"

    def policies(self, stage: str) -> Path:
        return self.path / "policies" / stage

    def checkpoint(self, stage: str, update: int) -> Path:
        return self.path / "checkpoints" / stage / str(update)

    def checkpoints(self, stage: str) -> list[Path]:
        """A stage's finished checkpoints, newest first."""
        found = (self.path / "checkpoints" / stage).glob("*")
        return sorted((p for p in found if p.name.isdigit()), key=lambda p: -int(p.name))

    def prune(self, stage: str, newest: int) -> None:
        older = [path for path in self.checkpoints(stage) if int(path.name) <= newest]
        for path in older[KEPT_CHECKPOINTS:]:
            shutil.rmtree(path)

    def append_metrics(self, lines: Iterable[dict[str, Any]]) -> int:
        """Return the file's new size in bytes, which a checkpoint records."""
        with self.metrics.open("ab") as file:
            file.write("".join(to_json(line) + "\n" for line in lines).encode())
            return file.tell()

    def rewind_metrics(self, size: int) -> int:
        """Drop the lines written since a checkpoint, which are about to be written again."""
        size = min(size, self.append_metrics([]))
        os.truncate(self.metrics, size)
        return size

    def read_metrics(self) -> list[dict[str, Any]]:
        with self.metrics.open(encoding="utf-8") as file:
            return [json.loads(line) for line in file]
