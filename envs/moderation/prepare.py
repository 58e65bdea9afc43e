"""From a user's chat log to the folder that the moderation environments train on."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from jaxrl.core.errors import UserError, suggest

from ..text.scripts import main_scripts
from . import dataset
from .dataset import MAX_GROUPS, MAX_THREAD_LENGTH, OTHER_LANGUAGE, SPLITS, ChatLog, PathLike
from .prepare_groups import OTHER, Grouping, choose_groups, commonest, language_indices
from .prepare_input import Messages, read_messages
from .prepare_splits import cut_threads, deal_threads, number_users
from .prepare_summary import Prepared
from .scorer import FOLDS, Scorer, fit_scorer

SHARES = (0.7, 0.15, 0.15)  # of messages, for each of SPLITS
_BENIGN_BELOW = 0.30  # stands in for the labels of a log that has none


def prepare(
    log: PathLike,
    out: PathLike,
    *,
    columns: Mapping[str, str | None] | None = None,
    scorer: str = "auto",
    group_by: str = "auto",
    seed: int = 0,
    overwrite: bool = False,
) -> Prepared:
    """Splits a chat log by thread, scores its messages and writes the folder `out`.

    Args:
        log: A CSV, TSV, JSON Lines or Parquet file with one row a message.
        out: A new or empty folder.
        columns: Names for any of thread, user, text, label, score, language and order. The others
            are found by their usual names; "none" ignores a column.
        scorer: "column" uses the log's scores and "fit" fits a scorer to its labels. "auto" uses
            the scores unless there are none or they only repeat the labels.
        group_by: "language", "script", or "auto" for language if the log has that column.
        seed: Fixes the split and the folds.
        overwrite: Whether an earlier prepared log at `out` may be replaced.
    """
    _check_options(scorer, group_by, seed)
    dataset.check_destination(out, overwrite=overwrite)
    messages = read_messages(Path(log), columns or {}, scorer)
    rng = np.random.default_rng(seed)
    try:
        group_by, origin = _origins(messages, group_by)
        split = _split(messages, origin, rng)
        grouping = choose_groups(group_by, origin, _benign(messages), split)
        group = grouping.indices(origin)
        fitted, score = _score(messages, split, group, grouping, rng)
    except UserError as error:
        raise UserError(f"{log}: {error}") from None

    thread = cut_threads(messages.thread, MAX_THREAD_LENGTH)
    language = np.full(len(thread), OTHER_LANGUAGE)
    if messages.language is not None:
        language = language_indices(messages.language)
    user = number_users(thread, messages.user)
    chat = ChatLog(thread, user, score, messages.label, group, language, split, grouping.names)
    notes = (*messages.notes, *_notes(messages, origin, grouping))
    dataset.save(
        chat,
        out,
        scorer=None if fitted is None else fitted.arrays(),
        details={
            "columns": messages.columns,
            "group_by": group_by,
            "seed": int(seed),
            "dropped": messages.dropped,
            "notes": notes,
        },
        overwrite=overwrite,
    )
    return Prepared(str(out), chat, messages.columns, group_by, messages.dropped, notes)


def _check_options(scorer: str, group_by: str, seed: int) -> None:
    for name, value, known in (
        ("scorer", scorer, ("auto", "column", "fit")),
        ("group_by", group_by, ("auto", "language", "script")),
    ):
        if value not in known:
            raise UserError(f"Unknown {name} '{value}'. {suggest(value, known)}")
    if seed < 0:
        raise UserError(f"The seed must be 0 or more, not {seed}.")


def _origins(messages: Messages, group_by: str) -> tuple[str, np.ndarray]:
    """What the groups are made of, and each message's language or script."""
    if group_by != "script" and messages.language is not None:
        return "language", messages.language
    if group_by != "language" and messages.text is not None:
        return "script", main_scripts(messages.text)
    if group_by == "auto":
        return "language", np.full(len(messages.thread), OTHER, object)
    role = "language" if group_by == "language" else "text"
    raise UserError(f"--group-by {group_by} needs a {role} column. Name it with --{role}-column.")


def _benign(messages: Messages) -> np.ndarray:
    if messages.score is not None and np.all(messages.label < 0):
        return messages.score < _BENIGN_BELOW
    return messages.label == 0


def _split(messages: Messages, origin: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    threads = len(np.unique(messages.thread))
    if threads < len(SPLITS):
        raise UserError(
            f"column '{messages.columns['thread']}' holds {threads} thread(s), and training, "
            "validation and test each need their own. Add conversations, or give --thread-column "
            "a finer id, such as channel and day."
        )
    common = commonest(origin, MAX_GROUPS)
    source = Grouping("", common, rest=len(common)).indices(origin)
    verdict = np.where(_benign(messages), 0, np.where(messages.label == 1, 1, 2))
    return deal_threads(messages.thread, 3 * source + verdict, SHARES, rng)


def _score(
    messages: Messages,
    split: np.ndarray,
    group: np.ndarray,
    grouping: Grouping,
    rng: np.random.Generator,
) -> tuple[Scorer | None, np.ndarray]:
    if messages.score is not None:
        return None, messages.score
    assert messages.text is not None
    train = split == 0
    thread = messages.thread[train]
    if len(np.unique(thread)) < FOLDS:  # a few long channels
        thread = cut_threads(thread, MAX_THREAD_LENGTH)
    fold = np.full(len(split), FOLDS)
    fold[train] = deal_threads(thread, messages.label[train] + 1, [1 / FOLDS] * FOLDS, rng)
    return fit_scorer(messages.text, messages.label, fold, group, grouping, rng)


def _notes(messages: Messages, origin: np.ndarray, grouping: Grouping) -> list[str]:
    notes = []
    if long := int(np.sum(np.bincount(messages.thread) > MAX_THREAD_LENGTH)):
        notes.append(f"{long:,} thread(s) over {MAX_THREAD_LENGTH} messages were cut into pieces.")
    if 0 < (unknown := int(np.sum(messages.label < 0))) < len(origin):
        notes.append(f"{unknown:,} message(s) have no label.")
    rare = sorted(set(origin) - set(grouping.names))
    if len(grouping.names) == 1:
        notes.append(
            f"No two {grouping.by}s have enough benign messages to compare, "
            "so the parity limit has no effect."
        )
    elif rare:
        listed = ", ".join(rare[:8]) + (f" and {len(rare) - 8} more" if len(rare) > 8 else "")
        notes.append(f"Too rare to compare, so in '{grouping.names[grouping.rest]}': {listed}.")
    return notes
