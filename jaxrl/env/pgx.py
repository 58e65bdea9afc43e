"""Pgx's board games (Koyamada et al., 2023) as Games, named "pgx:tic_tac_toe" and so on."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import spaces

from jaxrl.core.errors import UserError, suggest
from jaxrl.core.imports import extra
from jaxrl.env.game import Game

PREFIX = "pgx:"


class PgxParams(struct.PyTreeNode):
    max_steps_in_episode: int = 10_000


class PgxState(struct.PyTreeNode):
    board: Any
    time: jax.Array


@dataclasses.dataclass(frozen=True)
class PgxGame(Game):
    """Seats are Pgx's player ids, of which it draws the one to start."""

    inner: Any

    @property
    def seats(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("player",) * self.inner.num_players

    @property
    def name(self) -> str:
        return PREFIX + self.inner.id

    @property
    def default_params(self) -> PgxParams:
        return PgxParams()

    def action_space(self, params: PgxParams) -> spaces.Discrete:
        return spaces.Discrete(self._shapes.legal_action_mask.shape[0])

    def observation_space(self, params: PgxParams) -> spaces.Box:
        obs = self._shapes.observation
        return spaces.Box(-jnp.inf, jnp.inf, obs.shape, obs.dtype)

    @functools.cached_property
    def _shapes(self) -> Any:
        return jax.eval_shape(lambda: self.inner.init(jax.random.key(0)))

    def player(self, state: PgxState, params: PgxParams) -> jax.Array:
        return state.board.current_player

    def action_mask(self, state: PgxState, params: PgxParams) -> jax.Array:
        return state.board.legal_action_mask

    def is_truncated(self, state: PgxState, params: PgxParams) -> jax.Array:
        return state.board.truncated | (state.time >= params.max_steps_in_episode)

    def reset_env(self, key: jax.Array, params: PgxParams) -> tuple[jax.Array, PgxState]:
        board = self.inner.init(key)
        return board.observation, PgxState(board, jnp.int32(0))

    def step_env(self, key: jax.Array, state: PgxState, action: Any, params: PgxParams) -> Any:
        board = self.inner.step(state.board, action, key)
        reward, info = board.rewards[state.board.current_player], {"rewards": board.rewards}
        return board.observation, PgxState(board, state.time + 1), reward, board.terminated, info


@functools.cache
def make(name: str) -> PgxGame:
    pgx = extra("pgx", "pgx")
    known = [game for game in pgx.available_envs() if not game.startswith(("minatar", "2048"))]
    if (game := name.removeprefix(PREFIX)) not in known:
        raise UserError(f"Pgx has no game '{game}' for several players. {suggest(game, known)}")
    return PgxGame(pgx.make(game))
