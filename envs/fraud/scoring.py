"""An analyzer on a labelled file: each conversation is scored once, whole."""

import collections
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from . import choosing
from .analyzers import check_threshold, score_all
from .names import THRESHOLD, TIE
from .reading import read_scripts
from .replies import read_reply
from .scripts import Script

FORMAT = 1
_Z = 1.959964


def score(
    labelled: str | os.PathLike[str] | Sequence[Script],
    analyzer: str | Path | Callable[..., Any] = "rules",
    *,
    threshold: float = THRESHOLD,
) -> dict[str, Any]:
    """Counts, rates with 95% intervals, and a row for each conversation.

    An unreadable reply counts as a flag, and has the score None.
    """
    check_threshold(threshold)
    scripts = read_scripts(labelled) if isinstance(labelled, str | os.PathLike) else labelled
    chosen = choosing.choose(analyzer)
    found = score_all(chosen, [script.texts for script in scripts])
    flagged = found.unreadable | (found.scores >= threshold - TIE)
    scam = np.array([script.scam for script in scripts])
    caught, alarms = int((flagged & scam).sum()), int((flagged & ~scam).sum())
    groups = collections.defaultdict(list)
    rows = []
    for script, value, flag, answer in zip(
        scripts, found.scores.tolist(), flagged.tolist(), found.answers, strict=True
    ):
        groups[script.scam, script.category].append(flag)
        row = {"id": script.id, "category": script.category, "is_scam": script.scam}
        row |= {"score": None if math.isnan(value) else round(value, 4), "flagged": flag}
        if isinstance(answer, str):
            _, signals, explanation = read_reply(answer)
            row |= {"signals": signals, "explanation": explanation, "reply": answer}
        rows.append(row)

    def by_category(label: bool) -> dict[str, Any]:
        own = sorted((name, flags) for (kind, name), flags in groups.items() if kind == label)
        return {name: share(sum(flags), len(flags)) for name, flags in own}

    return {
        "format": FORMAT,
        "analyzer": chosen.name,
        "threshold": threshold,
        "detection": share(caught, int(scam.sum())),
        "false_alarms": share(alarms, int((~scam).sum())),
        "precision": share(caught, caught + alarms),
        "f1": _f1(caught, int(scam.sum()) + alarms),
        "unreadable": share(int(found.unreadable.sum()), len(scripts)),
        "per_category_detection": by_category(True),
        "per_category_false_alarms": by_category(False),
        **found.usage,
        "rows": rows,
    }


def share(count: int, of: int) -> dict[str, Any]:
    """With Wilson's interval. The figures are None if there is nothing to count."""
    if not of:
        return {"count": count, "of": of, "mean": None, "low": None, "high": None}
    centre = (count + _Z**2 / 2) / (of + _Z**2)
    radius = _Z * math.sqrt(count * (of - count) / of + _Z**2 / 4) / (of + _Z**2)
    low, high = max(0.0, centre - radius), min(1.0, centre + radius)
    return {"count": count, "of": of, "mean": count / of, "low": low, "high": high}


def _f1(caught: int, scam_or_flagged: int) -> dict[str, float | None]:
    """F1 rises with the share caught of all that is a scam or flagged, whose interval it takes."""
    overlap = share(caught, scam_or_flagged)
    return {k: (j := overlap[k]) and 2 * j / (1 + j) for k in ("mean", "low", "high")}
