"""Trictrac as a two-player environment, or as a one-player one against a baseline."""

import dataclasses
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import spaces
from pydantic import Field

from jaxrl.core import trees
from jaxrl.core.errors import UserError
from jaxrl.env.against import against
from jaxrl.env.base import Environment, Split
from jaxrl.env.game import Game
from jaxrl.policies.actor import Actor

from . import observations, turns
from .baselines import FIRST, GREEDY
from .plays import ACTIONS
from .turns import POINTS_PER_HOLE, Position, Turn

NOBODY = -1
MAX_STEPS = 1000
Baseline = Literal["greedy", "first", "random"]
RIVALS: tuple[Baseline, ...] = "greedy", "random"


class Rewards(struct.PyTreeNode):
    """What a seat gets, and the other loses: for the game, a rolled point and a hole of lead."""

    win: float = 1.0
    point: float = 0.0
    lead: float = 0.0


# Each leaves the winner with the higher return, which is how the library tells who won.
SHAPINGS = {
    "none": Rewards(),
    "points": Rewards(win=100.0, point=0.1),
    "lead": Rewards(lead=0.25),
}


class Params(struct.PyTreeNode):
    rewards: Rewards = SHAPINGS["none"]
    max_steps_in_episode: int = MAX_STEPS


class State(struct.PyTreeNode):
    """`winner` is a seat, or NOBODY while the game goes on. `time` counts both seats' decisions."""

    turn: Turn
    winner: jax.Array
    time: jax.Array


@dataclasses.dataclass(frozen=True)
class Trictrac(Game):
    """One step is one play, or going, followed by the next roll.

    An illegal action forfeits the game, and leaves the board and the scores as they were.
    """

    rival_names: tuple[str, ...] = RIVALS

    @property
    def name(self) -> str:
        return "trictrac"

    @property
    def default_params(self) -> Params:
        return Params()

    @property
    def num_actions(self) -> int:
        return ACTIONS

    def action_space(self, params: Any = None) -> spaces.Discrete:
        return spaces.Discrete(ACTIONS)

    def observation_space(self, params: Any = None) -> spaces.Box:
        return spaces.Box(
            -observations.BOUND, observations.BOUND, (observations.SIZE,), jnp.float32
        )

    def player(self, state: State, params: Any = None) -> jax.Array:
        return state.turn.position.player

    def action_mask(self, state: State, params: Any = None) -> jax.Array:
        return state.turn.mask

    def get_obs(self, state: State, params: Any = None, key: Any = None) -> jax.Array:
        return observations.observe(state.turn)

    def is_terminated(self, state: State, params: Any = None) -> jax.Array:
        return state.winner != NOBODY

    def baselines(self, params: Any = None) -> dict[str, Actor]:
        return {"first": FIRST, "greedy": GREEDY, "teacher": GREEDY}

    def rivals(self, params: Any = None) -> tuple[str, ...]:
        return self.rival_names

    def split(self, params: Params, name: Split) -> Params:
        """Shaping is for training. Scores are always 1 for a win and -1 for a loss."""
        return params if name == "train" else params.replace(rewards=SHAPINGS["none"])

    def reset_env(self, key: jax.Array, params: Params) -> tuple[jax.Array, State]:
        state = State(turns.first_turn(turns.throw(key)), jnp.int32(NOBODY), jnp.int32(0))
        return self.get_obs(state), state

    def step_env(self, key: jax.Array, state: State, action: Any, params: Params) -> Any:
        action, mover = jnp.asarray(action, jnp.int32), self.player(state)
        playing, legal = ~self.is_terminated(state), state.turn.allows(action)
        turn = trees.select(playing & legal, _next_turn(key, state.turn, action), state.turn)
        winner = jnp.where(turn.position.over, turn.position.leader, NOBODY)
        winner = jnp.where(playing, jnp.where(legal, winner, 1 - mover), state.winner)
        after = State(turn, winner, state.time + 1)

        # A forfeit also gives back the lead, so that the loser's return is the lower one.
        lead = _lead(turn.position) * legal - _lead(state.turn.position)
        points = (turn.scored - turn.owed) * _sign(turn.position.player) * legal
        won = _sign(winner) * (winner != NOBODY)
        rewards = params.rewards
        to_first_seat = playing * (rewards.win * won + rewards.point * points + rewards.lead * lead)
        info = {"rewards": to_first_seat * np.array([1, -1], np.float32)}
        reward = to_first_seat * _sign(mover)
        return self.get_obs(after), after, reward, self.is_terminated(after), info


def _next_turn(key: jax.Array, turn: Turn, action: jax.Array) -> Turn:
    """If the points owed to the opponent end the game, nobody rolls again."""
    position = turns.finish(turn, action)
    rolled = turns.begin(position, turns.throw(key))
    nothing = jnp.int32(0)
    ended = rolled.replace(position=position, may_go=jnp.bool_(False), scored=nothing, owed=nothing)
    return trees.select(position.over, ended, rolled)


def _sign(seat: jax.Array) -> jax.Array:
    return 1 - 2 * seat


def _lead(position: Position) -> jax.Array:
    """How far the first seat is ahead, in holes."""
    holes = position.mover.holes - position.opponent.holes
    points = position.mover.points - position.opponent.points
    return _sign(position.player) * (holes + points / POINTS_PER_HOLE)


def make(
    *,
    opponent: str | None = None,
    seat: int | None = None,
    rivals: Annotated[tuple[Baseline, ...], Field(min_length=1)] = RIVALS,
    shaping: Literal["none", "points", "lead"] = "none",
    max_steps_in_episode: Annotated[int, Field(gt=0, le=1_000_000)] = MAX_STEPS,
) -> tuple[Environment, Any]:
    """Trictrac by the rule book, to 12 holes, for two players or against a baseline.

    Args:
        opponent: "random", "first" or "greedy" to play the other seat inside `step`.
        seat: The seat to keep against an opponent; 0 starts. By default both take turns.
        rivals: With no opponent, the baselines that a run reports a win rate against. It clones,
            validates and runs plain PPO against the first.
        shaping: The training reward. "points" is 0.1 a point and 100 for the game. "lead" is 0.25
            for each hole of lead gained and 1 for the game.
        max_steps_in_episode: The decisions, of both seats, after which a game is cut off.
    """
    game, params = Trictrac(tuple(rivals)), Params(SHAPINGS[shaping], max_steps_in_episode)
    if opponent is not None:
        return against(game, params, opponent, seat=seat)
    if seat is not None:
        raise UserError("'env.seat' is for play against a baseline. Name an env.opponent too.")
    return game, params
