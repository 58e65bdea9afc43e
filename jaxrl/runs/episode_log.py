"""`run.episode_log`: a line of JSON for each finished training episode."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from jaxrl.core.errors import UserError
from jaxrl.runs.folder import RunFolder
from jaxrl.runs.run_settings import STANDARD_OUTPUT

_LINE = re.compile(rb'(\{"stage": .*), "episode": (\d+), ')


def own_file(setting: bool | str | None) -> Path | None:
    """The file that the user named, if it is not the one in the run folder."""
    return Path(setting) if isinstance(setting, str) and setting != STANDARD_OUTPUT else None


def check_new(setting: bool | str | None, folder: RunFolder | None) -> None:
    if (path := own_file(setting)) is None:
        return
    if os.path.lexists(path):
        raise UserError(f"'run.episode_log' is {path}, which already exists. Choose another name.")
    if folder is not None and path.parent == folder.path:
        if path != folder.episodes:
            raise UserError("To keep episodes in the run folder, set run.episode_log=true.")
    elif not path.parent.is_dir():
        raise UserError(f"'run.episode_log' is in {path.parent}, which does not exist. Make it.")


class EpisodeLog:
    """A resumed run plays some episodes again. Those already in the file are not written twice."""

    def __init__(self, file: BinaryIO, *, echo: bool) -> None:
        self._file, self._echo = file, echo
        self._written: dict[str, int] = {}
        file.seek(0)
        whole = 0
        for line in file:
            if not b'{"stage": '.startswith(line[:10]):
                raise UserError(f"{file.name} is not an episode log. Change 'run.episode_log'.")
            if line.endswith(b"\n"):
                whole += len(line)
                if found := _LINE.match(line):
                    self._written[found[1].decode()] = int(found[2])
        file.truncate(whole)

    def lines(
        self,
        who: Mapping[str, Any],
        before: int,
        returns: np.ndarray,
        lengths: np.ndarray,
        seconds: np.ndarray,
    ) -> list[str]:
        """One for each episode after a seed's first `before`, empty if it is already written."""
        head = json.dumps(who).removesuffix("}")
        known = max(0, self._written.get(head, 0) - before)
        rows = zip(
            *(column[known:].tolist() for column in (returns, lengths, seconds)), strict=True
        )
        return [""] * min(known, len(returns)) + [
            f'{head}, "episode": {number}, "reward": {reward:.7g}, "steps": {steps:.0f}, '
            f'"time": {time:.3f}}}\n'
            for number, (reward, steps, time) in enumerate(rows, start=before + known + 1)
        ]

    def write(self, text: str) -> None:
        if self._echo:
            print(text, end="", file=sys.stdout, flush=True)
        self._file.write(text.encode())
        self._file.flush()


@contextlib.contextmanager
def opened(setting: bool | str | None, folder: RunFolder) -> Iterator[EpisodeLog | None]:
    """What goes to standard output is kept in the run folder too, as the record of what went."""
    if not setting:
        yield None
        return
    with (own_file(setting) or folder.episodes).open("a+b") as file:
        yield EpisodeLog(file, echo=setting == STANDARD_OUTPUT)
