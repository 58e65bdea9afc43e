"""Pictures of learning curves: one run's, and several runs' together."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from jaxrl.evaluation.intervals import student_t
from jaxrl.runs import series, sweeps
from jaxrl.runs.folder import RunFolder
from jaxrl.runs.series import Line, Series

# Okabe and Ito's colours, which stay distinct to colour-blind readers.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
DASHES = ("-", "--", ":", "-.")
# Users' labels are plain text, and journals refuse Type 3 fonts.
_STYLE: Any = {"text.parse_math": False, "text.usetex": False, "pdf.fonttype": 42}


def draw(lines: Sequence[Line], summary: Line, path: Path) -> None:
    """A panel for each stage's leading metric, and for each limited or validated one."""
    panels = []
    for stage in summary["stages"]:
        own = [line for line in lines if line["stage"] == stage]
        names = {name: None for line in own[:1] + own[-1:] for name in line}
        validated = [
            name for name in summary["results"].get(stage, ()) if f"validation_{name}" in names
        ]
        metrics = ["return", *summary["limits"], "validation_loss", "estimated_gain"]
        chosen = dict.fromkeys([*(name for name in metrics if name in names), *validated])
        panels += [(stage, metric, own) for metric in chosen]
    if not panels:
        return
    width = 4.6 * len(panels)
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(width, 3.4))
        # Fixed margins: a layout engine would draw everything twice.
        figure.subplots_adjust(0.8 / width, 0.15, 1 - 0.2 / width, 0.9, wspace=0.25)
        grid = figure.subplots(1, len(panels), squeeze=False)[0]
        for axes, panel in zip(grid, panels, strict=True):
            _panel(axes, *panel, summary)
        figure.savefig(path, dpi=100)


def draw_sweep(folder: RunFolder, sweep: Line, summary: Line) -> None:
    """The best trials' last stage, in the order of their ranks."""
    stage, best = list(summary["stages"])[-1], sweep["ranking"][: len(COLOURS)]
    lines = {
        sweeps.label(row["values"]): [
            line for line in folder.trial(row["trial"]).read_metrics() if line["stage"] == stage
        ]
        for row in best
    }
    known = next(iter(lines.values()))[-1]
    choices = sweep["metric"], f"validation_{sweep['metric']}", "validation_loss"
    if metric := next((name for name in choices if name in known), None):
        floor = series.failure_score(summary, metric)
        found = {
            name: series.of(own, metric, summary["seeds"], floor) for name, own in lines.items()
        }
        draw_together(found, metric, folder.curves, played="episodes" in known, dpi=100)


def draw_together(
    curves: Mapping[str, Series], metric: str, path: Path, *, played: bool, dpi: int = 300
) -> None:
    """Each one's mean over its seeds, within Student's 95% interval."""
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(5.5, 3.4))
        axes, handles = figure.subplots(), []
        for index, own in enumerate(curves.values()):
            mean, low, high = np.reshape([student_t(row) for row in own.values], (-1, 3)).T
            colour, dash = (
                COLOURS[index % len(COLOURS)],
                DASHES[index // len(COLOURS) % len(DASHES)],
            )
            marker = "." if len(mean) < 20 else ""
            handles += axes.plot(own.steps, mean, dash, color=colour, marker=marker)
            axes.fill_between(own.steps, low, high, color=colour, alpha=0.15, linewidth=0)
        # With few seeds the interval runs far beyond any score that there is.
        every = np.concatenate([own.values.ravel() for own in curves.values()])
        if every.size and (margin := 0.05 * np.ptp(every)):
            axes.set_ylim(every.min() - margin, every.max() + margin)
        place: Any = {"loc": "upper left", "bbox_to_anchor": (1, 1)} if len(curves) > 4 else {}
        legend = axes.legend(handles, ["."] * len(curves), frameon=False, fontsize="small", **place)
        # Given to `legend`, a name that begins with _ would be left out.
        for text, (name, own) in zip(legend.get_texts(), curves.items(), strict=True):
            text.set_text(name if len(own.steps) else f"{name} (no data)")
        axes.set(xlabel="environment steps" if played else "rows trained on")
        axes.set(ylabel=metric.replace("_", " "))
        axes.grid(alpha=0.2)
        _tidy(axes)
        figure.savefig(path, dpi=dpi, bbox_inches="tight")


def _panel(axes: Axes, stage: str, metric: str, lines: list[Line], summary: Line) -> None:
    seeds, floor = summary["seeds"], series.failure_score(summary, metric)
    _, steps, _, values, _ = series.of(lines, metric, seeds, floor)
    if len(steps):
        label = "training" if len(seeds) == 1 else f"training: mean and range of {len(seeds)} seeds"
        axes.plot(steps, values.mean(axis=1), marker="." if len(steps) < 20 else "", label=label)
    if len(seeds) > 1:
        axes.fill_between(steps, values.min(axis=1), values.max(axis=1), alpha=0.2, linewidth=0)
    _, steps, _, values, _ = series.of(lines, f"validation_{metric}", seeds, floor)
    if len(steps):
        axes.plot(
            steps, values.mean(axis=1), "o", color="black", markersize=3.5, label="validation"
        )
    if metric in summary["limits"]:
        axes.axhline(summary["limits"][metric], color="C3", linestyle="--", label="limit")
    if metric == "return":
        baselines = series.baselines(summary)
        for colour, (name, own) in enumerate(baselines.items(), start=1):
            if name != "random" or len(baselines) == 1:
                axes.axhline(own["return"]["mean"], color=f"C{colour}", linestyle=":", label=name)
    if metric != "validation_loss" and axes.get_legend_handles_labels()[0]:
        axes.legend(framealpha=0.9, edgecolor="none", fontsize="small", loc="best")
    axes.set(title=f"{stage}: {metric}", xlabel="steps of each seed")
    _tidy(axes)


def _tidy(axes: Axes) -> None:
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.locator_params(nbins=5)
    axes.spines[["top", "right"]].set_visible(False)
