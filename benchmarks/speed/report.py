"""Measurements to rows of figures, and rows to Markdown."""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxrl.evaluation.intervals import student_t

from . import flops
from .contenders import CONTENDERS
from .workloads import SCORED_SEEDS, Workload

Measurement = Mapping[str, Any]


@dataclasses.dataclass
class Row:
    """One contender on one workload. Figures are medians over the repeats, or None if unknown.

    Attributes:
        speeds: What is compared, for each repeat: steps per second or, in a race, the inverse of
            the process's seconds. A repeat that missed a race's goal has speed 0.
        ratio: The median of `speeds` over that of `peer`, the fastest peer as shipped.
        share: Of the machine's matrix-product rate.
        score: "mean", "low" and "high" over "seeds" seeds, after "steps" steps of each.
    """

    workload: str
    contender: str
    speeds: list[float]
    process_seconds: float
    peak_megabytes: float
    steps: int | None = None
    steps_per_second: float | None = None
    compile_seconds: float | None = None
    share: float | None = None
    score: dict[str, Any] | None = None
    ratio: float | None = None
    peer: str | None = None


def summarise(
    workloads: Mapping[str, Workload], measurements: Sequence[Measurement], gigaflops: float
) -> list[Row]:
    done = [m for m in measurements if "error" not in m]
    rows = []
    for name, workload in workloads.items():
        timed = [m for m in done if m["workload"] == name and m["repeat"] is not None]
        group = [
            _row(workload, runs, gigaflops)
            for contender in workload.contenders
            if (runs := [m for m in timed if m["contender"] == contender])
        ]
        for row in group:
            row.score = _score(workload, row, done)
        _add_ratios(group)
        rows += group
    return rows


def _row(workload: Workload, runs: Sequence[Measurement], gigaflops: float) -> Row:
    def median(key: str) -> Any:
        return None if runs[0].get(key) is None else statistics.median(run[key] for run in runs)

    names = runs[0]["workload"], runs[0]["contender"]
    row = Row(*names, [], median("process_seconds"), median("peak_megabytes"))
    if not workload.steps:
        return row
    row.speeds = [run["steps"] / run["seconds"] for run in runs]
    row.steps, row.compile_seconds = runs[0]["steps"], median("compile_seconds")
    row.steps_per_second = statistics.median(row.speeds)
    if workload.goal:
        row.speeds = [(run["scores"][0] >= workload.goal) / run["process_seconds"] for run in runs]
    else:
        row.share = row.steps_per_second * flops.per_step(workload) / (gigaflops * 1e9)
    return row


def _add_ratios(group: Sequence[Row]) -> None:
    speed = {row.contender: statistics.median(row.speeds) for row in group if row.speeds}
    peers = [name for name in speed if CONTENDERS[name].role == "peer" and speed[name]]
    if peers:
        fastest = max(peers, key=speed.__getitem__)
        for row in group:
            row.ratio, row.peer = speed[row.contender] / speed[fastest], fastest


def _score(workload: Workload, row: Row, done: Sequence[Measurement]) -> dict[str, Any] | None:
    runs = [
        run
        for run in done
        if run["workload"] in (row.workload, workload.scored_by)
        and run["contender"] == row.contender
    ]
    if workload.goal:
        # Each repeat of a race is another seed.
        scores, steps = [run["scores"][0] for run in runs], runs[0]["steps"]
    elif many := [run for run in runs if len(run.get("scores", ())) >= SCORED_SEEDS]:
        scores, steps = many[0]["scores"], many[0]["steps"] // len(many[0]["scores"])
    else:
        return None
    mean, low, high = student_t(np.array(scores, float))
    bounds = {"low": low, "high": high} if len(scores) > 1 else {}
    return {"mean": mean, **bounds, "seeds": len(scores), "steps": steps}


def markdown(rows: Sequence[Row], results: Mapping[str, Any]) -> str:
    """The table, and below it the failures, the hardware and the versions."""
    header = [
        *(
            "Workload",
            "Contender",
            "Steps",
            "Steps/s",
            "Ratio to the faster peer",
            "Share of limit",
        ),
        *("Compile (s)", "Process (s)", "Peak (MB)", "Final score [95%] (seeds × steps)"),
    ]
    cells = [header, ["---"] * 2 + ["--:"] * 7 + ["---"], *map(_cells, rows)]
    lines = [f"| {' | '.join(line)} |" for line in cells]
    machine = results["machine"]
    device = "" if machine["backend"] == "cpu" else f", {machine['device']}"
    lines += [
        "",
        f"- {machine['processor']}, {machine['cores']} cores{device}; {machine['system']}.",
        f"- Limit: {machine['gigaflops']:,.0f} GFLOP/s in a large float32 matrix product.",
        f"- Scale {results['scale']:g}. Medians over the repeats, with their range in brackets.",
    ]
    for environment, versions in results["versions"].items():
        lines.append(f"- {environment}: {', '.join(f'{k} {v}' for k, v in versions.items())}.")
    failed = [m for m in results["measurements"] if "error" in m]
    return "\n".join(
        lines + [f"- **Failed**: {m['contender']} on {m['workload']}." for m in failed]
    )


def _cells(row: Row) -> list[str]:
    def shown(value: float | None, form: str) -> str:
        return "" if value is None else form.format(value)

    speed, score = shown(row.steps_per_second, "{:,.0f}"), ""
    if row.share is not None and len(row.speeds) > 1:
        speed += f" ({min(row.speeds):,.0f} to {max(row.speeds):,.0f})"
    if row.score:
        bounds = " [{low:.4g}, {high:.4g}]" if "low" in row.score else ""
        score = ("{mean:.4g}" + bounds + " ({seeds} × {steps:,})").format(**row.score)
    ratio = shown(row.ratio, "{:.2f}×")
    if missed := row.speeds.count(0):
        ratio += f" (missed the goal {missed} of {len(row.speeds)} times)"
    return [
        row.workload,
        row.contender,
        shown(row.steps, "{:,}"),
        speed,
        ratio,
        shown(row.share, "{:.1%}"),
        shown(row.compile_seconds, "{:.1f}"),
        shown(row.process_seconds, "{:.2f}"),
        shown(row.peak_megabytes, "{:,.0f}"),
        score,
    ]
