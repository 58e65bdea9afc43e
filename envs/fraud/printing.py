"""The commands' results as plain text."""

from collections.abc import Mapping
from typing import Any

_MAX_CATEGORIES = 30  # of each label; the JSON has them all


def summary(fields: Mapping[str, Any]) -> str:
    """One field to a line, and one for each entry of a field that has several."""
    lines = []
    for name, value in fields.items():
        if isinstance(value, Mapping):
            entries = [f"  {key:<25} {entry}" for key, entry in value.items()]
            lines += [name, *entries[:_MAX_CATEGORIES]] if entries else []
        elif name != "format":
            lines.append(f"{name:<27} {'n/a' if value is None else value}")
    return "\n".join(lines)


def scores(report: Mapping[str, Any]) -> str:
    rows = [("", "count", "rate", "95% interval")]
    for name in ("detection", "false_alarms", "precision"):
        rows.append(_rate(name.replace("_", " "), report[name]))
        categories = report.get(f"per_category_{name}", {})
        largest = sorted(categories, key=lambda category: -categories[category]["of"])
        if len(categories) > 1:
            rows += [_rate(f"  {c}", categories[c]) for c in sorted(largest[:_MAX_CATEGORIES])]
    if (f1 := report["f1"])["mean"] is not None:
        rows.append(("F1", "", f"{f1['mean']:.3f}", f"{f1['low']:.3f} to {f1['high']:.3f}"))
    if report["unreadable"]["count"]:
        rows.append(_rate("unreadable, so flagged", report["unreadable"]))
    return f"{report['analyzer']}, flagging from {report['threshold']:g}\n\n{_aligned(rows)}"


def fit(held_out: Mapping[str, Mapping[str, tuple[int, float]]], left_out: int) -> str:
    rows: list[Any] = [("cross-validated", "scams", "detected", "benign", "flagged")]
    for source, labels in held_out.items():
        parts = (labels.get(label, (0, None)) for label in ("scam", "benign"))
        cells = [cell for size, share in parts for cell in (f"{size:,}", _percent(share))]
        rows.append((source, *cells))
    return f"{_aligned(rows)}\nLeft out as repeats, or as more text than is needed: {left_out:,}"


def _percent(share: float | None) -> str:
    return "n/a" if share is None else f"{share:.1%}"


def _rate(name: str, share: Mapping[str, Any]) -> tuple[str, str, str, str]:
    interval = f"{_percent(share['low'])} to {_percent(share['high'])}" if share["of"] else ""
    return name, f"{share['count']:,} of {share['of']:,}", _percent(share["mean"]), interval


def _aligned(rows: list[Any]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows
    )
