"""Importing other libraries late: optional ones, and those that are slow to load."""

import contextlib
import importlib
import sys
import types
from collections.abc import Iterator
from typing import Any

from jaxrl.core.errors import UserError


def extra(module: str, name: str, user: str = "This") -> Any:
    """Import a module that the extra of that name installs, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"{user} needs {error.name}, which is not installed. "
            f"In a clone of jaxrl, run: pip install '.[{name}]'"
        ) from None


class _StandIn(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]
        return getattr(importlib.import_module(self.__name__), name)


@contextlib.contextmanager
def postponed(*names: str) -> Iterator[None]:
    """Within the block, importing these modules gives stand-ins that load them on first use.

    Afterwards the stand-ins are withdrawn, so everyone else imports the real ones.
    """
    stand_ins = {name: _StandIn(name) for name in names if name not in sys.modules}
    sys.modules.update(stand_ins)
    try:
        yield
    finally:
        for name, stand_in in stand_ins.items():
            if sys.modules.get(name) is stand_in:
                del sys.modules[name]
