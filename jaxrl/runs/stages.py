"""The stages that a recipe can name. A new learner is one module and one entry here."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from jaxrl.core import trees
from jaxrl.core.errors import UserError
from jaxrl.core.keys import Stream, key_for
from jaxrl.core.settings import Settings
from jaxrl.learners.base import Learner
from jaxrl.learners.bc import BC, BCSettings, Examples
from jaxrl.learners.dqn import DQN, DQNSettings
from jaxrl.learners.off_policy import OffPolicy
from jaxrl.learners.off_policy_settings import OffPolicySettings
from jaxrl.learners.ppo import PPO, PPOSettings
from jaxrl.learners.sac import SAC, SACSettings
from jaxrl.learners.teacher import demonstrations
from jaxrl.runs.problem import Problem


@dataclasses.dataclass(frozen=True)
class Stage:
    """How to make a learner from its table of the recipe.

    Attributes:
        selects_itself: The learner keeps its own best policy, so the runner need not look for one.
        final: No other learner can go on from a policy with its head.
    """

    settings: type[Settings]
    build: Callable[[Problem, Any], Learner]
    selects_itself: bool = False
    final: bool = False
    reads_dataset: bool = True


def _bc(problem: Problem, settings: BCSettings) -> BC:
    if (data := problem.dataset) is not None:
        return BC(settings, *(Examples.of(part.transitions) for part in data[:2]))
    env, params, steps = problem.env, problem.params, settings.teacher_steps
    if (teacher := problem.baselines.get("teacher")) is None:
        raise UserError(f'{env.name} has no teacher to clone. Set dataset.path, or leave out "bc".')
    held_out = env.split(params, "validation")
    return BC(
        settings,
        demonstrations(env, params, teacher, key_for(Stream.TEACHER), steps),
        demonstrations(env, held_out, teacher, key_for(Stream.HELD_OUT_TEACHER), -(-steps // 8)),
    )


def _ppo(problem: Problem, settings: PPOSettings) -> PPO:
    return PPO.create(problem.env, problem.params, settings)


def _off_policy(kind: type[OffPolicy], problem: Problem, settings: OffPolicySettings) -> OffPolicy:
    prefill = None
    if (dataset := problem.dataset) is not None:
        train = dataset.train
        if train.one_step and problem.params.max_steps_in_episode > 1:
            raise UserError(
                f"Each row of {train.source.path} is a decision with no future, which would teach "
                f"wrong values for {problem.env.name}. Name dataset.episode or dataset.terminated."
            )
        prefill = trees.take(train.transitions, train.has_next & train.has_reward)
    return kind.create(problem.env, problem.params, settings, prefill)


STAGES = {
    "bc": Stage(BCSettings, _bc, selects_itself=True),
    "ppo": Stage(PPOSettings, _ppo, reads_dataset=False),
    "dqn": Stage(DQNSettings, functools.partial(_off_policy, DQN), final=True),
    "sac": Stage(SACSettings, functools.partial(_off_policy, SAC), final=True),
}


def check_order(names: Sequence[str]) -> None:
    """Refuse a stage that cannot start from the one before it."""
    for earlier, later in itertools.pairwise(names):
        if STAGES[earlier].final:
            raise UserError(
                f'\'stages\' has "{later}" after "{earlier}", whose policy it cannot go on from. '
                f'Put "{earlier}" last, or train the two in separate runs.'
            )
