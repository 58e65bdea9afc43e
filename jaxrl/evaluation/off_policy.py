"""What a policy would have earned, judged from another policy's log."""

import math
from typing import Any, Literal

import jax
import numpy as np

from jaxrl.core.actions import ActionSpec, Discrete
from jaxrl.core.errors import UserError
from jaxrl.core.transitions import Transitions
from jaxrl.data.dataset import Dataset
from jaxrl.evaluation import off_policy_models as value_models
from jaxrl.evaluation import off_policy_targets as targets
from jaxrl.evaluation import off_policy_verdict as verdicts
from jaxrl.evaluation.intervals import Interval
from jaxrl.evaluation.off_policy_bootstrap import Bootstrap, rare_outcome_margins, widen
from jaxrl.evaluation.off_policy_estimators import Decisions, make_up_for_unfinished
from jaxrl.policies.policy import Policy

FORMAT = 1
# The name that each estimator goes by in a report. The last that a log allows is recommended.
ONE_STEP = {"direct": "dm", "ips": "ips", "snips": "snips", "dr": "dr"}
SEQUENTIAL = {
    "direct": "fqe",
    "ips": "ips",
    "snips": "snips",
    "dr": "sequential_dr",
    "weighted_dr": "weighted_dr",
}


def estimate_policy(
    data: Dataset,
    policy: Policy | Literal["uniform"] | np.ndarray,
    *,
    stochastic: bool | None = None,
    gamma: float = 1.0,
    models: bool = True,
    seed: int = 0,
) -> dict[str, Any]:
    """Compare a policy with the one that logged `data`. The report is plain JSON data.

    Args:
        data: Episodes that the policy was neither fitted nor selected on. Those with a blank
            reward are left out.
        policy: A Policy; "uniform" over the legal actions; or, for the rows of `data`, the
            probability of the logged action `[N]` or of every action `[N, actions]`.
        stochastic: Whether a Policy samples its actions. By default it is greedy, as deployed,
            unless actions are continuous and have densities: only a sample can be weighted then.
        gamma: The discount of an episode's later rewards.
        models: Fit the models that the direct and doubly robust estimators need.
        seed: Fixes the folds and the bootstrap.
    """
    notes = []
    known = ~np.isnan(data.returns) if not data.has_reward.all() else None
    if known is not None:
        if not known.any():
            raise data.error(
                int(data.has_reward.argmin()),
                "the reward is blank, and no episode has all of its rewards. Name the reward "
                "column, or wait for the outcomes.",
            )
        notes.append(f"Left out for a reward that is still blank: {count(data, ~known)}.")
        policy = policy[known[data.episode]] if isinstance(policy, np.ndarray) else policy
        data = data.select(known)
    steps = data.transitions
    if data.propensity is not None:
        data.require(
            ~np.isnan(data.propensity),
            "the propensity is blank, though other rows have one. Fill it in, remove the "
            'episode, or name "" as the propensity column for a model-based estimate.',
        )
        steps = steps.replace(log_prob=np.log(data.propensity))

    if isinstance(policy, Policy):
        data.check_fits(policy.spec.observations, policy.spec.actions, "the policy")
        if policy.spec.masked and steps.mask is None:
            raise UserError(
                f"The policy was trained with action masks, but {data.source.path} does not say "
                "which actions were legal. Name its mask column."
            )
        if stochastic is None:
            stochastic = steps.log_prob is not None and not isinstance(data.actions, Discrete)
        form = "stochastic" if stochastic else "greedy"
        target = targets.saved(policy.replace(explores=stochastic), steps, seed)
    elif isinstance(policy, np.ndarray):
        form, target = "probabilities", targets.given(policy, data)
    elif policy == "uniform":
        form, target = "uniform", targets.uniform(steps, data.actions)
    else:
        raise UserError(f"The policy is {policy!r}. Give a Policy, 'uniform' or an array.")
    unfinished = None if data.complete.all() else ~data.complete[data.starts]
    report = estimate_steps(
        steps, data.actions, target, unfinished=unfinished, gamma=gamma, models=models, seed=seed
    )
    return report | {"policy": {"form": form}, "notes": notes + report["notes"]}


def count(data: Dataset, flagged: np.ndarray) -> str:
    """Flags `[episodes]` in words, such as '3 of 20 episodes'."""
    unit = "rows" if data.num_episodes == len(data) else "episodes"
    return f"{np.count_nonzero(flagged):,} of {data.num_episodes:,} {unit}"


def estimate_steps(
    steps: Transitions,
    actions: ActionSpec,
    target: targets.Target,
    *,
    unfinished: np.ndarray | None = None,
    gamma: float = 1.0,
    models: bool = True,
    seed: int = 0,
) -> dict[str, Any]:
    """The report on host arrays `[rows, ...]` with their episodes end to end.

    Args:
        unfinished: bool `[episodes]`, true where the log ended before the episode did.
    """
    if not 0 <= gamma <= 1:
        raise UserError(f"gamma is {gamma}. Give a discount from 0 to 1.")
    if seed < 0:
        raise UserError(f"The bootstrap's seed is {seed}. Give 0 or more.")
    log_ratio, unsupported = targets.log_ratios(target, steps, actions)
    log = Decisions(_bounds(steps), steps.reward, gamma, log_ratio)
    names = ONE_STEP if log.episodes == len(log.reward) else SEQUENTIAL
    model_rng, bootstrap_rng = np.random.default_rng(seed).spawn(2)
    notes: list[str] = []
    if names is SEQUENTIAL:
        log, notes = _settle_ends(log, steps, unfinished)

    margins = {}
    if (obstacle := _why_no_models(log, target, models)) is None:
        assert target.choices is not None
        inputs = value_models.Inputs(
            lambda rows: _states(steps, rows), steps.action, target.choices
        )
        fit = value_models.fit_values(log, inputs, model_rng)
        log, margins["direct"] = fit.log, (fit.margin, fit.margin)
        notes += _notes_on_models(fit, names["direct"])
    elif log_ratio is None:
        lack = "propensities" if steps.log_prob is None else "action that a greedy policy matches"
        raise UserError(
            f"Nothing can be estimated: the log has no {lack}, so it takes a model, but {obstacle}"
        )
    elif models:
        notes.append(f"No model was fitted: {obstacle}")

    bootstrap = Bootstrap(log, bootstrap_rng)
    estimates = {name: bootstrap.interval(name) for name in names if name in bootstrap.means}
    best, logged = list(estimates)[-1], bootstrap.interval("logged")
    cover = None if log_ratio is None else verdicts.overlap(log, unsupported)
    if cover:
        margins[best] = rare_outcome_margins(log, cover.episodes.effective_size)
    estimates |= {name: widen(estimates[name], *margin) for name, margin in margins.items()}
    gain = widen(bootstrap.gain(best), *margins[best])
    if cover:
        verdict = verdicts.judge(gain, cover, logged.mean)
    else:
        verdict = verdicts.unweighted(propensities=steps.log_prob is not None)

    return {
        "format": FORMAT,
        "measure": "reward" if names is ONE_STEP else "return",
        "gamma": gamma,
        "rows": len(log.reward),
        "episodes": log.episodes,
        "logged": _figures(logged),
        "estimates": {names[name]: _figures(found) for name, found in estimates.items()},
        "recommended": names[best],
        "gain": _figures(gain),
        "effective_sample_size": cover and cover.episodes.effective_size,
        "mean_weight": cover and _finite(cover.episodes.mean),
        "unsupported": cover and cover.unsupported,
        "reliable": cover is not None and verdicts.doubt(cover) is None,
        "verdict": verdict.answer,
        "reason": verdict.reason,
        "advice": verdict.advice,
        "notes": notes,
    }


def _bounds(steps: Transitions) -> np.ndarray:
    if not len(steps.reward):
        raise UserError("The log has no rows to estimate from.")
    return np.flatnonzero(np.concatenate([[True], steps.done[:-1], [True]]))


def _states(steps: Transitions, rows: np.ndarray) -> np.ndarray:
    leaves = [leaf[rows].reshape(len(rows), -1) for leaf in jax.tree.leaves(steps.obs) if leaf.size]
    return np.column_stack([np.empty((len(rows), 0)), *leaves])


def _why_no_models(log: Decisions, target: targets.Target, wanted: bool) -> str | None:
    if not wanted:
        return "models are switched off. Switch them on."
    if target.choices is None:
        return "a model needs the target's probability of every action, not only the logged one."
    if log.episodes < 2:
        return "cross-fitting needs two episodes or more."
    return None


def _settle_ends(
    log: Decisions, steps: Transitions, unfinished: np.ndarray | None
) -> tuple[Decisions, list[str]]:
    notes, cut = [], log.episodes - np.count_nonzero(steps.terminated)
    if unfinished is not None and unfinished.any() and not unfinished.all():
        log, cut = make_up_for_unfinished(log, unfinished), cut - np.count_nonzero(unfinished)
        notes.append(
            f"Episodes unfinished when the log ends: {np.count_nonzero(unfinished):,}. In every "
            "figure, the episodes that went on stand in for their missing steps."
        )
    if cut > 0:
        notes.append(
            f"Episodes cut off before a true end: {cut:,}. Every figure counts their rewards up "
            "to the cut and no further."
        )
    return log, notes


def _notes_on_models(fit: value_models.Fit, name: str) -> list[str]:
    notes = [f"{name} trusts a model: its interval covers chance, but not a model that is wrong."]
    if not fit.settled:
        notes.append(f"{name} did not settle: its model was still changing when fitting stopped.")
    return notes


def _finite(number: float) -> float | None:
    """JSON has no infinity or NaN."""
    return float(number) if math.isfinite(number) else None


def _figures(interval: Interval) -> dict[str, float | None]:
    return {name: _finite(number) for name, number in interval._asdict().items()}
