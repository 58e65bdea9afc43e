"""Which trials can share compiled programs, and how many members fit in memory at once.

A trial is one combination of a sweep's values; a plain run has a single trial. A member is one seed
of one trial.
"""

import bisect
import dataclasses
import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl.core import trees
from jaxrl.core.errors import UserError
from jaxrl.data import replay
from jaxrl.learners.base import Learner
from jaxrl.policies.policy import Policy, PolicySpec
from jaxrl.runs import hosts, stages
from jaxrl.runs.placement import Placement, even_share, on_cpu
from jaxrl.runs.problem import Problem
from jaxrl.runs.recipe import Recipe

# A leaf with more numbers than this is data, which is not worth a copy for each member.
MAX_RATE_SIZE = 1024
# A member holds about this many arrays the size of its policy: critics, targets, Adam's moments,
# gradients, the best policy and a checkpoint on its way out.
POLICY_COPIES = 16
# On a CPU, vmap speeds up only learners with fewer lanes than this, and only up to this width.
NARROW_LANES, CPU_WIDTH = 16, 8


class Member(NamedTuple):
    trial: int
    seed: int


@dataclasses.dataclass
class Family:
    """Trials whose learners differ only in rates, so that one program trains them side by side.

    Attributes:
        recipes: By trial.
        learners: The first trial's, by stage.
        rates: For each stage and trial, the leaves that differ from the first trial's.
    """

    problem: Problem
    spec: PolicySpec
    recipes: dict[int, Recipe]
    learners: dict[str, Learner]
    rates: dict[str, dict[int, dict[int, Any]]]

    @property
    def recipe(self) -> Recipe:
        return next(iter(self.recipes.values()))

    @property
    def members(self) -> list[Member]:
        return [Member(trial, seed) for trial in self.recipes for seed in self.recipe.seeds]

    def adopt(self, trial: int, recipe: Recipe, learners: Mapping[str, Learner]) -> bool:
        found = {name: _other_rates(own, learners[name]) for name, own in self.learners.items()}
        if any(rates is None for rates in found.values()):
            return False
        self.recipes[trial] = recipe
        for name, rates in found.items():
            self.rates[name][trial] = rates or {}
        return True

    def rates_of(self, stage: str, members: Sequence[Member]) -> dict[int, np.ndarray]:
        """`Origin.rates`. Every group of the family gets the same leaves, and so one program."""
        leaves, by_trial = jax.tree.leaves(self.learners[stage]), self.rates[stage]
        return {
            index: np.array([by_trial.get(m.trial, {}).get(index, leaves[index]) for m in members])
            for index in sorted(set().union(*by_trial.values()))
        }

    def distinct(self, stage: str, members: Sequence[Member]) -> tuple[list[Member], np.ndarray]:
        """The members that differ by the end of `stage`, and each member's place among them."""
        names = list(self.recipe.stages)
        names = names[: names.index(stage) + 1]
        trials = dict.fromkeys(member.trial for member in members)
        so_far = {trial: [self.recipes[trial].stages[name] for name in names] for trial in trials}
        twin = {trial: next(t for t in so_far if so_far[t] == so_far[trial]) for trial in so_far}
        places: dict[Member, int] = {}
        rows = [places.setdefault(Member(twin[m.trial], m.seed), len(places)) for m in members]
        return list(places), np.array(rows)

    def group_size(self) -> int:
        """How many members to train at once. If not even one fits in memory, a refusal."""
        most = min(len(self.members), self.recipe.run.group_size or len(self.members))
        if not self._fits(most):
            for learner in self.learners.values():
                learner.check_memory(1)
            most = max(1, bisect.bisect(range(1, most), False, key=lambda n: not self._fits(n)))
        return even_share(len(self.members), most)

    def placement(self, stage: str, members: int) -> Placement:
        """For a group of so many members.

        Rounding depends on the mesh and the width of the vmap. On a CPU every group gets those of
        the whole family, if memory allows, so that grouping changes no bit of the results.
        """
        if self.recipe.run.shard == "envs":
            return Placement.of_lanes(1 if on_cpu() else members)
        if not on_cpu():
            return Placement.of_members(members, paired=False)
        learner, everyone, devices = self.learners[stage], len(self.members), jax.device_count()
        width = even_share(-(-everyone // devices), CPU_WIDTH)
        lanes = getattr(self.recipe.stages[stage], "num_envs", math.inf)
        if width > 1 and not (lanes < NARROW_LANES and self._fits(width * devices)):
            width = 1
        paired = learner.uses_pairs and 2 * everyone <= devices and not hosts.several()
        placement = Placement.of_members(everyone, width, paired=paired)
        if placement.round_size > members and not self._fits(placement.round_size):
            return Placement.of_members(members, width, paired=paired)
        return placement

    def _fits(self, members: int) -> bool:
        if self.recipe.run.shard == "seeds":  # A host's cores share its memory.
            members = -(-members // (jax.process_count() if on_cpu() else jax.device_count()))
        try:
            for learner in self.learners.values():
                learner.check_memory(members)
        except UserError:
            return False
        return members == 1 or members * self._policy_bytes <= replay.memory_allowed()

    @functools.cached_property
    def _policy_bytes(self) -> int:
        shapes = jax.eval_shape(lambda: Policy.create(jax.random.key(0), self.spec))
        return POLICY_COPIES * sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(shapes))


def sort(
    recipes: Sequence[Recipe], problems: Sequence[Problem], finished: Collection[str] = ()
) -> list[Family]:
    """Build each trial's learners, except for `finished` stages, and sort them into families."""
    families: list[Family] = []
    built: dict[str, tuple[Any, Learner]] = {}
    for trial, (recipe, problem) in enumerate(zip(recipes, problems, strict=True)):
        spec = problem.policy_spec(recipe.network)
        for name in (name for name in recipe.stages if name not in finished):
            tables = [recipe.stages[own] for own in (name, stages.find(name).after) if own]
            source = id(problem), spec, tables
            if name not in built or built[name][0] != source:
                built[name] = source, stages.build(name, problem, spec, recipe.stages)
        learners = {name: learner for name, (_, learner) in built.items()}
        alike = (own for own in families if own.problem is problem and own.spec == spec)
        if not any(family.adopt(trial, recipe, learners) for family in alike):
            rates: dict[str, Any] = {name: {} for name in learners}
            families.append(Family(problem, spec, {trial: recipe}, learners, rates))
    return families


def _other_rates(first: Learner, other: Learner) -> dict[int, Any] | None:
    """The leaves of `other` that differ from those of `first`, or None if more than rates do."""
    schedule = "num_updates", "steps_per_update", "idle_updates", "follows_best"
    if len({jax.tree.structure(first), jax.tree.structure(other)}) > 1:
        return None
    if any(getattr(first, name) != getattr(other, name) for name in schedule):
        return None
    rates = {}
    for index, (old, new) in enumerate(zip(*map(jax.tree.leaves, (first, other)), strict=True)):
        if old is new:
            continue
        if np.shape(old) != np.shape(new):
            return None
        if trees.digest(old) != trees.digest(new):
            if np.size(new) > MAX_RATE_SIZE:
                return None
            rates[index] = new
    return rates
