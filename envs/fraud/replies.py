"""Reading a language model's verdict."""

import json
import re
from typing import Any, NamedTuple

SIGNALS = (
    *("urgency", "impersonation", "info_request", "suspicious_link", "unusual_amount"),
    *("unknown_sender", "authority", "fear", "greed", "empathy", "financial_lure"),
)
MAX_EXPLANATION = 300

# The number must end there: "1 out of 10", "1/5" and "1%" are no score of 1, nor "0,9" one of 0.
_LOOSE_SCORE = re.compile(
    r"""\bscore["'*]*\s*[:=][\s*]*["']?(-?(?:\d+\.?\d*|\.\d+)(?:e-?\d+)?)"""
    r"(?![\w%]|[.,]\d|\s*(?:/|%|-\s*\d|out of\b|to \d))",
    re.IGNORECASE,
)


class Reply(NamedTuple):
    score: float | None  # None if the reply gives none from 0 to 1
    signals: list[str]
    explanation: str


def read_reply(text: str) -> Reply:
    """From the first JSON object that has a score, or else from words such as "score: 0.8"."""
    found = _first_verdict(text)
    if found is None:
        loose = _LOOSE_SCORE.search(text)
        signals = [name for name in SIGNALS if re.search(rf"\b{name}\b", text)]
        return Reply(_score(loose and loose[1]), signals, "")
    given = found.get("signals")
    named = {str(name).strip().lower() for name in (given if isinstance(given, list) else [given])}
    explanation = str(found.get("explanation") or "")[:MAX_EXPLANATION]
    return Reply(_score(found["score"]), [name for name in SIGNALS if name in named], explanation)


def _first_verdict(text: str) -> dict[str, Any] | None:
    for brace in re.finditer("{", text):
        try:
            found, _ = json.JSONDecoder().raw_decode(text, brace.start())
        except (ValueError, RecursionError):
            continue
        if "score" in found:
            return found
    return None


def _score(given: Any) -> float | None:
    try:
        score = float(given)
    except (TypeError, ValueError, OverflowError):
        return None
    return score if 0 <= score <= 1 and not isinstance(given, bool) else None
