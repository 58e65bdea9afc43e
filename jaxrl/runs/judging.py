"""Validation and test scores of a run's policies."""

from collections.abc import Mapping
from typing import Any

from jaxrl.core.keys import Stream, key_for
from jaxrl.evaluation import simulated
from jaxrl.evaluation.comparison import compare
from jaxrl.policies.policy import Policy
from jaxrl.runs.checkpoints import FORMAT
from jaxrl.runs.problem import Problem
from jaxrl.runs.recipe import EvaluationSettings
from jaxrl.runs.saved import StageResult


def check_names(problem: Problem, settings: EvaluationSettings) -> None:
    """Refuse an unknown metric now, not after training."""
    named = {
        "'evaluation.select_by'": [settings.select_by],
        "'evaluation.show'": settings.show,
        f"{problem.env.name}.limits": problem.env.limits(problem.params),
    }
    for where, names in named.items():
        for name in set(names) - {"return"}:
            simulated.check_metric(name, problem.metric_names, where)


def validation_merit(
    problem: Problem, settings: EvaluationSettings, policy: Policy
) -> tuple[float, ...]:
    """Every candidate of every seed plays the same validation episodes."""
    env, params = problem.env, problem.env.split(problem.params, "validation")
    key = key_for(Stream.VALIDATION)
    scores = simulated.score(env, params, policy, key, settings.validation_episodes)
    return simulated.merit(scores, settings.select_by, env.limits(params))


def summarise(
    problem: Problem, settings: EvaluationSettings, results: Mapping[str, StageResult]
) -> dict[str, Any]:
    """Play the test episodes, which took no part in fitting or selection."""
    env, params = problem.env, problem.env.split(problem.params, "test")
    seeds = next(iter(results.values())).seeds
    scores: dict[str, list[simulated.Scores]] = {}
    for seed in seeds:
        key = key_for(Stream.TEST, seed)
        trained = {stage: result.policy(seed) for stage, result in results.items()}
        for name, actor in {**problem.baselines, **trained}.items():
            played = simulated.score(env, params, actor, key, settings.episodes)
            scores.setdefault(name, []).append(played)
    return {
        "format": FORMAT,
        "env": env.name,
        "seeds": seeds,
        "stages": {
            stage: {**result.report, "best_seed": result.best_seed}
            for stage, result in results.items()
        },
        **compare(scores, list(results), env.limits(params)),
        "shown": list(settings.show),
    }
