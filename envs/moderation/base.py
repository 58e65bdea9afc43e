"""What the two moderation environments have in common."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments import spaces

from jaxrl.env.base import Environment, Split

from .dataset import SPLITS
from .rules import ACTIONS
from .tables import fingerprint


@dataclasses.dataclass(frozen=True)
class Moderation(Environment):
    """Five actions, and params with a `split` field. Equal instances share compiled programs."""

    tables: Any = dataclasses.field(compare=False, repr=False)
    # A call without params compiles the default ones in, so their content is part of equality.
    content: str = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "content", fingerprint(self.tables))
        object.__setattr__(self, "tables", jax.device_put(self.tables))

    @property
    def default_params(self) -> Any:
        return self.tables

    @property
    def num_actions(self) -> int:
        return len(ACTIONS)

    def action_space(self, params: Any = None) -> spaces.Discrete:
        return spaces.Discrete(len(ACTIONS))

    def split(self, params: Any, name: Split) -> Any:
        return params.replace(split=jax.device_put(np.int32(SPLITS.index(name))))


def with_row(table: jax.Array, index: jax.Array, fields: tuple[Any, ...]) -> jax.Array:
    """`table` `[users, fields]` with one row replaced. Under `vmap` a select beats a scatter."""
    return jnp.where(np.arange(len(table))[:, None] == index, jnp.stack(fields), table)
