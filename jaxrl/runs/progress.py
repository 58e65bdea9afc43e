"""A live progress bar, on standard error or in a notebook."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import rich.console
import rich.progress

from jaxrl.runs import notebook


class Progress:
    """One bar for each phase of a run. Where output is not a terminal, a line for each fifth."""

    def __init__(self, *, visible: bool) -> None:
        console = rich.console.Console(stderr=True, quiet=not visible, highlight=False)
        self._view: Any = _Lines(console)
        if visible and console.is_jupyter:
            self._view = notebook.Bars()
        elif visible and console.is_terminal:
            self._view = _Terminal(console)
        self._figure = ""

    @contextlib.contextmanager
    def phase(self, name: str, waiting: str) -> Iterator[None]:
        """Show `waiting` beside a pulsing bar until the first `advance`."""
        self._name, self._figure = name, ""
        self._first: tuple[float, float] | None = None
        self._view.show(name, None, waiting)
        try:
            yield
        finally:
            self._view.end(keep=self._first is not None)

    def say(self, text: str) -> None:
        if text:
            self._view.say(text)

    def show(self, figures: Mapping[str, np.ndarray]) -> None:
        """Take a report's leading figure, as a mean over the seeds that have it."""
        for name in ("return", "validation_accuracy", "validation_loss", "estimated_gain"):
            if name in figures and (known := figures[name][np.isfinite(figures[name])]).size:
                self._figure = f"  {name.replace('_', ' ')} {known.mean():.4g}"
                return

    def advance(self, share: float, steps_per_second: float) -> None:
        now, left = time.monotonic(), ""
        began, first_share = self._first = self._first or (now, share)
        if first_share < share < 1 and now - began > 2:
            seconds = round((now - began) * (1 - share) / (share - first_share))
            left = f"  {seconds // 60}:{seconds % 60:02} left"
        note = f"{share:4.0%}  {steps_per_second:,.0f} steps/s{self._figure}{left}"
        self._view.show(self._name, share, note)


class _Lines:
    def __init__(self, console: rich.console.Console) -> None:
        self._console, self._fifths = console, 0

    def show(self, name: str, share: float | None, note: str) -> None:
        before, self._fifths = self._fifths, int(5 * (share or 0))
        if self._fifths > before:
            self.say(f"{name:<8} {note}")

    def end(self, *, keep: bool) -> None:
        pass

    def say(self, text: str) -> None:
        self._console.print(text, markup=False, emoji=False, soft_wrap=True)


class _Terminal(_Lines):
    def show(self, name: str, share: float | None, note: str) -> None:
        if share is not None:
            self._bar.update(self._task, total=1, completed=share, note=note)
            return
        self._bar: rich.progress.Progress = rich.progress.Progress(
            rich.progress.TextColumn("{task.description:<8}", markup=False),
            rich.progress.BarColumn(bar_width=16),
            rich.progress.TextColumn("{task.fields[note]}", markup=False),
            console=self._console,
            refresh_per_second=4,
            redirect_stdout=False,  # It may carry the episode log.
        )
        self._task: rich.progress.TaskID = self._bar.add_task(name, total=None, note=note)
        self._bar.start()

    def end(self, *, keep: bool) -> None:
        self._bar.update(self._task, visible=keep)
        self._bar.stop()
