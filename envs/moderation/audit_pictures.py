"""An audit as pictures."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from .audit_figures import BAND_EDGES, Figures
from .rules import ACTIONS, CLEAN_BELOW
from .scenarios import SCENARIOS

_COLOURS = dict(zip(ACTIONS, ("#dfe6ec", "#fde08b", "#f9a05c", "#e0584f", "#7b2a5e"), strict=True))
_STYLE: Any = {
    "text.parse_math": False,  # names of languages come from the user's log
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": "medium",
}


def draw(report: Figures, folder: Path) -> list[Path]:
    pictures = {"rates": _rates, "actions": _actions, "scenarios": _scenarios}
    paths = [folder / f"audit-{name}.png" for name in pictures]
    with matplotlib.rc_context(_STYLE):
        for path, picture in zip(paths, pictures.values(), strict=True):
            picture(report).savefig(path, dpi=100)
    return paths


def _rates(report: Figures) -> Figure:
    results = report["results"]
    languages = list(results["policy"]["languages"])
    titles = {"wrongful_rate": "Benign messages sanctioned", "miss_rate": "Toxic messages allowed"}
    if not any(results["policy"][metric]["of"] for metric in titles):
        titles = {"agreement": "Agreement with the oracle", "ban_rate": "Bans"}
    figure = Figure((10, 2.4 + 0.7 * len(languages)), layout="constrained")
    for axes, (metric, title) in zip(
        figure.subplots(1, 2, sharey=True), titles.items(), strict=True
    ):
        for place, (name, own) in enumerate(results.items()):
            rates = [part[metric] for part in (own, *own["languages"].values())]
            mean, low, high = np.array([[r["mean"], r["low"], r["high"]] for r in rates], float).T
            height = np.arange(len(rates)) + 0.7 * ((place + 0.5) / len(results) - 0.5)
            style: Any = {"fmt": "D", "color": "black"} if name == "policy" else {"fmt": "o"}
            axes.errorbar(mean, height, xerr=[mean - low, high - mean], label=name, ms=4, **style)
        if metric == "wrongful_rate" and report["wrongful_limit"]:
            axes.axvline(report["wrongful_limit"], color="grey", linestyle="--", label="limit")
        axes.set(title=f"{title}, with 95% intervals", ylim=(len(languages) + 0.5, -0.5))
        axes.set_yticks(range(len(languages) + 1), ["overall", *languages])
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    handles = figure.axes[0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside lower center", ncols=4, frameon=False)
    return figure


def _actions(report: Figures) -> Figure:
    policy, messages = report["results"]["policy"], report["messages"]
    figure = Figure((13, 6.5), layout="constrained")
    top, bottom = figure.subplots(2, 3)
    bands = [f"from {edge:.2f}" for edge in (0, *BAND_EDGES)]
    _matrix(top[0], policy["actions_by_oracle"], ACTIONS, "the oracle's action")
    _matrix(top[1], policy["actions_by_label"], ("benign", "toxic"), "label")
    _matrix(top[2], policy["actions_by_score"], bands, "score")
    width = 1 / len(messages["scores"])
    bottom[0].bar(np.arange(0, 1, width), messages["scores"], width, align="edge")
    bottom[0].set(xlabel="score", ylabel="messages")
    lengths = {
        "thread_lengths": ("messages in a thread", "threads"),
        "toxic_runs": (f"an author's scores of {CLEAN_BELOW:.2f} or more in a row", "runs"),
    }
    for axes, (key, (across, up)) in zip(bottom[1:], lengths.items(), strict=True):
        axes.bar(range(1, len(messages[key])), messages[key][1:])
        axes.set(xlabel=across, ylabel=up)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def _matrix(axes: Axes, table: list[list[int]], rows: Sequence[str], by: str) -> None:
    counts = np.array(table)
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for (row, column), count in np.ndenumerate(counts):
        colour = "white" if shares[row, column] > 0.55 else "black"
        axes.text(column, row, f"{count:,}", ha="center", va="center", color=colour)
    axes.set_xticks(range(len(ACTIONS)), ACTIONS)
    axes.set_yticks(range(len(rows)), rows)
    axes.set(title=f"The policy's action by {by}")


def _scenarios(report: Figures) -> Figure:
    results = report["scenarios"]
    languages = list(results["policy"]["escalation"])
    rows = [*(("policy", language) for language in languages), ("teacher", languages[0])]
    figure = Figure((9, len(SCENARIOS) * (0.75 + 0.22 * len(rows))), layout="constrained")
    for axes, name in zip(figure.subplots(len(SCENARIOS)), SCENARIOS, strict=True):
        scenario, labels = SCENARIOS[name], []
        for row, (actor, language) in enumerate(rows):
            own = results[actor][name][language]
            colours = [_COLOURS.get(action, "white") for action in own["actions"]]
            axes.barh(row, 0.94, 0.85, np.arange(len(colours)) - 0.47, color=colours)
            labels.append(f"{actor}, {language}: {'passes' if own['passed'] else 'FAILS'}")
        axes.set_yticks(range(len(rows)), labels)
        axes.set_xticks(range(len(scenario.scores)), [f"{s:.2f}" for s in scenario.scores])
        axes.set(ylim=(len(rows) - 0.5, -0.5), xlim=(-0.5, 12.5), frame_on=False)
        axes.set_title(f"{name.capitalize()}: {scenario.expected}", loc="left")
        axes.tick_params(length=0, labelsize="small")
    figure.axes[-1].set_xlabel("each message's score")
    patches = [Patch(color=colour, label=action) for action, colour in _COLOURS.items()]
    figure.legend(handles=patches, loc="outside lower center", ncols=len(ACTIONS), frameon=False)
    return figure
