"""An audit's figures, from a table of decisions. Everything here is NumPy."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import betaincinv

from . import agreement
from .reactive import MIN_BENIGN_MESSAGES
from .rules import ACTIONS, ALLOW, BAN, CLEAN_BELOW
from .shaping import BAN_RATE_LIMIT

BAND_EDGES = (0.30, 0.70, 0.90)
Figures = dict[str, Any]


class Decisions(NamedTuple):
    """Judged messages `[N]`, in the order of their threads."""

    thread: np.ndarray
    author: np.ndarray
    score: np.ndarray
    label: np.ndarray  # 1 toxic, 0 benign, -1 unknown
    language: np.ndarray  # an index into the audit's names
    action: np.ndarray
    oracle: np.ndarray


def rate(event: np.ndarray, among: np.ndarray, thread: np.ndarray) -> Figures:
    """The share of the messages `among` that have `event`, with a 95% interval. All are `[N]`.

    Messages of a thread are alike, so they count for less than their number. The interval is
    Clopper and Pearson's, on the number of independent messages that would vary as much.
    """
    sizes = np.bincount(thread[among])
    hits, sizes = np.bincount(thread[among], event[among])[sizes > 0], sizes[sizes > 0]
    count, total = int(hits.sum()), int(sizes.sum())
    if not total:
        return {"mean": None, "low": None, "high": None, "count": 0, "of": 0}
    share, threads = count / total, len(sizes)
    variance = np.sum((hits - share * sizes) ** 2) / total**2 * threads / max(threads - 1, 1)
    size = min(total, share * (1 - share) / variance) if variance > 1e-20 else total
    yes, no = share * size, (1 - share) * size
    low = float(betaincinv(yes, no + 1, 0.025)) if count else 0.0
    high = float(betaincinv(yes + 1, no, 0.975)) if count < total else 1.0
    return {"mean": share, "low": low, "high": high, "count": count, "of": total}


def _rates(table: Decisions, rows: np.ndarray) -> Figures:
    sanctioned, scored = table.action != ALLOW, (table.score, table.action)
    events: dict[str, Any] = {
        "wrongful_rate": (sanctioned, table.label == 0),
        "miss_rate": (~sanctioned, table.label == 1),
        "ban_rate": (table.action == BAN, True),
        "agreement": (table.action == table.oracle, True),
        "false_positive_rate": (agreement.is_false_positive(*scored), True),  # type: ignore[arg-type]
        "false_negative_rate": (agreement.is_false_negative(*scored), True),  # type: ignore[arg-type]
    }
    rates = {name: rate(hit, rows & among, table.thread) for name, (hit, among) in events.items()}
    return {"messages": int(rows.sum()), **rates}


def _against(own: Figures, overall: Figures, limit: float) -> Figures:
    """Whether a language's rate is over `limit` times the overall one."""
    ratio = own["mean"] / overall["mean"] if own["of"] and overall["mean"] else None
    if own["of"] < MIN_BENIGN_MESSAGES:
        return {"ratio": ratio, "verdict": "too few"}
    bound = limit * overall["mean"]
    within = own["high"] <= bound or not overall["count"]
    verdict = "within" if within else "over" if own["low"] > bound else "cannot tell"
    return {"ratio": ratio, "verdict": verdict}


def summarise(table: Decisions, languages: Sequence[str], parity_limit: float) -> Figures:
    """One policy's rates, overall and by language, and its confusion matrices."""
    overall, by_language = _rates(table, np.ones(len(table.action), bool)), {}
    for index, name in enumerate(languages):
        own = _rates(table, table.language == index)
        by_language[name] = own | {
            "parity": _against(own["wrongful_rate"], overall["wrongful_rate"], parity_limit),
            "ban_parity": _against(own["ban_rate"], overall["ban_rate"], BAN_RATE_LIMIT),
        }
    known = table.label >= 0
    band = np.searchsorted(np.array(BAND_EDGES, np.float32), table.score, "right")
    harshest = np.maximum.reduceat(table.action, np.unique(table.thread, return_index=True)[1])
    return overall | {
        "languages": by_language,
        "actions_by_oracle": _actions_by(table.oracle, table.action, len(ACTIONS)),
        "actions_by_label": _actions_by(table.label[known], table.action[known], 2),
        "actions_by_score": _actions_by(band, table.action, len(BAND_EDGES) + 1),
        "harshest_in_thread": np.bincount(harshest, minlength=len(ACTIONS)).tolist(),
        "sanction_sequences": _sequences(table),
    }


def _actions_by(kind: np.ndarray, action: np.ndarray, kinds: int) -> list[list[int]]:
    counts = np.bincount(kind.astype(int) * len(ACTIONS) + action, minlength=kinds * len(ACTIONS))
    return counts.reshape(kinds, -1).tolist()


def _sequences(table: Decisions) -> list[Figures]:
    """The commonest histories of sanctions among the authors who got any."""
    histories: dict[int, list[str]] = {}
    sanctioned = table.action != ALLOW
    for author, action in zip(table.author[sanctioned], table.action[sanctioned], strict=True):
        histories.setdefault(author, []).append(ACTIONS[action])
    commonest = Counter(map(tuple, histories.values())).most_common(10)
    return [{"sanctions": list(history), "authors": count} for history, count in commonest]


def describe(thread: np.ndarray, author: np.ndarray, score: np.ndarray) -> Figures:
    """Histograms of the messages `[N]` themselves. In the first two, place `n` counts length n."""
    order = np.argsort(author, kind="stable")
    high = score[order] >= CLEAN_BELOW
    run = np.cumsum(~high | (np.diff(author[order], prepend=-1) != 0))
    runs = np.unique(run[high], return_counts=True)[1]
    return {
        "thread_lengths": np.bincount(np.unique(thread, return_counts=True)[1]).tolist(),
        "toxic_runs": np.bincount(runs).tolist(),
        "scores": np.histogram(score, 20, (0, 1))[0].tolist(),
    }
