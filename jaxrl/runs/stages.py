"""The stages that a recipe can name. A new learner is one module and one entry here."""

import dataclasses
import functools
import itertools
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxrl.core import references, trees
from jaxrl.core.actions import MultiDiscrete
from jaxrl.core.errors import UserError
from jaxrl.core.keys import Stream, key_for
from jaxrl.core.settings import LearnerSettings
from jaxrl.learners.base import Learner
from jaxrl.learners.bc import BC, BCSettings, Examples
from jaxrl.learners.bppo import BPPO, BPPOSettings
from jaxrl.learners.critics import METHODS
from jaxrl.learners.dagger import DAgger, DAggerSettings
from jaxrl.learners.dqn import DQN, DQNSettings
from jaxrl.learners.experience import Experience
from jaxrl.learners.iql import IQL, IQLSettings
from jaxrl.learners.logged_values import CriticsSettings
from jaxrl.learners.ppo import PPO, PPOSettings
from jaxrl.learners.sac import SAC, SACSettings
from jaxrl.learners.self_play import SelfPlay, SelfPlaySettings
from jaxrl.learners.teacher import demonstrations
from jaxrl.policies.policy import PolicySpec
from jaxrl.runs.problem import Problem


@dataclasses.dataclass(frozen=True)
class Stage:
    """How to make a learner from its table of the recipe.

    Attributes:
        kind: The learner's class. A user's own must derive from it.
        build: From the class, the problem, the policy's spec and the settings to a learner.
        selects_itself: The learner keeps its own best policy, so the runner need not look for one.
        final: No other learner can go on from a policy with its head.
        after: The stage that must come just before it. Its settings are `build`'s last argument.
        offline: It learns from the dataset alone, and so does the stage it comes after.
        scored: It changes the policy, so the results have a row for it.
        recurrent: It can train a policy with a memory.
        multi_discrete: It can train a policy with several discrete heads.
    """

    kind: type[Learner]
    settings: type[LearnerSettings]
    build: Callable[..., Learner]
    selects_itself: bool = False
    final: bool = False
    reads_dataset: bool = True
    after: str | None = None
    offline: bool = False
    scored: bool = True
    recurrent: bool = False
    multi_discrete: bool = False


def _bc(kind: Any, problem: Problem, spec: PolicySpec, settings: BCSettings) -> Learner:
    parts: list[tuple[Examples, np.ndarray]]
    if (data := problem.dataset) is not None:
        parts = [(Examples.of(part.transitions), part.episode) for part in data[:2]]
    else:
        env, params, steps = problem.env, problem.params, settings.teacher_steps
        held_out, teacher = problem.side("validation")[1], problem.teacher
        parts = [
            demonstrations(env, params, teacher, key_for(Stream.TEACHER), steps),
            demonstrations(
                env, held_out, teacher, key_for(Stream.HELD_OUT_TEACHER), -(-steps // 8)
            ),
        ]
    if memory := spec.network.memory:
        length = settings.sequence_length
        return kind(settings, *(rows.in_sequences(at, length, memory) for rows, at in parts))
    return kind(settings, *(rows for rows, _ in parts))


def _dagger(kind: Any, problem: Problem, _: PolicySpec, settings: DAggerSettings) -> Learner:
    return kind(settings, problem.params, problem.teacher, problem.env)


def _online(kind: Any, problem: Problem, _: PolicySpec, settings: LearnerSettings) -> Learner:
    return kind.create(problem.env, problem.params, settings)


def _ppo(kind: Any, problem: Problem, spec: PolicySpec, settings: PPOSettings) -> Learner:
    if spec.network.memory and settings.num_envs % settings.num_minibatches:
        raise UserError(
            f"With a memory, minibatches are whole lanes, so num_minibatches = "
            f"{settings.num_minibatches} must divide num_envs = {settings.num_envs}."
        )
    return _online(kind, problem, spec, settings)


def _off_policy(kind: Any, problem: Problem, _: PolicySpec, settings: LearnerSettings) -> Learner:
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


def _critics(kind: Any, problem: Problem, _: Any, settings: CriticsSettings, __: Any) -> Learner:
    kind = kind if settings.learner else METHODS[settings.method]
    return kind(settings, *_experience(problem, settings))


def _improver(
    kind: Any, problem: Problem, _: Any, settings: LearnerSettings, critics: CriticsSettings
) -> Learner:
    learner = kind(critics, *_experience(problem, critics), settings)
    if learner.follows_best and not problem.playable:
        raise UserError('bppo.selection = "online" plays episodes. Name an env.name to play in.')
    return learner


_offline = functools.partial(Stage, selects_itself=True, offline=True)
_general = functools.partial(Stage, recurrent=True, multi_discrete=True)

STAGES = {
    "bc": _general(BC, BCSettings, _bc, selects_itself=True),
    "dagger": _general(DAgger, DAggerSettings, _dagger, reads_dataset=False),
    "ppo": _general(PPO, PPOSettings, _ppo, reads_dataset=False),
    "self_play": Stage(SelfPlay, SelfPlaySettings, _online, reads_dataset=False),
    "dqn": Stage(DQN, DQNSettings, _off_policy, final=True),
    "sac": Stage(SAC, SACSettings, _off_policy, final=True),
    "critics": _offline(Learner, CriticsSettings, _critics, after="bc", scored=False),
    "bppo": _offline(BPPO, BPPOSettings, _improver, after="critics"),
    "iql": _offline(IQL, IQLSettings, _improver, after="critics"),
}
# A stage of any other name is a user's own learner, made by its `create(env, params, settings)`.
_OWN = _general(Learner, LearnerSettings, _online, reads_dataset=False)


def find(name: str) -> Stage:
    return STAGES.get(name, _OWN)


def settings_model(name: str, table: Mapping[str, Any]) -> type[LearnerSettings]:
    """A stage's settings: those that the user's class declares, if the table names one."""
    stage = find(name)
    if (reference := table.get("learner")) is None:
        return stage.settings
    kind = references.find(str(references.name_of(reference)), stage.kind)
    model = typing.get_type_hints(kind).get("settings", Any)
    if model is Any and stage is not _OWN:
        return stage.settings
    if not (isinstance(model, type) and issubclass(model, stage.settings)):
        raise UserError(
            f"{kind.__name__} needs a field `settings`, annotated with a subclass of "
            f"{stage.settings.__module__}.{stage.settings.__name__}."
        )
    if stage is _OWN and not hasattr(kind, "create"):
        raise UserError(f"{kind.__name__} needs a class method create(env, params, settings).")
    return model


def build(
    name: str, problem: Problem, spec: PolicySpec, settings: Mapping[str, LearnerSettings]
) -> Learner:
    """A stage's learner, from the settings of all of a recipe's stages."""
    stage, own = find(name), settings[name].learner
    for feature, wanted, what in (
        ("recurrent", spec.network.memory, "network.memory"),
        ("multi_discrete", isinstance(spec.actions, MultiDiscrete), "several action heads"),
    ):
        if wanted and not getattr(stage, feature):
            able = [other for other, known in STAGES.items() if getattr(known, feature)]
            raise UserError(f'"{name}" cannot train a policy with {what}. These can: {able}.')
    kind = stage.kind if own is None else references.find(own, stage.kind)
    return stage.build(kind, problem, spec, *(settings[t] for t in (name, stage.after) if t))


def offline_stages(names: Iterable[str]) -> set[str]:
    """Those that must not use an environment, not even to choose among seeds."""
    return {
        stage for name in names if find(name).offline for stage in (name, find(name).after or name)
    }


def check_order(names: Sequence[str]) -> None:
    """Refuse a stage that cannot start from the one before it."""
    for before, name in zip([None, *names], names, strict=False):
        if (after := find(name).after) and after != before:
            raise UserError(
                f'\'stages\' must have "{after}" just before "{name}", '
                'as in ["bc", "critics", "bppo"].'
            )
    if not find(names[-1]).scored:
        raise UserError(
            f'"{names[-1]}" changes no policy. Put "bppo" or "iql" after it in \'stages\'.'
        )
    for earlier, later in itertools.pairwise(names):
        if find(earlier).final:
            raise UserError(
                f'\'stages\' has "{later}" after "{earlier}", whose policy it cannot go on from. '
                f'Put "{earlier}" last, or train the two in separate runs.'
            )
