"""Reads a user's chat log into sorted arrays, and checks its ids and scores."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jaxrl.core.errors import UserError, suggest
from jaxrl.data.tables import Table, column_names, find_column, read_table, require_column

from .prepare_columns import COLUMNS, NO_COLUMN
from .prepare_groups import language_codes

_TOXIC_WORDS = ("toxic", "abusive", "offensive")
_BENIGN_WORDS = (
    *("benign", "ok", "clean", "neutral", "normal"),
    *(f"{no}{gap}{word}" for no in ("non", "not") for gap in ("", *" -_") for word in _TOXIC_WORDS),
)


@dataclass(frozen=True, eq=False)
class Messages:
    """Arrays `[N]`, sorted by thread and order."""

    thread: np.ndarray
    user: np.ndarray
    label: np.ndarray
    text: np.ndarray | None
    language: np.ndarray | None  # codes
    score: np.ndarray | None  # None when the texts are to be scored
    columns: dict[str, str]  # the file's column for each role that was used
    dropped: dict[str, int]  # rows left out, by what they lack
    notes: list[str]


def read_messages(path: Path, chosen: Mapping[str, str | None], scorer: str) -> Messages:
    """`chosen` names columns by role; `scorer` is 'auto', 'column', 'fit' or 'model'."""
    from_text = scorer in ("fit", "model")
    columns = _find_columns(path, {**chosen, "score": NO_COLUMN} if from_text else chosen)
    if scorer == "model" and "text" not in columns:
        raise UserError(f"{path} has no text for --scorer-model to read. Use --text-column.")
    table = read_table(path, columns.values())
    label = np.full(len(table), -1, np.int8)
    if "label" in columns:
        label = read_labels(table, columns["label"])
    text = table.text(columns["text"]) if "text" in columns else None
    thread, user = _sorted_ids(table, columns["thread"]), _sorted_ids(table, columns["user"])
    lacking = {"thread id": thread < 0, "user id": user < 0}

    score, notes = (None, []) if scorer == "model" else _read_score(table, columns, label, scorer)
    if score is None:
        columns.pop("score", None)
        lacking["text"] = np.asarray(text == "")
    kept, dropped = _drop(table, lacking)
    if score is not None:
        problem = "the score is missing. Fill it in, or fit a scorer with --scorer fit."
        table.require(~(kept & np.isnan(score)), columns["score"], problem)

    rows = _sort_rows(table, columns, thread, np.flatnonzero(kept))
    tags = table.text(columns["language"]) if "language" in columns else None
    return Messages(
        thread=thread[rows],
        user=user[rows],
        label=label[rows],
        text=None if text is None else text[rows],
        language=None if tags is None or not any(tags) else language_codes(tags[rows]),
        score=None if score is None else score[rows],
        columns=columns,
        dropped=dropped,
        notes=notes,
    )


def read_labels(table: Table, name: str) -> np.ndarray:
    """`[N]`: 1 for toxic, 0 for benign and -1 for a blank."""
    return table.flags(name, missing=-1, true=_TOXIC_WORDS, false=_BENIGN_WORDS)


def _find_columns(path: Path, chosen: Mapping[str, str | None]) -> dict[str, str]:
    for role in chosen.keys() - COLUMNS.keys():
        raise UserError(f"'{role}' is not a column of a chat log. {suggest(role, COLUMNS)}")
    known = column_names(path)
    named = {
        role: require_column(path, name, known)
        for role, name in chosen.items()
        if name and name != NO_COLUMN
    }
    free = [name for name in known if name not in named.values()]
    columns = {}
    for role, (meaning, usual) in COLUMNS.items():
        guesses = (find_column(name, free) for name in usual.split() if not chosen.get(role))
        if name := named.get(role) or next(filter(None, guesses), None):
            columns[role] = name
        elif role in ("thread", "user"):
            raise UserError(
                f"{path} has no column '{role}_id' ({meaning}). Name it with --{role}-column. "
                + suggest(f"{role}_id", known)
            )
    return columns


def _sorted_ids(table: Table, name: str) -> np.ndarray:
    """Codes in the order of the ids' text, so that the order of rows cannot change the split."""
    codes, ids = table.ids(name, missing=-1)
    rank = np.argsort(np.argsort(np.array(ids, object)))
    return np.append(rank, -1)[codes]


def _drop(table: Table, lacking: dict[str, np.ndarray]) -> tuple[np.ndarray, dict[str, int]]:
    kept, dropped = np.ones(len(table), bool), {}
    for what, rows in lacking.items():
        if count := int(np.sum(kept & rows)):
            dropped[what] = count
        kept &= ~rows
    if not kept.any():
        raise UserError(f"Every row of {table.path} lacks its {' or '.join(dropped)}. Fill it in.")
    return kept, dropped


def _read_score(
    table: Table, columns: dict[str, str], label: np.ndarray, scorer: str
) -> tuple[np.ndarray | None, list[str]]:
    """The user's scores, or None if a scorer should be fitted, and what to tell the user."""
    name = columns.get("score")
    score = np.full(len(table), np.nan) if name is None else table.numbers(name, missing=np.nan)
    absent = "labels" if np.all(label < 0) else None if "text" in columns else "text"
    flag = "--label-column" if absent == "labels" else "--text-column"
    if name is None or np.isnan(score).all():
        if scorer == "fit" and absent:
            raise UserError(f"{table.path} has no {absent} to fit a scorer to. Use {flag}.")
        if scorer == "column" or absent:
            other = f", and no {absent} to fit a scorer to ({flag})" if absent else ""
            raise UserError(f"{table.path} has no scores (name them with --score-column){other}.")
        return None, []

    outside = np.flatnonzero((score < 0) | (score > 1))
    if len(outside):
        raise table.error(
            int(outside[0]),
            name,
            f"the score {score[outside[0]]:.10g} is outside [0, 1]. Rescale the column or, if it "
            "is not a toxicity score, use --score-column or --scorer fit.",
        )
    if not _repeats_label(score, label):
        return score, []
    finding = f"Column '{name}' only repeats the label '{columns['label']}'"
    if scorer == "column":
        return score, [f"{finding}, so a policy trained on it will look better than it is."]
    if absent:
        raise UserError(
            f"{table.path}: {finding}, and there is no text to fit a scorer to. Name a real score "
            "with --score-column or the text with --text-column, or insist with --scorer column."
        )
    return None, [f"{finding}, which would give the answer away. A scorer was fitted instead."]


def _repeats_label(score: np.ndarray, label: np.ndarray) -> bool:
    """Whether each label has a score of its own, give or take a few corrected rows."""
    usual = []
    for value in (0, 1):
        scores = score[(label == value) & ~np.isnan(score)]
        if not len(scores):
            return False
        mode, count = Counter(scores.tolist()).most_common(1)[0]
        if count < 0.98 * len(scores):
            return False
        usual.append(mode)
    return usual[0] != usual[1]


def _sort_rows(
    table: Table, columns: dict[str, str], thread: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    if "order" not in columns:
        return rows[np.argsort(thread[rows], kind="stable")]
    order = table.times(columns["order"])
    if order[0] > order[-1] and np.all(np.diff(order) <= 0):
        rows = rows[::-1]  # A newest-first export lists messages of the same second that way too.
    rows = rows[np.lexsort((order[rows], thread[rows]))]
    _refuse_shared_ids(table, columns, thread[rows], order[rows], rows)
    return rows


def _refuse_shared_ids(
    table: Table, columns: dict[str, str], thread: np.ndarray, order: np.ndarray, rows: np.ndarray
) -> None:
    """Times may tie, but two messages at one position mean that conversations share an id."""
    starts = np.append(True, np.diff(thread) != 0)
    step = np.diff(order, prepend=np.nan)
    counts_up = np.where(starts, np.isin(order, (0, 1)), np.isin(step, (0, 1)))
    repeated = np.flatnonzero(~starts & (step == 0))
    if len(repeated) and counts_up.mean() > 0.95:
        raise table.error(
            rows[repeated[0]],
            columns["order"],
            f"this thread already has a message at position {order[repeated[0]]:g}, so a row is "
            f"repeated or two conversations share a '{columns['thread']}'. Remove the repeat or "
            f"give each its own id; --order-column {NO_COLUMN} keeps the rows as they stand.",
        )
