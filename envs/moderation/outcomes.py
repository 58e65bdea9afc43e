"""Outcomes joined to live decisions by id, and the decision log that they make together."""

import functools
import itertools
import json
import os
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxrl.core.errors import UserError, suggest
from jaxrl.core.files import replacing
from jaxrl.data import tables

from . import community
from .dataset import PathLike
from .prepare_input import read_labels
from .requests import Outcome, parse
from .rules import ACTIONS
from .store import Entry, Store

EPISODES = ("message", "author")


class Written(NamedTuple):
    decisions: int
    outcomes: int
    explored: int  # decisions that could have gone another way


@functools.cache
def _worth(toxic: bool, action: str) -> float:
    reward = community.outcome_reward(np.bool_(toxic), np.int32(ACTIONS.index(action)))  # type: ignore[arg-type]
    return round(float(reward), 6)


def record(store: Store, outcome: Outcome) -> float | None:
    """Returns the reward, or None if the message was dropped unjudged. The last report counts."""
    entry = store.entry(outcome.outcome)
    if entry is None:
        raise UserError(f"No decision has the id {outcome.outcome!r}.")
    if entry.mask is None:
        return None
    reward = _worth(bool(outcome.toxic), entry.action) if outcome.reward is None else outcome.reward
    store.set_reward(entry.number, reward)
    return reward


def record_table(store: Store, path: PathLike) -> int:
    """Record all of a table with the columns `id` and `reward` or `toxic`, or none of it.

    Returns how many rows held an outcome.
    """
    known = tables.column_names(Path(path))
    ids = tables.require_column(Path(path), "id", known)
    found = {key: name for key in ("reward", "toxic") if (name := tables.find_column(key, known))}
    if len(found) != 1:
        raise UserError(f"{path} needs either a 'reward' or a 'toxic' column, and not both.")
    [(key, name)] = found.items()
    table = tables.read_table(Path(path), [ids, name])
    if key == "reward":
        values = table.numbers(name, missing=np.nan)
    else:
        labels = read_labels(table, name)
        values = np.where(labels < 0, np.nan, labels)
    rows, names = np.flatnonzero(~np.isnan(values)), table.text(ids)
    with store.transaction():
        for row in rows.tolist():
            try:
                record(store, parse(Outcome, {"outcome": names[row], key: float(values[row])}))
            except UserError as error:
                raise table.error(row, ids, f"{error} Correct or remove the row.") from None
    return len(rows)


def check_destination(out: PathLike) -> Path:
    path = Path(out).expanduser()
    if path.suffix.lower() != ".jsonl":
        raise UserError(f"The log is JSON Lines, so {out} must end in .jsonl.")
    if os.path.lexists(path):
        raise UserError(f"{out} already exists, and a log never overwrites. Choose another name.")
    return path


def write_log(store: Store, out: PathLike, episode: str = "message") -> Written:
    """Write every decision so far to a new file, with a blank reward where there is no outcome.

    Args:
        episode: "message" makes each decision an episode. "author" joins an author's decisions in
            a thread, so that a sanction is credited with what they go on to do.
    """
    if episode not in EPISODES:
        raise UserError(f"Unknown episode '{episode}'. {suggest(episode, EPISODES)}")
    path = check_destination(out)
    decisions = outcomes = explored = 0
    with store.transaction(writes=False), replacing(path) as file:
        for row in _rows(store, by_author=episode == "author"):
            file.write((json.dumps(row, separators=(",", ":")) + "\n").encode())
            decisions += 1
            outcomes += row["reward"] is not None
            explored += row["action_probability"] < 1
        if not decisions:
            raise UserError(f"{store.name} holds no decision yet.")
        check_destination(path)  # Another file may have appeared meanwhile.
    return Written(decisions, outcomes, explored)


def _rows(store: Store, by_author: bool) -> Iterator[dict[str, Any]]:
    header, slots = store.setting("header"), store.setting("slots")

    def episode_of(entry: Entry) -> Any:
        author = entry.thread, entry.user, entry.slot // slots if slots else 0
        return author if by_author else entry.number

    # No thread says that it is over, so an episode ends with its last decision so far.
    for _, group in itertools.groupby(store.decisions(by_author), episode_of):
        entries = list(group)
        for place, entry in enumerate(entries):
            row = _row(entry) | {"mdp_id": entries[0].id, "sequence_number": place}
            row |= {"terminated": entry is entries[-1], "truncated": False}
            yield row if place else row | {"jaxrl": header}


def _row(entry: Entry) -> dict[str, Any]:
    assert entry.features is not None and entry.mask is not None
    return {
        "id": entry.id,
        "ds": datetime.fromtimestamp(entry.time, UTC).date().isoformat(),
        "state_features": dict(enumerate(np.frombuffer(entry.features, "<f4").tolist())),
        "action": str(ACTIONS.index(entry.action)),
        "action_probability": entry.propensity,
        "possible_actions": [str(a) for a in range(len(ACTIONS)) if entry.mask >> a & 1],
        "reward": entry.reward,
    }
