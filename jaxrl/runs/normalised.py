"""Scores on D4RL's scale, where a random policy has 0 and an expert 100."""

import dataclasses

from jaxrl.evaluation.simulated import Scores
from jaxrl.runs.environments import recorded_name
from jaxrl.runs.problem import Problem

METRIC = "normalised_score"


@dataclasses.dataclass(frozen=True)
class Reference:
    """Two returns. They are `indicative` unless they were measured in this very environment."""

    random: float
    expert: float
    indicative: bool

    def scores(self, played: Scores) -> Scores:
        return {METRIC: 100 * (played["return"] - self.random) / (self.expert - self.random)}


def reference(problem: Problem) -> Reference | None:
    """The dataset's own pair, or else the one published for the task's older versions."""
    published = problem.host and problem.host.reference_returns
    if problem.dataset is not None:
        data = problem.dataset.train
        if (own := data.env.reference_returns) and own[0] < own[1]:
            # A file may simply repeat the published pair.
            elsewhere = recorded_name(data) != problem.env_name or own == published
            return Reference(*own, indicative=elsewhere)
    return Reference(*published, indicative=True) if published else None
