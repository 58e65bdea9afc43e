"""Analyzers by name."""

import dataclasses
import pkgutil
import runpy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl.core.errors import UserError, suggest

from .analyzers import Analyzer
from .scripts import Conversation

_BATCH = 8192  # for analyzers that cost next to nothing


def rules(conversations: Sequence[Conversation]) -> np.ndarray:
    """The rule analyzer. In self-play it also follows the regulator's weights."""
    from . import agents
    from .cues import find_cues

    found = find_cues([text for texts in conversations for text in texts])
    found = found.pooled([len(texts) for texts in conversations])
    return np.asarray(agents.first_contact_score(*found)) / 100


def always_flag(conversations: Sequence[Conversation]) -> np.ndarray:
    return np.ones(len(conversations))


def never_flag(conversations: Sequence[Conversation]) -> np.ndarray:
    return np.zeros(len(conversations))


BUILT_IN = {scorer.__name__: scorer for scorer in (rules, always_flag, never_flag)}


def choose(given: str | Path | Callable[..., Any], cache_key: str | None = None) -> Analyzer:
    """An analyzer from a function or a name.

    Args:
        given: A name in BUILT_IN, a run folder, a detector's file, `FILE.py:FUNCTION`,
            `MODULE:FUNCTION`, or a function from a list of conversations to their scores.
        cache_key: Nobody can tell when a function has changed, so its scores are kept on disk only
            under a key that you give, and change when you change the function.
    """
    analyzer = Analyzer.of(given) if callable(given) else _named(str(given))
    if cache_key is None:
        return analyzer
    return dataclasses.replace(
        analyzer, identity=repr([analyzer.identity, analyzer.name, cache_key])
    )


def _named(name: str) -> Analyzer:
    if name in BUILT_IN:
        return Analyzer(name, BUILT_IN[name], batch_size=_BATCH)
    if Path(name).is_dir():
        from .trained import Trained

        return Analyzer(name, Trained.load(name), batch_size=2**20)
    if Path(name).is_file() and not name.endswith(".py"):
        from .detector import Detector

        return Analyzer(name, Detector.load(name), batch_size=_BATCH)
    if ":" in name:
        return Analyzer(name, _function(name))
    raise UserError(
        f"The analyzer '{name}' is no run folder, detector file or FILE.py:FUNCTION. "
        f"{suggest(name, BUILT_IN)}"
    )


def _function(name: str) -> Callable[..., Any]:
    source, _, attribute = name.rpartition(":")
    try:
        is_file = source.endswith(".py")
        found = runpy.run_path(source).get(attribute) if is_file else pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError, SyntaxError, OSError) as error:
        raise UserError(f"Cannot load the analyzer '{name}': {error}. Correct that.") from None
    if not callable(found):
        raise UserError(f"{source} has no function '{attribute}'. Name one that it defines.")
    return found
