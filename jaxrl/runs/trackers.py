"""Copies of a run's figures for a dashboard: Weights & Biases, TensorBoard, or your own."""

import contextlib
import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Protocol

import pydantic

from jaxrl.core import imports, trees
from jaxrl.core.settings import Settings

log = logging.getLogger("jaxrl")

Figures = Mapping[str, float]


class Tracker(Protocol):
    """What a dashboard must offer. It is only given finite floats."""

    def log(self, section: str, step: int, figures: Figures) -> None:
        """Points on curves. Each section, such as a stage, counts its own steps."""

    def summarise(self, figures: Figures) -> None:
        """The final figures."""

    def close(self, *, finished: bool) -> None:
        """`finished` is false if the run was interrupted or failed."""


class TrackerSettings(Settings):
    """Both are off unless asked for."""

    wandb_project: Annotated[str, pydantic.Field(pattern=r"^[^/\\#?%:]{1,128}$")] | None = None
    tensorboard: bool = False


class WeightsAndBiases:
    """The client reads its key, its entity and `WANDB_MODE` from the environment, as usual."""

    def __init__(self, project: str, folder: Path, name: str, config: Mapping[str, Any]) -> None:
        wandb = imports.extra("wandb", "wandb")
        # Only the figures and the settings are sent: no code, console output or git state.
        private = wandb.Settings(console="off", disable_git=True, save_code=False, quiet=True)
        # W&B cannot resume offline, so each sitting is a run of its own, in one group.
        self._run = wandb.init(
            project=project,
            name=name,
            group=name,
            dir=str(folder),
            config=dict(config),
            settings=private,
            reinit="create_new",
        )
        self._sections: set[str] = set()

    def log(self, section: str, step: int, figures: Figures) -> None:
        if section not in self._sections:
            self._sections.add(section)
            self._run.define_metric(f"{section}/*", step_metric=f"{section}/step")
        self._run.log({f"{section}/{name}": x for name, x in {**figures, "step": step}.items()})

    def summarise(self, figures: Figures) -> None:
        self._run.summary.update(dict(figures))

    def close(self, *, finished: bool) -> None:
        self._run.finish(exit_code=0 if finished else 1)


class TensorBoard:
    def __init__(self, folder: Path) -> None:
        tensorboard = imports.extra("tensorboardX", "tensorboard")
        self._writer = tensorboard.SummaryWriter(str(folder / "tensorboard"), flush_secs=10)

    def log(self, section: str, step: int, figures: Figures) -> None:
        for name, value in figures.items():
            self._writer.add_scalar(f"{section}/{name}", value, step)

    def summarise(self, figures: Figures) -> None:
        self.log("summary", 0, figures)

    def close(self, *, finished: bool) -> None:
        self._writer.close()


@dataclasses.dataclass
class Trackers:
    """Any number of trackers as one. One that fails is reported once and then left out.

    Figures may be nested, and whatever in them is not a finite number is skipped.
    """

    working: list[Tracker] = dataclasses.field(default_factory=list)

    def log(self, section: str, step: int, figures: Mapping[str, Any]) -> None:
        self._each(lambda tracker: tracker.log(section, int(step), _numbers(figures)))

    def summarise(self, figures: Mapping[str, Any]) -> None:
        self._each(lambda tracker: tracker.summarise(_numbers(figures)))

    def _each(self, call: Callable[[Tracker], None]) -> None:
        for tracker in list(self.working):
            try:
                call(tracker)
            except Exception as error:
                _warn(type(tracker), error)
                self.working.remove(tracker)


@contextlib.contextmanager
def opened(
    settings: TrackerSettings,
    folder: Path,
    name: str,
    config: Mapping[str, Any],
    own: Iterable[Tracker] = (),
) -> Iterator[Trackers]:
    """The trackers that `settings` ask for and your `own`, closed at the end of the block.

    Args:
        folder: Where the clients keep their files, under `wandb/` and `tensorboard/`.
        name: What the dashboard calls the run.
        config: The settings to show beside it.
    """
    makers: list[functools.partial[Any]] = []
    if project := settings.wandb_project:
        makers.append(functools.partial(WeightsAndBiases, project, folder, name, config))
    if settings.tensorboard:
        makers.append(functools.partial(TensorBoard, folder))
    started, finished = list(own), False
    for make in makers:
        try:
            started.append(make())
        except Exception as error:
            _warn(make.func, error)
    try:
        yield Trackers(list(started))
        finished = True
    finally:
        Trackers(started)._each(lambda tracker: tracker.close(finished=finished))


def _numbers(figures: Mapping[str, Any]) -> dict[str, float]:
    leaves = trees.by_path(dict(figures)).items()
    numbers = {name: float(leaf) for name, leaf in leaves if not isinstance(leaf, str)}
    return {name: number for name, number in numbers.items() if math.isfinite(number)}


def _warn(kind: Any, error: Exception) -> None:
    log.warning("The run goes on without the tracker %s. %s", kind.__name__, error)
