"""How a run judges a game's policies: against its rivals, and against one another."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxrl.env.game import Game
from jaxrl.evaluation import cross_play
from jaxrl.policies.actor import Actor, OneOf


@dataclasses.dataclass
class Field:
    """A game with its baselines, each role's made once and compiled as one."""

    game: Game
    params: Any

    @functools.cached_property
    def baselines(self) -> dict[str, dict[str, Actor]]:
        """By role and name. Names for one actor keep one object, so that it is played once."""
        return {role: _as_one(self.game.actors(role, self.params)) for role in self.game.roles}

    @property
    def other_roles(self) -> list[str]:
        return list(dict.fromkeys(self.game.seats[1:]))

    def lineup(self, name: str) -> dict[str, Actor]:
        return {role: self.baselines[role][name] for role in self.other_roles}

    def cross_play(
        self, trained: Mapping[str, Mapping[str, Actor]], key: jax.Array, episodes: int
    ) -> dict[str, Any]:
        """The table of the baselines and the `trained` policies, which go by role and name."""
        everyone = {
            role: _distinct(self.baselines[role]) | dict(trained.get(role, {}))
            for role in self.game.roles
        }
        opponents = {
            name: {role: everyone[role][name] for role in self.other_roles}
            for name in everyone[self.other_roles[0]]
            if all(name in everyone[role] for role in self.other_roles)
        }
        params = self.game.split(self.params, "test")
        players = everyone[self.game.roles[0]]
        return cross_play.table(self.game, params, players, opponents, key, episodes)


def _distinct(actors: Mapping[str, Actor]) -> dict[str, Actor]:
    """Each actor under its first name."""
    first = {id(actor): name for name, actor in reversed(list(actors.items()))}
    return {name: actor for name, actor in actors.items() if name in first.values()}


def _as_one(actors: Mapping[str, Actor]) -> dict[str, Actor]:
    members = tuple(_distinct(actors).values())
    chosen = {id(actor): OneOf(members, np.int32(at)) for at, actor in enumerate(members)}
    return {name: chosen[id(actor)] for name, actor in actors.items()}
