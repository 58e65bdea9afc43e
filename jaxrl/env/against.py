"""A game as a one-player environment, with the other seats played inside its step."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import spaces

from jaxrl.core import trees
from jaxrl.core.errors import UserError, suggest
from jaxrl.env.base import Environment, Numbers, Split
from jaxrl.env.game import Game
from jaxrl.policies.actor import Actor


class AgainstParams(struct.PyTreeNode):
    """The game's own params, and an actor for each role that has other seats."""

    game: Any
    opponents: dict[str, Actor]

    @property
    def max_steps_in_episode(self) -> int:
        return self.game.max_steps_in_episode


class AgainstState(struct.PyTreeNode):
    """`reward` and `counts` have built up since the learner last heard of them."""

    game: Any
    obs: Any
    seat: jax.Array
    carries: dict[int, Any]
    returns: jax.Array
    reward: jax.Array
    counts: dict[str, jax.Array]
    over: jax.Array


def against(
    game: Game,
    params: Any,
    opponent: str | Actor | Mapping[str, str | Actor],
    *,
    role: str | None = None,
    seat: int | None = None,
) -> tuple["Against", AgainstParams]:
    """`(env, params)` for playing one seat of a game.

    Args:
        game: The game.
        params: Its params.
        opponent: An actor or a baseline's name for the other seats, or one for each of their roles.
        role: The learner's role, by default the first. Its seats take turns over the episodes.
        seat: One seat for the learner to keep instead.
    """
    if seat is not None and not 0 <= seat < len(game.seats):
        raise UserError(f"{game.name} has seats 0 to {len(game.seats) - 1}, not {seat}.")
    role = game.seats[seat] if seat is not None else role or game.seats[0]
    if role not in game.roles:
        raise UserError(f"{game.name} has no role '{role}'. {suggest(role, game.roles)}")
    own = [number for number, name in enumerate(game.seats) if name == role]
    env = Against(game, tuple(own) if seat is None else (seat,))

    def actor(other: str) -> Actor:
        chosen = opponent[other] if isinstance(opponent, Mapping) else opponent
        if not isinstance(chosen, str):
            return chosen
        if chosen not in (known := game.actors(other, params)):
            raise UserError(f"{game.name} has no opponent '{chosen}'. {suggest(chosen, known)}")
        return known[chosen]

    return env, AgainstParams(params, {other: actor(other) for other in env.other_roles})


@dataclasses.dataclass(frozen=True)
class Against(Environment):
    """One step is the learner's move, and all that follows until it has to decide again.

    A game that ends before the learner's first decision lasts one step, with only action 0 legal.
    The seat with the highest return wins, unless the game is cut off at its time limit.
    """

    game: Game
    own_seats: tuple[int, ...]

    @property
    def name(self) -> str:
        return self.game.name

    @property
    def role(self) -> str:
        return self.game.seats[self.own_seats[0]]

    @property
    def other_seats(self) -> list[int]:
        """Those that an opponent has in some episodes."""
        return [seat for seat in range(len(self.game.seats)) if (seat,) != self.own_seats]

    @property
    def other_roles(self) -> list[str]:
        return list(dict.fromkeys(self.game.seats[seat] for seat in self.other_seats))

    @property
    def default_params(self) -> AgainstParams:
        params = self.game.default_params
        random = {role: self.game.actors(role, params)["random"] for role in self.other_roles}
        return AgainstParams(params, random)

    @property
    def num_actions(self) -> int:
        return self.action_space(self.default_params).n

    def action_space(self, params: AgainstParams) -> spaces.Discrete:
        return spaces.Discrete(self.game.role_actions(self.role, params.game))

    def observation_space(self, params: AgainstParams) -> Any:
        space = self.game.observation_space(params.game)
        return space if len(self.game.roles) == 1 else space.spaces[self.role]

    def action_mask(self, state: AgainstState, params: AgainstParams) -> jax.Array | None:
        mask = self._view(self.role, state, params)[1]
        return None if mask is None else jnp.where(state.over, jnp.arange(len(mask)) == 0, mask)

    def baselines(self, params: AgainstParams) -> dict[str, Actor]:
        return self.game.role_baselines(self.role, params.game)

    def metrics(self, totals: Numbers) -> dict[str, Any]:
        rates = {"wins": "win_rate", "losses": "loss_rate"}
        own = self.game.metrics({name: totals[name] for name in totals if name not in rates})
        return {rate: totals[name] for name, rate in rates.items() if name in totals} | own

    def limits(self, params: AgainstParams) -> dict[str, float]:
        return self.game.limits(params.game) if self.role == self.game.seats[0] else {}

    def split(self, params: AgainstParams, name: Split) -> AgainstParams:
        return params.replace(game=self.game.split(params.game, name))

    def num_instances(self, params: AgainstParams) -> int | None:
        instances = self.game.num_instances(params.game)
        return instances and instances * len(self.own_seats)

    def carry_over(self, ended: AgainstState, fresh: AgainstState) -> AgainstState:
        return fresh.replace(game=self.game.carry_over(ended.game, fresh.game))

    def is_truncated(self, state: AgainstState, params: AgainstParams) -> jax.Array:
        return self.game.is_truncated(state.game, params.game)

    def is_terminated(self, state: AgainstState, params: AgainstParams) -> jax.Array:
        return state.over

    def reset_env(self, key: jax.Array, params: AgainstParams) -> tuple[Any, AgainstState]:
        seat_key, reset_key, key = jax.random.split(key, 3)
        turn = jax.random.randint(seat_key, (), 0, len(self.own_seats))
        return self._begin(key, self.game.reset_env(reset_key, params.game), turn, params)

    def reset_instance(self, key: jax.Array, index: jax.Array, params: AgainstParams) -> Any:
        reset_key, key = jax.random.split(key)
        instance, turn = jnp.divmod(index, len(self.own_seats))
        start = self.game.reset_instance(reset_key, instance, params.game)
        return self._begin(key, start, turn, params)

    def step_env(self, key: jax.Array, state: AgainstState, action: Any, params: Any) -> Any:
        state = self._play_on(key, state, params, jnp.asarray(action, jnp.int32))
        own = state.returns[state.seat]
        others = jnp.where(jnp.arange(len(state.returns)) == state.seat, -jnp.inf, state.returns)
        result = {"wins": own > others.max(), "losses": own < others.max()}
        counts = state.counts | {name: state.over & flag for name, flag in result.items()}
        told = state.replace(
            reward=jnp.zeros_like(state.reward), counts=jax.tree.map(jnp.zeros_like, state.counts)
        )
        obs = self._view(self.role, state, params)[0]
        return obs, told, state.reward, state.over, {"counts": counts}

    def _view(self, role: str, state: AgainstState, params: AgainstParams) -> tuple[Any, Any]:
        mask = self.game.action_mask(state.game, params.game)
        return self.game.view(role, state.obs, mask, params.game)

    def _begin(self, key: jax.Array, start: Any, turn: jax.Array, params: AgainstParams) -> Any:
        game = self.game
        obs, inner = game.steady(start, params.game)
        info = jax.eval_shape(game.advance, key, inner, jnp.int32(0), params.game).info
        state = AgainstState(
            game=inner,
            obs=obs,
            seat=jnp.array(self.own_seats, jnp.int32)[turn],
            carries={s: params.opponents[game.seats[s]].initial_carry(1) for s in self.other_seats},
            returns=jnp.zeros(len(game.seats)),
            reward=jnp.float32(0),
            counts={name: jnp.zeros(c.shape) for name, c in info.get("counts", {}).items()},
            over=jnp.bool_(False),
        )
        state = self._play_on(key, state, params, None)
        return self._view(self.role, state, params)[0], state

    def _play_on(
        self, key: jax.Array, state: AgainstState, params: AgainstParams, action: jax.Array | None
    ) -> AgainstState:
        """Play the learner's `action`, if any, and go on until it has to decide again.

        One loop holds both kinds of move, so that the game's step is compiled once.
        """

        def goes_on(loop: tuple[jax.Array, AgainstState]) -> jax.Array:
            moves, state = loop
            theirs = self.game.player(state.game, params.game) != state.seat
            due = theirs | self.game.scripted(state.game, params.game)
            due |= (moves == 0) & (action is not None)
            stopped = state.over | self.is_truncated(state, params)
            return due & ~stopped & (moves <= params.max_steps_in_episode)

        def move(loop: tuple[jax.Array, AgainstState]) -> tuple[jax.Array, AgainstState]:
            moves, state = loop
            choice_key, step_key = jax.random.split(jax.random.fold_in(key, moves))
            state, choice = self._opponents_choice(choice_key, state, params)
            choice = choice if action is None else jnp.where(moves == 0, action, choice)
            outcome = self.game.advance(step_key, state.game, choice, params.game)
            rewards = jnp.asarray(outcome.info["rewards"], jnp.float32)
            return moves + 1, state.replace(
                game=outcome.state,
                obs=trees.cast_like(outcome.obs, state.obs),
                returns=state.returns + rewards,
                reward=state.reward + rewards[state.seat],
                counts=jax.tree.map(jnp.add, state.counts, outcome.info.get("counts", {})),
                over=outcome.terminated,
            )

        return jax.lax.while_loop(goes_on, move, (jnp.int32(0), state))[1]

    def _opponents_choice(
        self, key: jax.Array, state: AgainstState, params: AgainstParams
    ) -> tuple[AgainstState, jax.Array]:
        player = self.game.player(state.game, params.game)
        carries, choice = dict(state.carries), jnp.int32(0)
        for role, actor in params.opponents.items():
            seats = [seat for seat in self.other_seats if self.game.seats[seat] == role]
            carry = carries[seats[0]]
            for seat in seats[1:]:
                carry = trees.select(player == seat, carries[seat], carry)
            obs, mask = jax.tree.map(lambda leaf: leaf[None], self._view(role, state, params))
            carry, action, _ = actor.step(carry, obs, mask, key)
            for seat in seats:
                carries[seat] = trees.select(player == seat, carry, carries[seat])
                choice = jnp.where(player == seat, action[0], choice)
        return state.replace(carries=carries), choice.astype(jnp.int32)
