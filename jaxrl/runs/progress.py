"""A live progress bar, on standard error."""

import contextlib
from collections.abc import Iterator, Mapping

import numpy as np
import rich.console
import rich.progress


class Progress:
    """One bar for each phase of a run. Where output is not a terminal, a line for each fifth."""

    def __init__(self, *, visible: bool) -> None:
        self._console = rich.console.Console(stderr=True, quiet=not visible, highlight=False)
        self._live = visible and (self._console.is_terminal or self._console.is_jupyter)
        self._figure = ""

    @contextlib.contextmanager
    def phase(self, name: str, waiting: str) -> Iterator[None]:
        """Show `waiting` beside a pulsing bar until the first `advance`."""
        self._name, self._figure, self._fifths = name, "", 0
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description:<8}", markup=False),
            rich.progress.BarColumn(bar_width=20),
            rich.progress.TaskProgressColumn(),
            rich.progress.TimeRemainingColumn(elapsed_when_finished=True),
            rich.progress.TextColumn("{task.fields[note]}", markup=False),
            console=self._console,
            refresh_per_second=4,
            disable=not self._live,
        )
        self._task = self._bar.add_task(name, total=None, note=waiting)
        with self._bar if self._live else contextlib.nullcontext():
            yield
            self._bar.update(self._task, visible=self._fifths > 0)

    def say(self, text: str) -> None:
        if text:
            self._console.print(text, markup=False, emoji=False, soft_wrap=True)

    def show(self, figures: Mapping[str, np.ndarray]) -> None:
        """Take a report's leading figure, as a mean over the seeds that have it."""
        for name in ("return", "validation_accuracy", "validation_loss", "estimated_gain"):
            if name in figures and (known := figures[name][np.isfinite(figures[name])]).size:
                self._figure = f"  {name.replace('_', ' ')} {known.mean():.4g}"
                return

    def advance(self, share: float, steps_per_second: float) -> None:
        note = f"{steps_per_second:,.0f} steps/s{self._figure}"
        self._bar.update(self._task, total=1, completed=share, note=note)
        if int(5 * share) > self._fifths and not self._live:
            self._console.print(f"{self._name:<8} {share:4.0%}  {note}", markup=False)
        self._fifths = int(5 * share)
