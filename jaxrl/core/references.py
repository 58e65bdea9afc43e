"""A user's own classes and functions, named in settings as "module:name"."""

import functools
import importlib
import inspect
import sys
from pathlib import Path
from typing import Annotated, Any

import jax
import pydantic

from jaxrl.core.errors import UserError, suggest

# What each name stood for when it was last used. It also holds objects that no import would find.
_known: dict[str, Any] = {}


def name_of(thing: Any) -> Any:
    """The name under which `find` gives this class or function. Any other value passes through."""
    if not callable(thing):
        return thing
    name = f"{getattr(thing, '__module__', '')}:{getattr(thing, '__qualname__', '')}"
    if name.endswith(":") or inspect.ismethod(thing) or _loaded(name) not in (None, thing):
        raise UserError(
            "A run records classes and functions by name, and no name leads to this one. "
            "Wrap it in a plain def of its own"
        )
    _remember(name, thing)
    refresh(thing)
    return name


def refresh(thing: Any) -> None:
    """Compiled programs would keep the values that a notebook's globals had when they were made."""
    if thing.__module__ == "__main__":
        jax.clear_caches()


def _loaded(name: str) -> Any:
    module, _, attribute = name.partition(":")
    parts = attribute.split(".")
    return functools.reduce(
        lambda at, part: getattr(at, part, None), parts, sys.modules.get(module)
    )


Reference = Annotated[str, pydantic.BeforeValidator(name_of)]


def find(name: str, base: type | None = None) -> Any:
    """The function, or subclass of `base`, of that name. The working directory is searched last.

    A recipe may come from a stranger, so callers pass settings only to classes of a known base.
    """
    module, _, attribute = name.partition(":")
    if not (module and attribute) or module.endswith(".py") or "/" in module:
        raise UserError(f"'{name}' must be spelled module:name, as my_file:MyClass for my_file.py.")
    found = _known[name] if name in _known and _loaded(name) is None else _import(module, attribute)
    if base is None and not callable(found):
        raise UserError(f"{name} must be a function.")
    if base is not None and not (isinstance(found, type) and issubclass(found, base)):
        raise UserError(f"{name} must be a subclass of {base.__module__}.{base.__name__}.")
    _remember(name, found)
    return found


def _import(module_name: str, attribute: str) -> Any:
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise UserError(f"{module_name} needs {error.name}, which is not installed.") from None
        raise UserError(
            f"There is no module '{module_name}', for {module_name}:{attribute}. "
            "Run from the folder that holds it, or put that folder on PYTHONPATH."
        ) from None
    try:
        return functools.reduce(getattr, attribute.split("."), module)
    except AttributeError:
        if module_name == "__main__" or "<" in attribute:
            hint = "Define it again under that name, in the script or notebook that goes on."
        else:
            hint = suggest(attribute, [name for name in vars(module) if not name.startswith("_")])
        where = getattr(module, "__file__", None) or module_name
        raise UserError(f"{where} has no '{attribute}'. {hint}") from None


def _remember(name: str, thing: Any) -> None:
    # Compiled programs are keyed by the name, so they would ignore a notebook's new definition.
    if _known.setdefault(name, thing) is not thing:
        _known[name] = thing
        jax.clear_caches()
