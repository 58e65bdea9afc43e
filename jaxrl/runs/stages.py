"""The stages that a recipe can name. A new learner is one module and one entry here."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jaxrl.core import trees
from jaxrl.core.errors import UserError
from jaxrl.core.keys import Stream, key_for
from jaxrl.core.settings import Settings
from jaxrl.learners.base import Learner
from jaxrl.learners.bc import BC, BCSettings, Examples
from jaxrl.learners.bppo import BPPO, BPPOSettings
from jaxrl.learners.critics import METHODS
from jaxrl.learners.dqn import DQN, DQNSettings
from jaxrl.learners.experience import Experience
from jaxrl.learners.iql import IQL, IQLSettings
from jaxrl.learners.logged_values import CriticsSettings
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
        after: The stage that must come just before it. Its settings are `build`'s third argument.
        offline: It learns from the dataset alone, and so does the stage it comes after.
        scored: It changes the policy, so the results have a row for it.
    """

    settings: type[Settings]
    build: Callable[..., Learner]
    selects_itself: bool = False
    final: bool = False
    reads_dataset: bool = True
    after: str | None = None
    offline: bool = False
    scored: bool = True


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


def _experience(problem: Problem, settings: CriticsSettings) -> list[Experience]:
    assert problem.dataset is not None
    rewards = {"scale": settings.reward_scale, "shift": settings.reward_shift}
    return [Experience.of(part, **rewards) for part in problem.dataset[:2]]


def _critics(problem: Problem, settings: CriticsSettings, _: BCSettings) -> Learner:
    return METHODS[settings.method](settings, *_experience(problem, settings))


def _improver(kind: Any, problem: Problem, settings: Settings, critics: CriticsSettings) -> Learner:
    learner = kind(critics, *_experience(problem, critics), settings)
    if learner.follows_best and not problem.playable:
        raise UserError('bppo.selection = "online" plays episodes. Name an env.name to play in.')
    return learner


_offline = functools.partial(Stage, selects_itself=True, offline=True)

STAGES = {
    "bc": Stage(BCSettings, _bc, selects_itself=True),
    "ppo": Stage(PPOSettings, _ppo, reads_dataset=False),
    "dqn": Stage(DQNSettings, functools.partial(_off_policy, DQN), final=True),
    "sac": Stage(SACSettings, functools.partial(_off_policy, SAC), final=True),
    "critics": _offline(CriticsSettings, _critics, after="bc", scored=False),
    "bppo": _offline(BPPOSettings, functools.partial(_improver, BPPO), after="critics"),
    "iql": _offline(IQLSettings, functools.partial(_improver, IQL), after="critics"),
}


def build(name: str, problem: Problem, settings: Mapping[str, Settings]) -> Learner:
    """A stage's learner, from the settings of all of a recipe's stages."""
    stage = STAGES[name]
    return stage.build(problem, *(settings[table] for table in (name, stage.after) if table))


def offline_stages(names: Iterable[str]) -> set[str]:
    """Those that must not use an environment, not even to choose among seeds."""
    return {
        stage
        for name in names
        if STAGES[name].offline
        for stage in (name, STAGES[name].after or name)
    }


def check_order(names: Sequence[str]) -> None:
    """Refuse a stage that cannot start from the one before it."""
    for before, name in zip([None, *names], names, strict=False):
        if (after := STAGES[name].after) and after != before:
            raise UserError(
                f'\'stages\' must have "{after}" just before "{name}", '
                'as in ["bc", "critics", "bppo"].'
            )
    if not STAGES[names[-1]].scored:
        raise UserError(
            f'"{names[-1]}" changes no policy. Put "bppo" or "iql" after it in \'stages\'.'
        )
    for earlier, later in itertools.pairwise(names):
        if STAGES[earlier].final:
            raise UserError(
                f'\'stages\' has "{later}" after "{earlier}", whose policy it cannot go on from. '
                f'Put "{earlier}" last, or train the two in separate runs.'
            )
