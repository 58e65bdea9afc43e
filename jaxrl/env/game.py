"""The contract of a turn-based game."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.core.actions import Discrete
from jaxrl.env.base import Environment
from jaxrl.policies.actor import Actor, Uniform, as_actors


class Game(Environment):
    """An environment in which one step is one decision of the seat to move.

    Turns need not alternate. `step_env` returns the mover's reward, and puts every seat's, float32
    `[seats]`, in `info["rewards"]`. The time limit counts the steps of all seats.

    Seats of one role share a policy. With one role, the observation is the mover's view. With
    several, it is a dict with each role's view, of which only the mover's is acted on. Actions are
    Discrete: the space and the mask are as wide as the widest role's, and a narrower role uses the
    first ones.

    Attributes:
        seats: Each seat's role. The first is the one that a run clones, selects and reports.
    """

    seats: tuple[str, ...] = ("player", "player")

    def player(self, state: Any, params: Any) -> jax.Array:
        """The int32 seat to move."""
        raise NotImplementedError

    def scripted(self, state: Any, params: Any) -> jax.Array:
        """Whether the next step ignores its action, so that no policy may learn from it."""
        return jnp.bool_(False)

    def role_actions(self, role: str, params: Any) -> int:
        """How many actions a role has."""
        return int(self.action_space(params).n)

    def role_baselines(self, role: str, params: Any) -> dict[str, Actor]:
        """Named actors for a role. Those of the first role are `baselines`."""
        return self.baselines(params) if role == self.seats[0] else {}

    def rivals(self, params: Any) -> tuple[str, ...]:
        """The opponents, by baseline name, that each give the metric "win_rate_vs_NAME".

        All other metrics are measured against the first.
        """
        return ("random",)

    @property
    def roles(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.seats))

    def actors(self, role: str, params: Any) -> dict[str, Actor]:
        """A role's baselines, and "random"."""
        random = Uniform(Discrete(self.role_actions(role, params)))
        return {"random": random, **as_actors(self.role_baselines(role, params))}

    def view(self, role: str, obs: Any, mask: Any, params: Any) -> tuple[Any, Any]:
        """A role's part of the game's observation and mask, under any batch axes."""
        if len(self.roles) == 1:
            return obs, mask
        return obs[role], None if mask is None else mask[..., : self.role_actions(role, params)]
