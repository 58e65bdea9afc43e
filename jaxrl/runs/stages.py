"""The stages that a recipe can name. A new learner is one module and one entry here."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from jaxrl.core.errors import UserError
from jaxrl.core.keys import Stream, key_for
from jaxrl.core.settings import Settings
from jaxrl.learners.base import Learner
from jaxrl.learners.bc import BC, BCSettings
from jaxrl.learners.dqn import DQN, DQNSettings
from jaxrl.learners.off_policy import OffPolicy, OffPolicySettings
from jaxrl.learners.ppo import PPO, PPOSettings
from jaxrl.learners.sac import SAC, SACSettings
from jaxrl.learners.teacher import demonstrations
from jaxrl.runs.problem import Problem


@dataclasses.dataclass(frozen=True)
class Stage:
    """How to make a learner from its table of the recipe.

    Attributes:
        selects_itself: The learner keeps its own best policy, so the runner need not look for one.
    """

    settings: type[Settings]
    build: Callable[[Problem, Any], Learner]
    selects_itself: bool = False


def _bc(problem: Problem, settings: BCSettings) -> BC:
    env, params, steps = problem.env, problem.params, settings.teacher_steps
    if (teacher := problem.baselines.get("teacher")) is None:
        raise UserError(f"{env.name} has no teacher to clone. Remove \"bc\" from 'stages'.")
    held_out = env.split(params, "validation")
    return BC(
        settings,
        demonstrations(env, params, teacher, key_for(Stream.TEACHER), steps),
        demonstrations(env, held_out, teacher, key_for(Stream.HELD_OUT_TEACHER), -(-steps // 8)),
    )


def _ppo(problem: Problem, settings: PPOSettings) -> PPO:
    return PPO.create(problem.env, problem.params, settings)


def _off_policy(kind: type[OffPolicy], problem: Problem, settings: OffPolicySettings) -> OffPolicy:
    return kind.create(problem.env, problem.params, settings)


STAGES = {
    "bc": Stage(BCSettings, _bc, selects_itself=True),
    "ppo": Stage(PPOSettings, _ppo),
    "dqn": Stage(DQNSettings, functools.partial(_off_policy, DQN)),
    "sac": Stage(SACSettings, functools.partial(_off_policy, SAC)),
}
