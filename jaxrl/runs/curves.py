"""The picture of a run's learning curves."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

Line = Mapping[str, Any]


def draw(lines: Sequence[Line], summary: Mapping[str, Any], path: Path) -> None:
    """A panel for each stage's leading metric and for each limited one, from the metrics lines."""
    panels = []
    for stage in summary["stages"]:
        own = [line for line in lines if line["stage"] == stage]
        metrics = ["return", *summary["limits"], "validation_loss", "estimated_gain"]
        panels += [(stage, metric, own) for metric in metrics if own and metric in own[0]]
    if not panels:
        return
    width = 4.6 * len(panels)
    figure = Figure(figsize=(width, 3.4))
    # Fixed margins: a layout engine would draw everything twice.
    figure.subplots_adjust(0.8 / width, 0.15, 1 - 0.2 / width, 0.9, wspace=0.25)
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        _panel(axes, *panel, summary)
    figure.savefig(path, dpi=100)


def _panel(axes: Axes, stage: str, metric: str, lines: list[Line], summary: Line) -> None:
    seeds = len(summary["seeds"])
    steps = np.array([line["steps"] for line in lines[::seeds]])
    values = np.ma.masked_invalid(np.array([line[metric] for line in lines], float))
    values = values.reshape(-1, seeds)
    known = values.count(axis=1) > 0
    steps, values = steps[known], values[known]
    label = "training" if seeds == 1 else f"mean and range of {seeds} seeds"
    axes.plot(steps, values.mean(axis=1), marker="." if len(steps) < 20 else "", label=label)
    if seeds > 1:
        axes.fill_between(steps, values.min(axis=1), values.max(axis=1), alpha=0.2, linewidth=0)
    if metric in summary["limits"]:
        axes.axhline(summary["limits"][metric], color="C3", linestyle="--", label="limit")
    if metric == "return":
        baselines = [name for name in summary["results"] if name not in summary["gains"]]
        for colour, name in enumerate(baselines, start=1):
            level = summary["results"][name]["return"]["mean"]
            if name != "random" or len(baselines) == 1:
                axes.axhline(level, color=f"C{colour}", linestyle=":", label=name)
    if metric != "validation_loss":
        axes.legend(framealpha=0.9, edgecolor="none", fontsize="small", loc="best")
    axes.set(title=f"{stage}: {metric}", xlabel="steps of each seed")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.locator_params(nbins=5)
    axes.spines[["top", "right"]].set_visible(False)
