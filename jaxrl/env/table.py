"""A game for a rollout in which the actors of all seats sit outside the environment."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl.core import trees
from jaxrl.env.adapter import Forwarding
from jaxrl.env.game import Game
from jaxrl.policies.actor import Actor, Decision


class Turn(struct.PyTreeNode):
    """The game's observation, with the seat to move and whether its step is scripted."""

    obs: Any
    player: jax.Array
    scripted: jax.Array


@dataclasses.dataclass(frozen=True)
class Table(Forwarding):
    """Its observation is a `Turn`, and every seat's reward is among its counts, as "rewards"."""

    inner: Game

    @property
    def game(self) -> Game:
        return self.inner

    def reset_env(self, key: jax.Array, params: Any) -> tuple[Turn, Any]:
        obs, state = self.game.reset_env(key, params)
        return self._turn(obs, state, params), state

    def step_env(self, key: jax.Array, state: Any, action: Any, params: Any) -> Any:
        obs, state, reward, terminated, info = self.game.step_env(key, state, action, params)
        counts = {**info.get("counts", {}), "rewards": jnp.asarray(info["rewards"])}
        return self._turn(obs, state, params), state, reward, terminated, {"counts": counts}

    def _turn(self, obs: Any, state: Any, params: Any) -> Turn:
        player = jnp.asarray(self.game.player(state, params), jnp.int32)
        return Turn(obs, player, jnp.asarray(self.game.scripted(state, params), bool))


class Lineup(Actor):
    """Who plays each seat of a `Table`, by role. None of them may have a memory.

    In the first lanes, `present` has only the seat `own_seat` `[P]` and `past` has the others. In
    all further lanes it has every seat.
    """

    present: dict[str, Any]
    past: dict[str, Any]
    own_seat: jax.Array
    params: Any
    game: Game = struct.field(pytree_node=False)

    def noise(self, key: jax.Array, shape: tuple[int, ...]) -> dict[str, Any]:
        # Only one of them decides in each lane, so they can share their random numbers.
        return {role: actor.noise(key, shape) for role, actor in self.present.items()}

    def moved_by_present(self, player: jax.Array) -> jax.Array:
        """bool `[..., N]`, from the seat to move in every lane."""
        mixed = len(self.own_seat)
        own = player[..., :mixed] == self.own_seat
        return jnp.concatenate([own, jnp.ones_like(player[..., mixed:], bool)], axis=-1)

    def decide(self, carry: Any, obs: Any, mask: jax.Array | None, noise: Any) -> Decision:
        action, log_prob = self._choose(self.present, obs, mask, noise)
        if mixed := len(self.own_seat):
            theirs = self._choose(self.past, *trees.take((obs, mask, noise), slice(mixed)))[0]
            own = obs.player[:mixed] == self.own_seat
            action = action.at[:mixed].set(jnp.where(own, action[:mixed], theirs))
        return carry, action, log_prob

    def _choose(self, actors: dict[str, Any], turn: Turn, mask: Any, noise: Any) -> Any:
        choice = None
        for role, actor in actors.items():
            view = self.game.view(role, turn.obs, mask, self.params)
            own = actor.decide(None, *view, noise[role])[1:]
            moves = jnp.asarray(np.array(self.game.seats) == role)[turn.player]
            choice = own if choice is None else trees.select(moves, own, choice)
        return choice
