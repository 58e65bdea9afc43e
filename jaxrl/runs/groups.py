"""Members that train side by side, through all the stages, in a folder of their own."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrl.core.errors import UserError
from jaxrl.runs import checkpoints, hosts, judging, stages
from jaxrl.runs.episode_log import EpisodeLog
from jaxrl.runs.families import Family, Member
from jaxrl.runs.folder import RunFolder, read_record, write_record
from jaxrl.runs.loop import Position, StageLoop
from jaxrl.runs.problem import Problem
from jaxrl.runs.programs import Origin
from jaxrl.runs.progress import Progress
from jaxrl.runs.reporting import Reporter
from jaxrl.runs.saved import StageResult
from jaxrl.runs.trackers import Trackers

Results = dict[str, StageResult]


class Outlets(NamedTuple):
    """What all the groups of a run write through."""

    progress: Progress
    writer: checkpoints.Writer
    trackers: Trackers
    episode_log: EpisodeLog | None


@dataclasses.dataclass
class Group:
    """A plain run that fits in memory is one group, whose folder is the run's.

    Attributes:
        number: Counts from 1, up to `count`.
    """

    family: Family
    members: list[Member]
    folder: RunFolder
    number: int
    count: int
    swept: bool

    @property
    def labels(self) -> list[dict[str, int]]:
        return [own._asdict() if self.swept else {"seed": own.seed} for own in self.members]

    def finished(self) -> Results:
        return finished(self.folder, list(self.family.recipe.stages))

    def train(self, outlets: Outlets) -> Results:
        """Run the stages that have not finished."""
        results = self.finished()
        for name in (name for name in self.family.recipe.stages if name not in results):
            title = name if self.count == 1 else f"{name} {self.number}/{self.count}"
            with outlets.progress.phase(title, "compiling"):
                results[name] = self._stage(name, results, outlets)
            outlets.writer.start(results[name].saving(self.folder.policies(name)))
            if self.members[-1] == self.family.members[-1]:
                del self.family.learners[name]  # It may hold a large dataset.
        return results

    def origin(self, name: str, earlier: StageResult | None, members: Sequence[Member]) -> Origin:
        seeds = np.array([member.seed for member in members], np.int32)
        index = np.full_like(seeds, list(self.family.recipe.stages).index(name))
        policies, extras = (earlier.policies, earlier.extras) if earlier else (None, {})
        rates = self.family.rates_of(name, members)
        return Origin(seeds, index, policies, self.family.spec, extras, rates)

    def _stage(self, name: str, results: Results, outlets: Outlets) -> StageResult:
        family, recipe = self.family, self.family.recipe
        learner, problem = family.learners[name], family.problem
        members, rows = family.distinct(name, self.members)
        earlier = next(reversed(results.values()), None)
        if earlier is None:
            first = Position.first(0, [False] * len(members))
        else:
            earlier = earlier.take(np.unique(rows, return_index=True)[1])
            first = Position.first(earlier.metrics_size, earlier.failed)
        validations = 0 if stages.find(name).selects_itself else recipe.evaluation.validations
        if learner.follows_best:
            validations = learner.num_updates
        elif name in stages.offline_stages(recipe.stages):
            problem = Problem(None, None, problem.dataset)
        section = name if self.count == 1 else f"{name}-group-{self.number}"
        sinks = outlets.progress, outlets.trackers, outlets.episode_log
        loop = StageLoop(
            name=name,
            learner=learner,
            origin=self.origin(name, earlier, members),
            placement=family.placement(name, len(members)),
            problem=problem,
            validate=functools.partial(judging.validate, problem, recipe.evaluation),
            validations=validations,
            ranked=self.swept or len(recipe.seeds) > 1,
            whole_run=self.count == 1,
            settings=recipe.run,
            folder=self.folder,
            reporter=Reporter(name, self.labels, rows, section, self.folder, *sinks),
            writer=outlets.writer,
        )
        return loop.run(first).take(rows)


def plan(families: Sequence[Family], *, swept: bool) -> list[dict[str, Any]] | None:
    """How a new run is cut into groups. None if it is a plain run that needs no cutting."""
    sizes = hosts.on_first(lambda: [family.group_size() for family in families])
    if not swept and sizes == [len(families[0].members)]:
        return None
    pairs = zip(families, sizes, strict=True)
    return [{"trials": list(family.recipes), "group_size": size} for family, size in pairs]


def record(planned: list[dict[str, Any]] | None, folder: RunFolder) -> None:
    if planned is not None:
        write_record(folder.groups, {"families": planned})


def recorded(folder: RunFolder) -> list[dict[str, Any]] | None:
    return read_record(folder.groups)["families"] if folder.groups.exists() else None


def arrange(
    families: Sequence[Family],
    planned: list[dict[str, Any]] | None,
    folder: RunFolder,
    *,
    swept: bool,
) -> list[Group]:
    if planned is None:
        return [Group(families[0], families[0].members, folder, 1, 1, swept=False)]
    if [entry["trials"] for entry in planned] != [list(family.recipes) for family in families]:
        raise UserError(f"The recipes in {folder.path} no longer fit {folder.groups.name}.")
    parts = [
        (family, family.members[first : first + entry["group_size"]])
        for family, entry in zip(families, planned, strict=True)
        for first in range(0, len(family.members), entry["group_size"])
    ]
    return [
        Group(*part, folder.group(number), number, len(parts), swept)
        for number, part in enumerate(parts, start=1)
    ]


def finished(folder: RunFolder, names: Sequence[str]) -> Results:
    """The leading stages whose policies can be read. Any other ends again from its checkpoints."""
    results = {}
    with contextlib.suppress(checkpoints.DamagedError):
        for name in names:
            results[name] = StageResult.load(folder.policies(name))
    return results
