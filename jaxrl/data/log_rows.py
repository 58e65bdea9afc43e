"""A decision log's fields as compact arrays in the file's order, read a batch at a time."""

import collections
import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pydantic

from jaxrl.core.errors import UserError, suggest
from jaxrl.data import action_columns, tables, timeline
from jaxrl.data.dataset import Source
from jaxrl.data.dataset_settings import DatasetSettings
from jaxrl.data.log_writer import FORMAT, LogHeader
from jaxrl.data.tables import Table

MAX_IDS = 65_536
_NAN = np.float32("nan")
Maps = dict[str, np.ndarray]


class LogRows:
    """Each field can be taken once, which frees its batches."""

    def __init__(self, path: Path, settings: DatasetSettings) -> None:
        self.path, self._settings = path, settings
        self._parts: dict[str, list[Any]] = collections.defaultdict(list)
        self._headers: set[str] = set()
        self._seen: set[str] = set()
        self._reward = "reward" if settings.reward is None else settings.reward
        self.size, self.continuous = 0, False
        for table in tables.read_batches(path):
            self._add(table)
        for name in (settings.reward, settings.propensity):
            if name and name not in self._seen:
                raise _no_column(path, name)
        self.source = Source(
            path,
            "decision log",
            table.locate,
            lambda name: _column(path, name),
            self._reward or None,
        )
        del table
        tables.release_memory()
        self.header = _agree(path, self._headers)

    def take(self, field: str) -> np.ndarray:
        return np.concatenate(self._parts.pop(field))

    def take_maps(self, field: str, absent: Any = _NAN) -> Maps:
        """One array for each key of the field, holding `absent` where a row lacks the key."""
        parts = self._parts.pop(field)
        keys = dict.fromkeys(key for _, maps in parts for key in maps)
        if len(keys) > MAX_IDS:
            raise UserError(f"{self.path} has over {MAX_IDS:,} different ids in '{field}'.")
        return {
            key: np.concatenate(
                [maps.pop(key) if key in maps else np.full(size, absent) for size, maps in parts]
            )
            for key in keys
        }

    def take_episodes(self) -> np.ndarray:
        return timeline.ranks(self._take_coded("mdp_id"))

    def take_choices(self) -> tuple[np.ndarray, list[str]]:
        """Codes into the actions' spellings, of which the last is ''."""
        coded = self._take_coded("choice")
        labels = coded.dictionary.to_pylist()
        return np.asarray(coded.indices.fill_null(len(labels))), [*labels, ""]

    def _take_coded(self, field: str) -> pa.DictionaryArray:
        coded = pa.chunked_array(self._parts.pop(field)).unify_dictionaries().combine_chunks()
        tables.release_memory()
        return coded

    def _add(self, table: Table) -> None:
        size, settings = len(table), self._settings
        action = settings.action if isinstance(settings.action, str) else "action"
        amounts = pa.types.is_nested(table.kind(action))
        self.continuous |= amounts
        successors = _maps(table, "next_state_features")
        final = np.flatnonzero(known(successors, size))
        blank = pa.nulls(size, pa.dictionary(pa.int32(), pa.large_string()))
        propensity = "action_probability" if settings.propensity is None else settings.propensity
        fields = {
            "mdp_id": table.coded(settings.episode or "mdp_id"),
            "sequence_number": _sequence(table, settings.order),
            "state_features": (size, table.entries("state_features", np.float32)),
            "choice": blank if amounts else table.coded(action, required=False),
            "action": (size, table.entries(action, np.float32) if amounts else {}),
            "reward": self._numbers(table, self._reward),
            "propensity": self._numbers(table, propensity),
            "terminated": _flags(table, settings.terminated or "terminated"),
            "truncated": _flags(table, settings.truncated or "truncated"),
            "lists_actions": _filled(table, "possible_actions"),
            "possible_actions": (size, _allowed(table, "possible_actions")),
            "final_rows": self.size + final,
            "next_state_features": (len(final), pick(successors, final)),
            "possible_next_actions": (
                len(final),
                pick(_allowed(table, "possible_next_actions"), final),
            ),
        }
        for field, part in fields.items():
            self._parts[field].append(part)
        if "jaxrl" in table:
            self._headers.update(table.distinct("jaxrl"))
        self.size += size

    def _numbers(self, table: Table, name: str) -> np.ndarray:
        values = _numbers(table, name) if name else None
        if values is None:
            return np.full(len(table), np.nan)
        self._seen.add(name)
        return values


def known(maps: Maps, size: int) -> np.ndarray:
    """bool `[size]`: the row's map is not empty."""
    found = np.zeros(size, bool)
    for values in maps.values():
        found |= ~np.isnan(values)
    return found


def pick(maps: Maps, rows: np.ndarray) -> Maps:
    return {key: values[rows] for key, values in maps.items()}


def _sequence(table: Table, name: str | None) -> np.ndarray:
    if name:
        return table.times(name)
    # Sequence numbers can be nanosecond times, which a float cannot tell apart.
    return table.integers("sequence_number")


def _maps(table: Table, name: str) -> Maps:
    return table.entries(name, np.float32) if name in table else {}


def _filled(table: Table, name: str) -> np.ndarray:
    return table.filled(name) if name in table else np.zeros(len(table), bool)


def _flags(table: Table, name: str) -> np.ndarray:
    """1, 0, or -1 where the log does not say."""
    return table.flags(name, missing=-1) if name in table else np.full(len(table), -1, np.int8)


def _allowed(table: Table, name: str) -> Maps:
    if name not in table:
        return {}
    if pa.types.is_nested(getattr(table.kind(name), "value_type", pa.null())):
        raise table.error(
            int(table.filled(name).argmax()),
            name,
            "this is a parametric-action log, whose candidates are feature maps. "
            "Only discrete and continuous actions are read: give each action a name.",
        )
    return action_columns.allowed(*table.lists(name), len(table))


def _numbers(table: Table, name: str) -> np.ndarray | None:
    """A field of the row or, failing that, one of its `metrics`."""
    if name in table:
        return table.numbers_or_blanks(name)
    return (
        table.entries("metrics").get(name.removeprefix("metrics.")) if "metrics" in table else None
    )


def _column(path: Path, name: str) -> np.ndarray:
    parts = [(len(table), _numbers(table, name)) for table in tables.read_batches(path)]
    shape = next((values.shape[1:] for _, values in parts if values is not None), None)
    if shape is None:
        raise _no_column(path, name)
    return np.concatenate([np.full((n, *shape), np.nan) if v is None else v for n, v in parts])


def _no_column(path: Path, name: str) -> UserError:
    hint = suggest(name, tables.first_columns(path))
    return UserError(f"{path} has no field or metric '{name}'. {hint}")


def _agree(path: Path, texts: set[str]) -> LogHeader | None:
    """The one header of a log. Logs joined end to end must be of one task."""
    try:
        if newer := {json.loads(text)["format"] for text in texts} - {FORMAT}:
            raise UserError(f"{path} is in log format {newer.pop()}, not {FORMAT}. Upgrade jaxrl.")
        headers = [LogHeader.model_validate_json(text) for text in sorted(texts)]
    except (pydantic.ValidationError, json.JSONDecodeError, KeyError, TypeError):
        raise UserError(
            f"{path} has a damaged 'jaxrl' field. Remove it or collect again."
        ) from None
    if len({(header.observations, header.actions, header.masked) for header in headers}) > 1:
        raise UserError(f"{path} joins logs with different observations or actions. Part them.")
    if len(headers) > 1:
        return headers[0].model_copy(update={"env": None, "options": {}})
    return headers[0] if headers else None
