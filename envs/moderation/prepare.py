"""From a user's chat log to the folder that the moderation environments train on."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from jaxrl.core.errors import UserError, suggest

from ..text.phrases import Phrases
from ..text.pretrained import Encoder
from ..text.scripts import main_scripts
from . import dataset
from .context import MAX_CONTEXT, embed, load_encoder, windows
from .dataset import MAX_GROUPS, MAX_THREAD_LENGTH, OTHER_LANGUAGE, SPLITS, ChatLog, PathLike
from .prepare_groups import OTHER, Grouping, choose_groups, commonest, language_indices
from .prepare_input import Messages, read_messages
from .prepare_splits import cut_threads, deal_threads, number_users
from .prepare_summary import Prepared
from .scorer import (
    FOLDS,
    MIN_TO_CALIBRATE,
    NGrams,
    Pretrained,
    Scorer,
    calibrate_scorer,
    can_calibrate,
    fit_scorer,
)

SHARES = (0.7, 0.15, 0.15)  # of messages, for each of SPLITS
_BENIGN_BELOW = 0.30  # stands in for the labels of a log that has none
MAX_EMBEDDED_NUMBERS = 2**29  # 2 GB, which training holds in memory

# The audit's naive baseline deletes a message with any of these. The list is model-written.
KEYWORDS = (
    *("idiot", "idiots", "moron", "stupid", "dumb", "loser", "trash", "scum", "pathetic", "ugly"),
    *("fuck", "fucking", "shit", "bitch", "bastard", "asshole", "kys"),
    *("shut up", "hate you", "kill you", "kill yourself"),
)


def prepare(
    log: PathLike,
    out: PathLike,
    *,
    columns: Mapping[str, str | None] | None = None,
    scorer: str = "auto",
    scorer_model: PathLike | None = None,
    scorer_label: str | None = None,
    calibrate: bool | None = None,
    embedding_model: PathLike | None = None,
    context: int = 3,
    keywords: PathLike | Iterable[str] = KEYWORDS,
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
        scorer_model: A pretrained classifier that scores the texts instead, by its Hugging Face
            name or its folder.
        scorer_label: Which of that model's outputs means toxic, if their names do not show it.
        calibrate: Whether to calibrate each group's scores on the training labels. By default a
            model's are if there are enough labels, and a column's are not.
        embedding_model: A pretrained encoder, whose embeddings `moderation-classic` observes.
        context: How many earlier messages of the thread are embedded with each.
        keywords: Phrases, or a file of them, for the audit's keyword filter.
        group_by: "language", "script", or "auto" for language if the log has that column.
        seed: Fixes the split and the folds.
        overwrite: Whether an earlier prepared log at `out` may be replaced.
    """
    _check_options(scorer, group_by, seed)
    _check_model_options(scorer, scorer_model, scorer_label, context)
    dataset.check_destination(out, overwrite=overwrite)
    phrases = Phrases(keywords)
    messages = read_messages(Path(log), columns or {}, "model" if scorer_model else scorer)
    # Both are loaded before either runs, so that a wrong name costs no wait.
    encoder = _encoder(embedding_model, messages, log) if embedding_model else None
    reader = Pretrained.choose(scorer_model, scorer_label) if scorer_model else None
    rng = np.random.default_rng(seed)
    try:
        group_by, origin = _origins(messages, group_by)
        benign = _benign(messages)
        split = _split(messages, origin, benign, rng)
        grouping = choose_groups(group_by, origin, benign, split)
        group = grouping.indices(origin)
        if reader is None and messages.score is None:
            fitted, score = _fit(messages, calibrate, split, group, grouping, rng)
        else:
            fitted, score = _calibrate(messages, reader, calibrate, split, group, grouping)
    except UserError as error:
        raise UserError(f"{log}: {error}") from None

    thread = cut_threads(messages.thread, MAX_THREAD_LENGTH)
    language = np.full(len(thread), OTHER_LANGUAGE)
    if messages.language is not None:
        language = language_indices(messages.language)
    user = number_users(thread, messages.user)
    keyword = embedding = None
    if messages.text is not None:
        keyword = np.array([phrases.occur_in(text) for text in messages.text])
        if encoder is not None:
            embedding = embed(encoder, windows(messages.thread, messages.text, context))
    arrays = thread, user, score, messages.label, group, language, split
    chat = ChatLog(*arrays, grouping.names, keyword, embedding)
    notes = (*messages.notes, *_notes(messages, origin, grouping))
    source = _source(fitted, messages)
    dataset.save(
        chat,
        out,
        scorer=None if fitted is None else fitted.arrays(),
        details={
            "columns": messages.columns,
            "group_by": group_by,
            "scores": source,
            "embedding": encoder and {"model": encoder.name, "context": int(context)},
            "seed": int(seed),
            "dropped": messages.dropped,
            "notes": notes,
        },
        overwrite=overwrite,
    )
    return Prepared(str(out), chat, messages.columns, group_by, messages.dropped, notes, source)


def _check_options(scorer: str, group_by: str, seed: int) -> None:
    for name, value, known in (
        ("scorer", scorer, ("auto", "column", "fit")),
        ("group_by", group_by, ("auto", "language", "script")),
    ):
        if value not in known:
            raise UserError(f"Unknown {name} '{value}'. {suggest(value, known)}")
    if seed < 0:
        raise UserError(f"The seed must be 0 or more, not {seed}.")


def _check_model_options(
    scorer: str, model: PathLike | None, label: str | None, context: int
) -> None:
    if model and scorer != "auto":
        raise UserError(f"--scorer {scorer} and --scorer-model are two sources. Give one.")
    if label and not model:
        raise UserError("--scorer-label names an output of --scorer-model. Give that too.")
    if not 0 <= context <= MAX_CONTEXT:
        raise UserError(f"--context must be from 0 to {MAX_CONTEXT} messages, not {context}.")


def _encoder(name: PathLike, messages: Messages, log: PathLike) -> Encoder:
    if messages.text is None:
        raise UserError(f"{log} has no text for --embedding-model to read. Use --text-column.")
    encoder = load_encoder(name)
    if len(messages.text) > (most := MAX_EMBEDDED_NUMBERS // encoder.size):
        raise UserError(
            f"{log} has {len(messages.text):,} messages, and at most {most:,} can be embedded "
            "with this model. Prepare a part of the log, or leave out --embedding-model."
        )
    return encoder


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
    if np.any(messages.label >= 0):
        return messages.label == 0
    if messages.score is None:  # A model scores them later, and most of any chat is benign.
        return np.ones(len(messages.label), bool)
    return messages.score < _BENIGN_BELOW


def _split(
    messages: Messages, origin: np.ndarray, benign: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    threads = len(np.unique(messages.thread))
    if threads < len(SPLITS):
        raise UserError(
            f"column '{messages.columns['thread']}' holds {threads} thread(s), and training, "
            "validation and test each need their own. Add conversations, or give --thread-column "
            "a finer id, such as channel and day."
        )
    common = commonest(origin, MAX_GROUPS)
    source = Grouping("", common, rest=len(common)).indices(origin)
    verdict = np.where(benign, 0, np.where(messages.label == 1, 1, 2))
    return deal_threads(messages.thread, 3 * source + verdict, SHARES, rng)


def _calibrate(
    messages: Messages,
    reader: Pretrained | None,
    calibrate: bool | None,
    split: np.ndarray,
    group: np.ndarray,
    grouping: Grouping,
) -> tuple[Scorer | None, np.ndarray]:
    """The scores of a pretrained model or else of the log's column, and what gives them again."""
    values = messages.text if reader else messages.score
    assert values is not None
    if reader is None and not calibrate:
        return None, values
    label = np.where((split == 0) & (calibrate is not False), messages.label, -1)
    if calibrate and not can_calibrate(label):
        raise UserError(
            f"--calibrate needs {MIN_TO_CALIBRATE} toxic and {MIN_TO_CALIBRATE} benign messages in "
            "the training split. Label more, or leave it out."
        )
    return calibrate_scorer(reader, values, label, group, grouping)


def _source(scorer: Scorer | None, messages: Messages) -> str:
    column = f"column '{messages.columns.get('score')}'"
    if scorer is None:
        return column
    if isinstance(scorer.reader, NGrams):
        return "fitted to the labels, out of fold"
    source = f"'{scorer.reader.label}' of {scorer.reader.model}" if scorer.reader else column
    unchanged = np.all(scorer.curves == (1, 0))
    return f"{source}, {'not calibrated' if unchanged else 'calibrated on the training labels'}"


def _fit(
    messages: Messages,
    calibrate: bool | None,
    split: np.ndarray,
    group: np.ndarray,
    grouping: Grouping,
    rng: np.random.Generator,
) -> tuple[Scorer | None, np.ndarray]:
    if calibrate is False:
        raise UserError("a fitted scorer is always calibrated. Leave out --no-calibrate.")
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
