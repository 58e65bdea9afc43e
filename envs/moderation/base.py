"""What the two moderation environments have in common."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments import spaces

from jaxrl.env.base import Environment, Split

from .dataset import SPLITS
from .observations import Observation
from .rules import ACTIONS, Forgiveness, Ledger
from .tables import fingerprint

NO_LANGUAGE = -1  # of an empty slot


class Message(NamedTuple):
    """What is known of a message when it is judged.

    Attributes:
        language: Its place in the observation's "language_id".
        slot: Its place in the episode.
        embedding: `[size]`, where the size may be 0.
    """

    score: Any
    language: Any
    slot: Any
    embedding: Any = None


@dataclasses.dataclass(frozen=True)
class Moderation(Environment):
    """Five actions, and params with a `split` field. Equal instances share compiled programs."""

    forgiveness: ClassVar[Forgiveness]
    muted_slots: ClassVar[int]  # after a TIMEOUT
    slots: ClassVar[int | None]  # in an episode; None where it is a thread of any length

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

    def observe(self, ledger: Ledger, heat: jax.Array, message: Message) -> Observation:
        """The observation of one message, in training and in live use."""
        raise NotImplementedError

    def split(self, params: Any, name: Split) -> Any:
        return params.replace(split=jax.device_put(np.int32(SPLITS.index(name))))


def with_row(table: jax.Array, index: jax.Array, fields: tuple[Any, ...]) -> jax.Array:
    """`table` `[users, fields]` with one row replaced. Under `vmap` a select beats a scatter."""
    return jnp.where(np.arange(len(table))[:, None] == index, jnp.stack(fields), table)
