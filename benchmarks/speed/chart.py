"""The table as a picture: one bar for each row, and one panel for each figure."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from .contenders import CONTENDERS
from .report import Row

ROLES = {
    "ours": ("jaxrl", "#2166ac"),
    "peer": ("peer as shipped", "#d95f02"),
    "helped": ("peer sharded, or with a warm cache", "#f4b183"),
}
PANELS = {
    "ratio": ("Speed, as a multiple of the faster peer's", "{:.2f}×"),
    "compile_seconds": ("Compilation (s)", "{:.1f}"),
    "process_seconds": ("Whole process (s)", "{:.1f}"),
    "peak_megabytes": ("Peak memory (MB)", "{:,.0f}"),
}
# One ratio of 30 would flatten all the others. A longer bar is cut here and keeps its label.
LONGEST_RATIO = 6.0
GAP = 0.8


def draw(rows: Sequence[Row], title: str, path: Path) -> None:
    groups = [list(group) for _, group in itertools.groupby(rows, lambda row: row.workload)]
    gaps = [GAP * index for index, group in enumerate(groups) for _ in group]
    heights = [line + gap for line, gap in enumerate(gaps)]
    figure = Figure(figsize=(14, 1.6 + 0.2 * heights[-1]), layout="constrained")
    *panels, scores = figure.subplots(1, 5, sharey=True, width_ratios=[2.2, 1, 1, 1, 1.3])
    for axes, figure_name in zip(panels, PANELS, strict=True):
        _bars(axes, figure_name, rows, heights)
    panels[0].axvline(1, color="0.4", linewidth=0.8, zorder=0)
    panels[0].set_yticks(heights, [f"{row.workload}: {row.contender}" for row in rows], fontsize=8)
    panels[0].set_ylim(heights[-1] + 1, -1)
    scores.set_title("Final score [95% interval]", fontsize=10, loc="left")
    scores.set_axis_off()
    for row, height in zip(rows, heights, strict=True):
        if row.score:
            form = "{mean:.4g}" + (" [{low:.4g}, {high:.4g}]" if "low" in row.score else "")
            scores.text(0, height, form.format(**row.score), va="center", fontsize=8)
    keys = [Patch(color=colour, label=label) for label, colour in ROLES.values()]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    figure.suptitle(title)
    figure.savefig(path, dpi=110)


def _bars(axes: Axes, name: str, rows: Sequence[Row], heights: Sequence[float]) -> None:
    title, form = PANELS[name]
    for row, height in zip(rows, heights, strict=True):
        if (value := getattr(row, name)) is not None:
            length = min(value, LONGEST_RATIO) if name == "ratio" else value
            bar = axes.barh(height, length, color=ROLES[CONTENDERS[row.contender].role][1])
            label = form.format(value) + (" (cut)" if length < value else "")
            axes.bar_label(bar, [label], padding=2, fontsize=8)
    axes.set_title(title, fontsize=10, loc="left")
    axes.margins(x=0.22)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)
