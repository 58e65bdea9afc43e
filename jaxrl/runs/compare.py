"""`compare`: several runs' learning curves in one picture, and the table behind it."""

import csv
import dataclasses
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxrl.core.errors import UserError, suggest
from jaxrl.runs import catalogue, curves, notebook, series, sweeps
from jaxrl.runs.folder import RunFolder, read_record

MAX_CURVES = len(curves.COLOURS) * len(curves.DASHES)
_NOT_METRICS = {"stage", "seed", "update", "steps"}


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The two files, and what was drawn. In a notebook it displays as the picture."""

    picture: Path
    table: Path
    curves: dict[str, series.Series] = dataclasses.field(repr=False)

    def _repr_html_(self) -> str | None:
        return notebook.image(self.picture) if self.picture.suffix == ".png" else None


def compare(
    *paths: str | Path,
    out: str | Path | None = None,
    metric: str = "return",
    labels: Sequence[str] = (),
) -> Comparison:
    """Draw each run's mean over its seeds, with its 95% band, against environment steps.

    Args:
        paths: Run folders. A sweep stands for all its trials.
        out: A new .png or .pdf file. The table goes beside it, as .csv. By default the first of
            compare.png, compare-2.png, ... that is free.
        metric: A key of `metrics.jsonl`, such as "validation_return".
        labels: One for each path, in place of its name.
    """
    if not paths or len(labels) not in (0, len(paths)):
        raise UserError("Give at least one run, and either no labels or one for each run.")
    picture = _free_name(out)
    folders = [RunFolder.existing(path) for path in paths]
    names = list(labels) or [folder.path.name for folder in folders]
    if len(set(names)) < len(names):
        names = list(labels) or [str(path) for path in paths]
    runs = [run for pair in zip(names, folders, strict=True) for run in _runs(*pair, len(paths))]
    if len({name for name, *_ in runs}) < len(runs):
        raise UserError("Two of the runs have the same name. Give each its own --label.")
    if len(runs) > MAX_CURVES:
        raise UserError(
            f"That is {len(runs)} curves, and {MAX_CURVES} can be told apart. "
            "Name fewer, as in SWEEP/trials/0 SWEEP/trials/5."
        )
    found, played = {}, True
    for name, folder, summary in runs:
        lines = folder.read_metrics()
        _check_metric(metric, lines, folder)
        outline = catalogue.read(folder.recipe)
        seeds = range(outline["seed"], outline["seed"] + outline["seeds"])
        scored = read_record(summary) if summary.exists() else {}
        found[name] = series.of(lines, metric, seeds, series.failure_score(scored, metric))
        played &= all("episodes" in line for line in lines if metric in line)
    picture.parent.mkdir(parents=True, exist_ok=True)
    curves.draw_together(found, metric, picture, played=played)
    _write_table(found, metric, picture.with_suffix(".csv"))
    return Comparison(picture, picture.with_suffix(".csv"), found)


def _runs(name: str, folder: RunFolder, among: int) -> Iterator[tuple[str, RunFolder, Path]]:
    """Each curve's name and folder, and the summary that has its baselines."""
    if not folder.sweep.exists():
        yield name, folder, folder.whole().summary
        return
    for trial, values in enumerate(read_record(folder.sweep)["trials"]):
        label = sweeps.label(values)
        yield label if among == 1 else f"{name}: {label}", folder.trial(trial), folder.summary


def _free_name(out: str | Path | None) -> Path:
    def taken(picture: Path) -> list[Path]:
        return [path for path in (picture, picture.with_suffix(".csv")) if os.path.lexists(path)]

    if out is None:
        names = (Path(f"compare-{n}.png" if n > 1 else "compare.png") for n in itertools.count(1))
        return next(name for name in names if not taken(name)).resolve()
    picture = Path(out).expanduser().absolute()
    if picture.suffix.lower() not in (".png", ".pdf"):
        raise UserError(f"--out is {out}. It must end in .png or .pdf.")
    for path in taken(picture):
        raise UserError(f"{path} already exists. Remove it, or choose another --out.")
    return picture


def _check_metric(metric: str, lines: Sequence[series.Line], folder: RunFolder) -> None:
    if not lines and not folder.whole().summary.exists():
        raise UserError(f"{folder.path} has no metrics yet. Go on with `jaxrl resume`.")
    known = {name for line in lines for name in line} - _NOT_METRICS
    if lines and metric not in known:
        raise UserError(
            f"{folder.metrics} has no '{metric}' for --metric. {suggest(metric, known)}"
        )


def _write_table(found: dict[str, series.Series], metric: str, path: Path) -> None:
    with path.open("x", encoding="utf-8", newline="") as file:
        table = csv.writer(file)
        table.writerow(["run", "seed", "stage", "steps", _text(metric), "note"])
        for name, own in found.items():
            for column, seed in enumerate(own.seeds):
                cells = own.steps, own.values[:, column].tolist(), own.notes[:, column]
                rows = zip(map(_text, own.stages), *cells, strict=True)
                table.writerows([_text(name), seed, *row] for row in rows)


def _text(cell: str) -> str:
    """A spreadsheet would run it as a formula if it began with one of these."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
