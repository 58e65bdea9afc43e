"""What the analyzer's environment and the game have in common."""

import dataclasses
from typing import Any

import jax
import numpy as np
from gymnax.environments import spaces

from jaxrl.core import trees
from jaxrl.env.base import Environment, Numbers, Split

from . import reports
from .conversation import Params
from .names import SPLITS
from .setting import Scorer


@dataclasses.dataclass(frozen=True)
class Simulation(Environment):
    """Equal ones share compiled programs.

    Attributes:
        scorer: The text model whose scores are in the bank, if any.
    """

    tables: Params = dataclasses.field(compare=False, repr=False)
    categories: tuple[str, ...]
    scorer: Scorer | None = dataclasses.field(compare=False, repr=False)
    # A call without params compiles the default ones in, so their content is part of equality.
    content: Any = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        content = trees.digest(self.tables), jax.tree.structure(self.tables)
        object.__setattr__(self, "content", content)
        object.__setattr__(self, "tables", jax.device_put(self.tables))

    @property
    def default_params(self) -> Any:
        return self.tables

    def action_space(self, params: Any = None) -> spaces.Discrete:
        return spaces.Discrete(self.num_actions)

    def split(self, params: Any, name: Split) -> Any:
        if params.classic:
            return params
        return params.replace(split=jax.device_put(np.int32(SPLITS.index(name))))

    def metrics(self, totals: Numbers) -> dict[str, Any]:
        return reports.metrics(totals, self.categories, classic=self.tables.classic)


def space_of(view: Any, low: float = 0.0, high: float = 1.0) -> spaces.Dict:
    """From an observation, or its shapes."""
    return spaces.Dict({name: spaces.Box(low, high, leaf.shape) for name, leaf in view.items()})
