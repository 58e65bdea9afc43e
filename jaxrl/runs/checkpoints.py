"""Arrays on disk. This is the only module that knows Orbax."""

import contextlib
import shutil
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from orbax.checkpoint import v1 as orbax

from jaxrl.core import trees
from jaxrl.core.errors import UserError
from jaxrl.runs import folder, hosts


class DamagedError(UserError):
    """A checkpoint cannot be read."""


def save(path: Path, tree: Any, notes: dict[str, Any]) -> None:
    """Write arrays by name, with JSON `notes`. The folder appears whole or not at all."""
    saving(path, tree, notes)()


def saving(path: Path, tree: Any, notes: dict[str, Any]) -> Callable[[], None]:
    """`save`, with the slow part left to a function that any thread may call.

    With several processes, all must call this, and each writes its own shards.
    """
    arrays = {name: leaf for name, leaf in trees.by_path(tree).items() if leaf.size}
    notes = {"format": folder.FORMAT, **notes}
    begun = None
    if hosts.several():
        # Orbax begins with a collective, which from another thread would cross the training's.
        with _writing(path):
            begun = orbax.save_async(path.resolve(), arrays, custom_metadata=notes, overwrite=True)

    def finish() -> None:
        with _writing(path):
            if begun is not None:
                begun.result()
            else:
                notes["checksum"] = _checksum(arrays)
                orbax.save(path.resolve(), arrays, custom_metadata=notes, overwrite=True)

    return finish


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:  # TensorStore raises ValueError for a full disk.
        for draft in path.parent.glob(f"{path.name}.*"):
            shutil.rmtree(draft, ignore_errors=True)
        raise OSError(f"{path} could not be written ({_cause(error)})") from None


def load(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The named arrays and the notes. They depend on neither the devices nor our classes."""
    try:
        stored = orbax.metadata(path.resolve())
        if not isinstance(notes := stored.custom_metadata, dict):
            raise ValueError("it has no notes")
        folder.check_format(notes.pop("format", None), path)
        # Asked for as NumPy's, they are not put back on the devices that saved them.
        wanted = {
            name: np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape)
            for name, leaf in stored.metadata.items()
        }
        arrays = orbax.load(path.resolve(), wanted)
        if "checksum" in notes and notes.pop("checksum") != _checksum(arrays):
            raise ValueError("its checksum is wrong")
    except UserError:
        raise
    except Exception as error:  # Orbax and TensorStore raise many types for a damaged folder.
        raise DamagedError(f"{path} is damaged or incomplete ({_cause(error)}).") from None
    return arrays, notes


def _checksum(arrays: dict[str, np.ndarray]) -> int:
    """Orbax does not notice a changed bit within an array."""
    value = 0
    for name in sorted(arrays):
        value = zlib.crc32(
            np.ascontiguousarray(arrays[name]).reshape(-1).view(np.uint8).data, value
        )
    return value


def _cause(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200]


def fill(example: Any, arrays: dict[str, np.ndarray], path: Path) -> Any:
    """The tree `example` with each leaf replaced by the array of its name, shape and dtype."""

    def stored(key_path: Any, leaf: Any) -> np.ndarray:
        name = trees.path_name(key_path)
        array = arrays.get(name) if leaf.size else np.zeros(leaf.shape, leaf.dtype)
        if array is None or (array.shape, array.dtype) != (leaf.shape, leaf.dtype):
            found = "nothing" if array is None else f"{array.dtype}{list(array.shape)}"
            raise UserError(
                f"{path} holds {found} for '{name}', where the run needs "
                f"{leaf.dtype}{list(leaf.shape)}. Has its recipe or its data changed?"
            )
        return array

    return jax.tree.map_with_path(stored, example)


class Writer(ThreadPoolExecutor):
    """Writes in order, beside the training, and calls `after` when each is done.

    A failure cancels the writes behind it, and is raised by the next `wait`.
    """

    def __init__(self, after: Callable[[], None]) -> None:
        super().__init__(max_workers=1)
        self._after = after
        self._last: Future[None] | None = None

    def start(self, write: Callable[[], None]) -> None:
        def in_turn(before: Future[None] | None) -> None:
            if before is not None:
                before.result()
            write()
            self._after()

        self._last = self.submit(in_turn, self._last)

    def wait(self) -> None:
        if self._last is not None:
            self._last.result()
