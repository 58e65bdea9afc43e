"""Where a stage's news goes: the metrics file, the episode log, the trackers and the bar."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrl.core import trees
from jaxrl.runs import hosts
from jaxrl.runs.episode_log import EpisodeLog
from jaxrl.runs.folder import RunFolder
from jaxrl.runs.progress import Progress
from jaxrl.runs.trackers import Trackers


class Report(NamedTuple):
    """`figures` and `alive` are `[members]`."""

    update: int
    steps: int
    figures: dict[str, np.ndarray]
    alive: np.ndarray


@dataclasses.dataclass(frozen=True)
class Reporter:
    """Reports for one stage of one group.

    Attributes:
        labels: Who each line is about: a "seed", and in a sweep a "trial".
        rows: For each label, the member that is trained for it. Trials that differ only in later
            stages share one.
        section: The stage's name for the trackers.
    """

    stage: str
    labels: Sequence[Mapping[str, int]]
    rows: np.ndarray
    section: str
    folder: RunFolder
    progress: Progress
    trackers: Trackers
    episode_log: EpisodeLog | None

    def who(self, member: int) -> str:
        label = self.labels[int(np.argmax(self.rows == member))]
        return " of ".join(f"{kind} {number}" for kind, number in reversed(list(label.items())))

    def advance(self, share: float, steps_per_second: float) -> None:
        self.progress.advance(share, steps_per_second)

    def write(self, reports: Sequence[Report]) -> int:
        """Returns the size of the metrics file."""
        return hosts.on_first(lambda: self._write(reports))

    def episodes(
        self,
        ends: Mapping[str, np.ndarray],
        alive: np.ndarray,
        before: Sequence[int],
        seconds: tuple[float, float],
    ) -> None:
        """Log a chunk's episodes.

        Args:
            ends: "return" and "length" `[members, updates, T, N]`, 0 where no episode ended.
            alive: `[members, updates]`.
            before: How many episodes each member had finished.
            seconds: The stage's training time when the chunk began and ended.
        """
        if self.episode_log is None:
            return
        lines: list[tuple[int, str]] = []
        for label, row in zip(self.labels, self.rows, strict=True):
            lengths, returns = (
                ends[name][row, alive[row]].ravel() for name in ("length", "return")
            )
            at = np.flatnonzero(lengths)
            times = np.interp(at + 1, (0, ends["length"][row].size), seconds)
            who = {"stage": self.stage, **label}
            texts = self.episode_log.lines(who, before[row], returns[at], lengths[at], times)
            lines += zip((at // ends["length"][row, 0].size).tolist(), texts, strict=True)
        # By update, so that the seeds take the same turns however the run is cut into chunks.
        lines.sort(key=lambda line: line[0])
        self.episode_log.write("".join(text for _, text in lines))

    def _write(self, reports: Sequence[Report]) -> int:
        lines: list[dict[str, Any]] = []
        for update, steps, figures, alive in reports:
            self.progress.show(trees.take(figures, alive))
            values = list(zip(*(own.tolist() for own in figures.values()), strict=True))
            where = {"update": update, "steps": steps}
            new = [
                {
                    "stage": self.stage,
                    **label,
                    **where,
                    **dict(zip(figures, values[row], strict=True)),
                }
                for label, row in zip(self.labels, self.rows, strict=True)
                if alive[row]
            ]
            if self.trackers.working:
                self._track(new, list(figures), steps)
            lines += new
        return self.folder.append_metrics(lines)

    def _track(self, lines: list[dict[str, Any]], names: list[str], steps: int) -> None:
        """Means over the seeds that have a figure."""
        for trial in dict.fromkeys(line.get("trial") for line in lines):
            own = [[line[name] for name in names] for line in lines if line.get("trial") == trial]
            means = np.ma.masked_invalid(own).mean(axis=0).filled(np.nan)
            section = self.section if trial is None else f"{self.section}-trial-{trial}"
            self.trackers.log(section, steps, dict(zip(names, means, strict=True)))
