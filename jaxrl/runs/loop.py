"""The host loop that serves every learner: run a chunk, report, select, checkpoint."""

import dataclasses
import logging
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxrl.core import trees
from jaxrl.core.errors import DivergedError
from jaxrl.env.episodes import no_legal_action
from jaxrl.learners.base import Learner
from jaxrl.policies.policy import Policy
from jaxrl.runs import checkpoints, interruption, window
from jaxrl.runs.folder import RunFolder
from jaxrl.runs.problem import Problem
from jaxrl.runs.programs import MAX_CHUNK, Origin, Programs, Stored
from jaxrl.runs.progress import Progress
from jaxrl.runs.run_settings import RunSettings
from jaxrl.runs.saved import StageResult

log = logging.getLogger("jaxrl")

# Long enough to hide the host's work, short enough to answer Ctrl-C.
CHUNK_SECONDS = 1.0


@dataclasses.dataclass
class Position:
    """What a checkpoint records beside the arrays. The lists have one entry for each seed."""

    metrics_size: int
    merits: list[Any]
    selected_updates: list[int]
    update: int = 0
    sums: np.ndarray | None = None
    seconds: float = 0.0
    compile_seconds: float = 0.0
    selection_steps: int = 0


def milestones(first: int, last: int, count: int) -> set[int]:
    """Up to `count` evenly spaced updates after `first`, ending at `last`."""
    count = min(count, last - first)
    return {first + (last - first) * part // count for part in range(1, count + 1)}


@dataclasses.dataclass
class StageLoop:
    """One stage of a run.

    Reports and validations fall on fixed updates, so the size of a chunk and the moment of an
    interruption change nothing.

    Attributes:
        merit: Ranks a policy on validation data, larger being better.
        validations: How many candidates to rank. With 0, the last policy is kept.
    """

    name: str
    learner: Learner
    origin: Origin
    problem: Problem
    merit: Callable[[Policy], tuple[float, ...]]
    validations: int
    settings: RunSettings
    folder: RunFolder
    progress: Progress
    stored: Stored = dataclasses.field(init=False)
    position: Position = dataclasses.field(init=False)

    def run(self, metrics_size: int) -> StageResult:
        """Go on from the newest checkpoint, if there is one, to the end of the stage."""
        began = time.perf_counter()
        self.seeds = [int(seed) for seed in self.origin.seed]
        self._reports = milestones(0, self.learner.num_updates, self.settings.reports)
        self._saver = checkpoints.Background()
        self.programs = Programs(self.learner, self.origin)
        compile_seconds = time.perf_counter() - began
        self._restore(metrics_size)
        self.position.compile_seconds += compile_seconds
        with interruption.deferred() as interrupted, self._saver:
            self._train(interrupted.is_set)
        return self._result()

    def _train(self, interrupted: Callable[[], bool]) -> None:
        at, total = self.position, self.learner.num_updates
        validations = milestones(self.learner.idle_updates, total, self.validations)
        chunk, saved_at = 1, time.perf_counter()
        for milestone in sorted(validations | {total}):
            while at.update < milestone:
                began, updates = time.perf_counter(), min(chunk, milestone - at.update)
                self._advance(updates)
                pace = (time.perf_counter() - began) / updates
                chunk = int(np.clip(CHUNK_SECONDS / pace, 1, MAX_CHUNK))
                if at.update in validations:
                    began += self._validate()
                at.seconds += time.perf_counter() - began
                last = interrupted() or at.update == total
                if last or time.perf_counter() - saved_at >= self.settings.checkpoint_seconds:
                    began = time.perf_counter()
                    self._save(wait=last)
                    saved_at = time.perf_counter()
                    at.seconds += saved_at - began
                self.progress.advance(at.update / total, self._steps() / at.seconds)
                if last:
                    return

    def _advance(self, updates: int) -> None:
        """Run a chunk, and write the reports that fall within it."""
        at, first = self.position, self.position.update
        self.stored, rows, finite = self.programs.run(self.stored, updates)
        self._check(rows, finite)
        lines: list[dict[str, Any]] = []
        for end in sorted(
            {u for u in self._reports if 0 < u - first < updates} | {first + updates}
        ):
            at.sums = window.add(at.sums, rows.values[:, at.update - first : end - first])
            at.update = end
            if end in self._reports:
                lines += self._report(rows.replace(values=at.sums))
                at.sums = None
        at.metrics_size = self.folder.append_metrics(lines)

    def _check(self, rows: window.Packed, finite: np.ndarray) -> None:
        named = rows.named()
        if stuck := np.sum(named.get("no_legal_action", 0)):
            raise no_legal_action(self.problem.env, f"on {stuck:.0f} steps")
        self.learner.check_metrics(named)
        broken = ~np.isfinite(rows.values).all(axis=-1)
        broken[:, -1] |= ~finite
        if not broken.any():
            return
        row, seed = np.argwhere(broken.T)[0]
        names = [name for name, value in named.items() if not np.isfinite(value[seed, row]).all()]
        update = self.position.update + row + 1
        step = update * self.learner.steps_per_update
        self._saver.wait()
        raise DivergedError(
            f"{self.name} stopped at update {update} (step {step}) of seed {self.seeds[seed]}. "
            f"Not finite: {', '.join(names) or 'the policy'}. "
            "Lower the learning rate, or look for NaN in the rewards and observations. "
            f"The last good checkpoint is {self.folder.checkpoints(self.name)[0]}"
        )

    def _report(self, sums: window.Packed) -> list[dict[str, Any]]:
        update, figures = self.position.update, window.means(sums, self.problem.episode_metrics)
        self.progress.show(figures)
        where = {"update": update, "steps": update * self.learner.steps_per_update}
        by_seed = zip(self.seeds, *(values.tolist() for values in figures.values()), strict=True)
        return [
            {"stage": self.name, "seed": seed, **where, **dict(zip(figures, values, strict=True))}
            for seed, *values in by_seed
        ]

    def _policies(self) -> Policy:
        return self.programs.placement.fetch(self.learner.policy(self.stored.arrays))

    def _validate(self) -> float:
        """Keep each seed's best policy so far, the later on a tie. Returns the seconds taken."""
        began, at, policies = time.perf_counter(), self.position, self._policies()
        played = self.problem.played_steps
        for index in range(len(self.seeds)):
            merit = list(self.merit(trees.take(policies, index)))
            if merit >= at.merits[index]:
                at.merits[index], at.selected_updates[index] = merit, at.update
                for best, latest in zip(*map(jax.tree.leaves, (self.best, policies)), strict=True):
                    best[index] = latest[index]
        at.selection_steps += self.problem.played_steps - played
        if self.learner.follows_best:
            arrays = self.learner.with_best(
                self.stored.arrays, self.programs.placement.deal(self.best)
            )
            self.stored = self.stored.replace(arrays=arrays)
        return time.perf_counter() - began

    def _steps(self) -> int:
        return self.position.update * self.learner.steps_per_update * len(self.seeds)

    def _snapshot(self) -> dict[str, Any]:
        state = self.programs.placement.fetch(self.stored.arrays)
        return {"state": state, "best": jax.tree.map(np.array, self.best)}

    def _save(self, *, wait: bool) -> None:
        at, update = self.position, self.position.update
        notes = dataclasses.asdict(at) | {"sums": None if at.sums is None else at.sums.tolist()}
        self._saver.wait()  # so that only one copy of the state is held
        snapshot = self._snapshot()

        def write() -> None:
            checkpoints.save(self.folder.checkpoint(self.name, update), snapshot, notes)
            self.folder.prune(self.name, update)

        self._saver.start(write)
        if wait:
            self._saver.wait()

    def _restore(self, metrics_size: int) -> None:
        self.stored = self.programs.start()
        self.best = self._policies()
        self.position = Position(metrics_size, [[] for _ in self.seeds], [0] * len(self.seeds))
        for path in self.folder.checkpoints(self.name):
            try:
                arrays, notes = checkpoints.load(path)
            except checkpoints.DamagedError as error:
                log.warning("%s Going back to the checkpoint before it.", error)
                continue
            snapshot = checkpoints.fill(self._snapshot(), arrays, path)
            self.stored = self.stored.replace(
                arrays=self.programs.placement.deal(snapshot["state"])
            )
            self.best = jax.tree.map(np.array, snapshot["best"])
            notes["sums"] = notes["sums"] and np.array(notes["sums"])
            self.position = Position(**notes)
            break
        else:
            self._save(wait=True)
        self.position.metrics_size = self.folder.rewind_metrics(self.position.metrics_size)

    def _result(self) -> StageResult:
        at = self.position
        if not self.validations and len(self.seeds) > 1:
            self._validate()
        elif not self.validations:
            self.best = self._policies()
        report: dict[str, Any] = {
            "steps": self._steps(),
            "steps_per_second": self._steps() / at.seconds,
            "compile_seconds": at.compile_seconds,
            "updates": at.update,
            "selection_steps": at.selection_steps,
        }
        if self.validations:
            report["selected_updates"] = at.selected_updates
        best_seed = self.seeds[at.merits.index(max(at.merits))]
        extras = self.programs.placement.fetch(self.learner.extras(self.stored.arrays))
        result = StageResult(self.best, self.seeds, best_seed, report, at.metrics_size)
        return result.with_extras(extras)
