"""Clone a rule, an expert or a log, then beat it.

Importing this package loads nothing heavy and changes no JAX setting.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxrl.core.errors import DivergedError, UserError
    from jaxrl.env.base import Environment
    from jaxrl.env.check import check_env
    from jaxrl.env.game import Game
    from jaxrl.env.registry import make
    from jaxrl.policies.policy import Policy
    from jaxrl.runs.collect import collect
    from jaxrl.runs.compare import compare
    from jaxrl.runs.estimate import estimate
    from jaxrl.runs.export import export
    from jaxrl.runs.machine import setup
    from jaxrl.runs.saved import load
    from jaxrl.runs.training import Run, evaluate, resume, train

_HOMES = {
    "DivergedError": "core.errors",
    "Environment": "env.base",
    "Game": "env.game",
    "Policy": "policies.policy",
    "Run": "runs.training",
    "UserError": "core.errors",
    "check_env": "env.check",
    "collect": "runs.collect",
    "compare": "runs.compare",
    "estimate": "runs.estimate",
    "evaluate": "runs.training",
    "export": "runs.export",
    "load": "runs.saved",
    "make": "env.registry",
    "resume": "runs.training",
    "setup": "runs.machine",
    "train": "runs.training",
}
__all__ = [
    "DivergedError",
    "Environment",
    "Game",
    "Policy",
    "Run",
    "UserError",
    "check_env",
    "collect",
    "compare",
    "estimate",
    "evaluate",
    "export",
    "load",
    "make",
    "resume",
    "setup",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxrl' has no attribute '{name}'")
    return getattr(importlib.import_module(f"jaxrl.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
