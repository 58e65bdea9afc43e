"""Scripts from a user's files: templates, scenarios, or a table of labelled messages."""

import functools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pydantic

from jaxrl.core.errors import UserError

from .names import INTENTS, SCAM_WORDS
from .scripts import Message, Script
from .templates import Text, first_problem, read_templates

SHIPPED = Path(__file__).with_name("bank.json")

_COLUMNS = {
    "text": "text message message_text sms body content msg v2",
    "label": "is_scam scam label is_fraud fraud class target v1",
    "conversation": "conversation_id conversation thread_id thread chat_id dialogue_id script_id",
    "order": "turn position message_index timestamp time",
    "sender": "sender role speaker",
    "category": "category",
    "intent": "intent",
    "asks": "asks",
}
_BENIGN_WORDS = ("benign", "ham", "legit", "legitimate", "genuine", "safe", "normal")
_RECIPIENTS = ("victim", "recipient")


class _Line(pydantic.BaseModel):
    sender: str = ""
    text: Text


class _Truth(pydantic.BaseModel):
    is_scam: bool
    category: str | None = None


class _Scenario(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(coerce_numbers_to_str=True)

    id: str | None = None
    attack_sequence: list[_Line]
    ground_truth: _Truth


def read_scripts(path: str | os.PathLike[str] | None = None) -> list[Script]:
    """The scripts of a file, of a folder's template files, or of the shipped bank."""
    if path is None:
        return list(_shipped())
    path = Path(path)
    if path.is_dir():
        if not (files := sorted(f for f in path.iterdir() if f.suffix.lower() == ".json")):
            raise UserError(f"{path} holds no .json template file. Name a file instead.")
        return [script for file in files for script in read_scripts(file)]
    if not path.exists():
        raise UserError(
            f"{path} does not exist. Name a template file, a folder of them or a table."
        )
    if path.suffix.lower() not in (".json", ".jsonl", ".ndjson"):
        return _read_table(path)
    records = _records(path)
    _, first = next(records, (0, None))
    if isinstance(first, dict) and "templates" in first:
        if extra := next(records, None):
            raise UserError(f"{path}, line {extra[0]}: more follows the templates. Remove it.")
        return read_templates(path, first)
    sample = first[0] if isinstance(first, list) and first else first
    if isinstance(sample, dict) and {"attack_sequence", "ground_truth"} & set(sample):
        listed = isinstance(first, list)
        rows = enumerate(first, 1) if isinstance(first, list) else _records(path)
        return [_scenario(path, f"{'item' if listed else 'line'} {n}", row) for n, row in rows]
    if isinstance(sample, dict) and {"opener", "turns"} & set(sample):
        raise UserError(f'{path} holds bare templates. Wrap them as {{"templates": [...]}}.')
    return _read_table(path)


@functools.cache
def _shipped() -> tuple[Script, ...]:
    return tuple(read_scripts(SHIPPED))


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None


def _records(path: Path) -> Iterator[tuple[int, Any]]:
    """Each top-level JSON value, with the line on which it starts."""
    text = read_text(path)
    decoder, end, start, line = json.JSONDecoder(), 0, 0, 1
    while True:
        while text[end : end + 1].isspace():
            end += 1
        if end == len(text):
            return
        line, start = line + text.count("\n", start, end), end
        try:
            record, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            problem = f"line {error.lineno}, column {error.colno}: {error.msg}"
            raise UserError(f"{path} is not valid JSON at {problem}. Correct it.") from None
        except RecursionError:
            raise UserError(f"{path}, line {line}: the JSON is nested too deeply.") from None
        yield line, record


def _scenario(path: Path, place: str, record: Any) -> Script:
    try:
        scenario = _Scenario.model_validate(record)
    except pydantic.ValidationError as error:
        raise UserError(f"{path}, {place}: {first_problem(error)}") from None
    lines = [x for x in scenario.attack_sequence if x.sender.strip().lower() not in _RECIPIENTS]
    if not lines:
        raise UserError(f"{path}, {place}: only the victim speaks. Add the sender's messages.")
    truth = scenario.ground_truth
    category = (truth.category or "").strip().lower() or _plain(truth.is_scam)
    messages = tuple(Message(line.text) for line in lines)
    return Script(scenario.id or place, category, truth.is_scam, messages)


def _plain(scam: bool) -> str:
    return "scam" if scam else "benign"


def _find_columns(path: Path) -> dict[str, str]:
    from jaxrl.data.tables import column_names, find_column

    known, found = column_names(path), {}
    for role, usual in _COLUMNS.items():
        if name := next(filter(None, (find_column(n, known) for n in usual.split())), None):
            found[role] = name
        elif role in ("text", "label"):
            raise UserError(
                f"{path} has no '{role}' column among {', '.join(map(repr, known[:12]))}. "
                'Rename one, or give a JSON object with a list of "templates".'
            )
    return found


def _read_table(path: Path) -> list[Script]:
    from jaxrl.data.tables import read_table

    column = _find_columns(path)
    table = read_table(path, column.values())

    def words(role: str) -> np.ndarray:
        codes, names = table.labels(column[role]) if role in column else ([0] * len(table), [""])
        return np.array([name.lower() for name in names], object)[codes]

    texts, intents = table.text(column["text"]), words("intent")
    sent = ~np.isin(words("sender"), _RECIPIENTS)
    if not sent.any():
        raise UserError(f"{path}: only the victim speaks. Add the senders' messages.")
    table.require(~sent | (texts != ""), column["text"], "the text is empty. Remove the row.")
    label = table.flags(column["label"], missing=-1, true=SCAM_WORDS, false=_BENIGN_WORDS)
    table.require(~sent | (label >= 0), column["label"], "the label is missing. Write 1 or 0.")
    if "intent" in column:
        problem = f"leave it blank or write one of {', '.join(INTENTS)}."
        table.require(np.isin(intents, ("", *INTENTS)), column["intent"], problem)
    asks = table.flags(column["asks"], missing=-1) if "asks" in column else np.full(len(table), -1)
    categories, spelled = words("category"), words("label")
    categories = np.where(np.isin(spelled, SCAM_WORDS) & (categories == ""), spelled, categories)

    owner, names = np.arange(len(table)), [str(row + 1) for row in range(len(table))]
    order = owner
    if "conversation" in column:
        owner, names = table.ids(column["conversation"])
        order = table.times(column["order"]) if "order" in column else order
    rows = np.lexsort((order, owner))
    rows = rows[sent[rows]]
    messages = [
        Message(text, intent or None, None if ask < 0 else bool(ask))
        for text, intent, ask in zip(texts[rows], intents[rows], asks[rows].tolist(), strict=True)
    ]
    starts = np.flatnonzero(np.diff(owner[rows], prepend=-1)).tolist()
    # A conversation is a scam if any of its messages is, and the first of those names its category.
    labels, scripts = label[rows].tolist(), []
    for start, end in zip(starts, [*starts[1:], len(rows)], strict=True):
        scam = 1 in labels[start:end]
        row = rows[labels.index(1, start) if scam else start]
        category = categories[row] or _plain(scam)
        scripts.append(Script(names[owner[row]], category, scam, tuple(messages[start:end])))
    return scripts
