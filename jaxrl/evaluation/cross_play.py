"""Every player of a game against every other, and ratings from the results."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxrl.env.against import against
from jaxrl.env.episodes import play
from jaxrl.env.game import Game
from jaxrl.evaluation.intervals import student_t
from jaxrl.policies.actor import Actor

# Elo's scale, on which a gap of 400 is odds of 10 to 1.
POINTS_PER_LOGIT = 400 / math.log(10)


def table(
    game: Game,
    params: Any,
    players: Mapping[str, Actor],
    opponents: Mapping[str, Mapping[str, Actor]],
    key: jax.Array,
    episodes: int,
) -> dict[str, Any]:
    """The first role's `players` against `opponents`, which have an actor for each other role.

    Returns:
        "score" (a win is 1, a draw a half) and "return" as `[player][opponent]` intervals, and
        "ratings" by role and name. In a game of two like seats, one match fills both its cells.
    """
    alike = len(game.roles) == 1
    score: dict[str, dict[str, Any]] = {name: {} for name in players}
    returns: dict[str, dict[str, Any]] = {name: {} for name in players}
    matches = []
    for name, player in players.items():
        for other, lineup in opponents.items():
            if alike and len(game.seats) == 2 and (other in score[name] or other == name):
                continue
            env, seated = against(game, params, {r: a.greedy() for r, a in lineup.items()})
            totals = play(env, seated, player.greedy(), key, episodes)
            points = (1 + totals["wins"] - totals["losses"]) / 2
            score[name][other] = student_t(points)._asdict()
            returns[name][other] = student_t(totals["return"])._asdict()
            if alike and len(game.seats) == 2:
                score[other][name] = student_t(1 - points)._asdict()
            sides = (game.roles[0], name), (" and ".join(lineup), other)
            matches.append((*sides, points.sum(), len(points)))
    rated: dict[str, dict[str, float]] = {}
    for (role, name), rating in ratings(matches).items():
        rated.setdefault(role, {})[name] = rating
    return {"episodes": matches[0][3], "score": score, "return": returns, "ratings": rated}


def ratings(matches: list[tuple[Any, Any, float, int]]) -> dict[Any, float]:
    """Bradley and Terry's fit to `(player, opponent, points, games)`, with the first player at 0.

    Each match counts one more game, drawn, so that a player who never loses has a finite rating.
    """
    names = list(dict.fromkeys(name for match in matches for name in match[:2]))
    design = np.zeros((len(matches), len(names)))
    for row, (player, opponent, _, _) in enumerate(matches):
        design[row, names.index(player)] += 1
        design[row, names.index(opponent)] -= 1
    points, games = (np.array([match[2:] for match in matches]) + np.array([0.5, 1])).T
    design, strength = design[:, 1:], np.zeros(len(names) - 1)
    for _ in range(50):  # Newton's method, which needs about ten steps.
        chance = 1 / (1 + np.exp(-design @ strength))
        curvature = design.T * (games * chance * (1 - chance)) @ design
        step = np.linalg.solve(curvature, design.T @ (points - games * chance))
        strength += step / max(1, np.abs(step).max())
    return dict(zip(names, [0.0, *(strength * POINTS_PER_LOGIT).tolist()], strict=True))
