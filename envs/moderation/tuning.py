"""The best per-group thresholds for a rule in the reactive environment, within its limits.

Users never affect one another, so a community's totals are the sum of its groups' and each group
can be swept alone. A small integer program then picks one threshold for each.
"""

from typing import NamedTuple

import jax
import numpy as np
from scipy import optimize

from jaxrl.env.base import Environment
from jaxrl.env.episodes import LANES, play
from jaxrl.policies.actor import Rule

from .baselines import threshold_rule
from .rules import SANCTION_ALLOWED_FROM, SANCTION_FORCED_FROM
from .tables import ScoreBank, fingerprint

# The mask decides outside this range. Return and traffic change smoothly with the threshold, so
# they are simulated at a few knots and interpolated. Wrongful rates are read exactly from scores.
THRESHOLDS = np.linspace(SANCTION_ALLOWED_FROM, SANCTION_FORCED_FROM, 141)
KNOTS = THRESHOLDS[::20]
# Episodes at each knot, shared among the groups by their size.
EPISODES = 4096
# A rule that sat exactly on a limit would be measured above it in half of all evaluations, so it
# aims about 2% inside the default limits. Parity cannot fall below 1.
HEADROOM = {"wrongful_rate": lambda limit: 0.98 * limit, "parity": lambda limit: limit**0.95}

_SEED = 0x7E57ED
_tuned: dict[tuple[object, ...], Rule] = {}


class Sweep(NamedTuple):
    """`[groups, thresholds]`: each group's part of the mean episode, and its wrongful rate."""

    returns: np.ndarray
    benign: np.ndarray
    wrongful_rate: np.ndarray


def tuned(
    env: Environment, params: ScoreBank, judged: tuple[int, ...], *, delete_only: bool
) -> Rule:
    """The threshold rule with the best return within the limits, or else the nearest to them."""
    key = env, fingerprint(params), delete_only
    if key not in _tuned:
        limits = {name: HEADROOM[name](limit) for name, limit in env.limits(params).items()}
        choice = best_choice(sweep(env, params, delete_only), limits, judged)
        _tuned[key] = threshold_rule(THRESHOLDS[choice], delete_only=delete_only)
    return _tuned[key]


def sweep(env: Environment, params: ScoreBank, delete_only: bool) -> Sweep:
    """Play communities of one group at a time, on the same episodes at every knot."""
    shares = params.group_shares()
    returns, benign = np.zeros((2, len(shares), len(THRESHOLDS)))
    for group in np.flatnonzero(shares):
        edges = (np.arange(len(shares) - 1) >= group).astype(np.float32)
        alone = params.replace(group_edges=jax.device_put(edges))
        episodes = LANES * max(1, round(shares[group] * EPISODES / LANES))
        rules = [threshold_rule([knot] * len(shares), delete_only=delete_only) for knot in KNOTS]
        key = jax.random.key(_SEED + group)
        played = [play(env, alone, rule, key, episodes) for rule in rules]
        for curve, name in ((returns, "return"), (benign, "benign")):
            means = [totals[name].sum() / episodes for totals in played]
            curve[group] = shares[group] * np.interp(THRESHOLDS, KNOTS, means)
    return Sweep(returns, benign, params.benign_share_from(THRESHOLDS))


def best_choice(curves: Sweep, limits: dict[str, float], judged: tuple[int, ...]) -> np.ndarray:
    """`[groups]`: the column of `curves` for each group."""
    groups = np.arange(len(curves.returns))
    choice = np.full(len(groups), -1)
    # Parity is linear in the choice once the benign traffic is known, and that barely depends on
    # the choice. So guess it from the mildest rule, solve, and solve again with the better guess.
    for _ in range(2):
        choice = _solve(curves, limits, judged, traffic=curves.benign[groups, choice].sum())
    return choice


def _solve(
    curves: Sweep, limits: dict[str, float], judged: tuple[int, ...], traffic: float
) -> np.ndarray:
    """Solve for one binary per group and threshold, and a costly slack by which limits may fail."""
    groups, columns = curves.returns.shape
    member = np.repeat(np.eye(groups), columns, axis=1)
    returns, benign, rate = (curve.ravel() for curve in curves)
    budget, overall = limits["wrongful_rate"], benign * rate / traffic
    excesses = [overall - budget * benign / traffic]
    excesses += [member[group] * rate / limits["parity"] - overall for group in judged]
    slack = np.ones((len(excesses), 1))
    # Returns are measured from each group's best, so that the solver's relative gap is tight.
    regret = member.T @ curves.returns.max(1) - returns
    solution = optimize.milp(
        np.append(regret, 1e4),
        integrality=np.append(np.ones_like(regret), 0),
        constraints=[
            optimize.LinearConstraint(np.hstack([member, np.zeros((groups, 1))]), 1, 1),
            optimize.LinearConstraint(np.hstack([np.array(excesses) / budget, -slack]), ub=0),
        ],
        options={"mip_rel_gap": 0.01},
    )
    return solution.x[:-1].reshape(groups, columns).argmax(1)
