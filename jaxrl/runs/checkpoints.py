"""Arrays on disk. This is the only module that knows Orbax."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from orbax.checkpoint import v1 as orbax

from jaxrl.core import trees
from jaxrl.core.errors import UserError

FORMAT = 1


class DamagedError(UserError):
    """A checkpoint cannot be read."""


def check_format(found: Any, path: Path) -> None:
    if found != FORMAT:
        raise UserError(
            f"{path} has format {found}, and this jaxrl reads format {FORMAT}. Upgrade jaxrl."
        )


def save(path: Path, tree: Any, notes: dict[str, Any]) -> None:
    """Write host arrays by name, with JSON `notes`. The folder appears whole or not at all."""
    arrays = {name: leaf for name, leaf in trees.by_path(tree).items() if leaf.size}
    orbax.save(path.resolve(), arrays, custom_metadata={"format": FORMAT, **notes}, overwrite=True)


def load(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The named arrays and the notes. They depend on neither the devices nor our classes."""
    try:
        notes = orbax.metadata(path.resolve()).custom_metadata
        arrays = orbax.load(path.resolve())
    except Exception as error:  # Orbax and TensorStore raise many types for a damaged folder.
        cause = str(error).strip().partition("\n")[0][:200]
        raise DamagedError(f"{path} is damaged or incomplete ({cause}).") from None
    if not isinstance(notes, dict):
        raise DamagedError(f"{path} is damaged or incomplete (it has no notes).")
    check_format(notes.pop("format", None), path)
    return arrays, notes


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


class Background(ThreadPoolExecutor):
    """One write at a time, beside the training. A failure is raised by the next `wait`."""

    def __init__(self) -> None:
        super().__init__(max_workers=1)
        self._writing: Future[None] | None = None

    def start(self, write: Callable[[], None]) -> None:
        self.wait()
        self._writing = self.submit(write)

    def wait(self) -> None:
        if self._writing is not None:
            self._writing.result()
