"""How a table's raw rows become a network's features, the same in training and in use."""

import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from jaxrl.core.errors import UserError, suggest
from jaxrl.core.settings import Settings

BLANKS = ("", "na", "n/a", "#n/a", "nan", "null", "none", "\\n", "-")
MAX_CATEGORIES = 256
_FLAGS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_WHOLE_NUMBER = re.compile(r"(-?)0*(\d+)(?:[.,]0*)?")


def column_key(name: str) -> str:
    """What is compared when names are matched: 'Thread ID' and 'thread_id' have the same key."""
    return re.sub(r"[\s_-]+", "", name).casefold()


def label_key(label: str) -> str:
    """What is compared when categories or actions are matched: 'Ban' is 'ban', and 7.0 is 7."""
    label = label.strip().casefold()
    whole = _WHOLE_NUMBER.fullmatch(label)
    return whole[1] + whole[2] if whole else label


def _category(label: str) -> str:
    """Data frames turn words such as 'NA' into gaps, so all of them are one category."""
    key = label_key(label)
    return "" if key in BLANKS else _FLAGS.get(key, key)


class Cells(Protocol):
    """`N` raw rows, read a column at a time."""

    def __len__(self) -> int: ...

    def numbers(self, name: str) -> np.ndarray:
        """`[N]`, or `[N, D]` from lists. NaN stands for a blank."""

    def labels(self, name: str) -> tuple[np.ndarray, Sequence[str]]:
        """Codes `[N]` into a list of texts."""


class Feature(Settings):
    """One raw column.

    Attributes:
        categories: One feature each, 1 for the row's own; any other value gives all zeros.
            None for a column of numbers.
        fill: What stands in for a blank: the training median of each of the column's numbers.
        marks_blanks: Training met blanks, so one more feature says whether the cell was blank.
    """

    name: str
    categories: tuple[str, ...] | None = None
    fill: tuple[float, ...] = ()
    marks_blanks: bool = False

    @classmethod
    def of_numbers(cls, name: str, values: np.ndarray) -> "Feature":
        """Fit on the training rows' `[N]` or `[N, D]` values."""
        values = values.reshape(len(values), -1)
        blank = np.isnan(values)
        known = (column[~gaps] for column, gaps in zip(values.T, blank.T, strict=True))
        fill = tuple(float(np.median(column)) if len(column) else 0.0 for column in known)
        return cls(name=name, fill=fill, marks_blanks=bool(blank.any()))

    @classmethod
    def of_labels(cls, name: str, codes: np.ndarray, labels: Sequence[str]) -> "Feature":
        """Fit on the training rows' codes, keeping the commonest categories."""
        counts: dict[str, int] = {}
        for label, count in zip(labels, np.bincount(codes).tolist(), strict=False):
            if count:
                key = _category(label)
                counts[key] = counts.get(key, 0) + count
        commonest = sorted(counts, key=lambda key: (-counts[key], key))[:MAX_CATEGORIES]
        return cls(name=name, categories=tuple(sorted(commonest)))

    @property
    def size(self) -> int:
        if self.categories is None:
            return len(self.fill) + self.marks_blanks
        return len(self.categories)

    def write(self, cells: Cells, out: np.ndarray) -> None:
        """Encode this column into the zeros `out` `[N, size]`."""
        if self.categories is not None:
            codes, labels = cells.labels(self.name)
            places = {category: place for place, category in enumerate(self.categories)}
            place = np.array([places.get(_category(label), -1) for label in labels], int)[codes]
            out[np.flatnonzero(place >= 0), place[place >= 0]] = 1
            return
        values = cells.numbers(self.name).reshape(len(out), -1)
        if values.shape[1] != len(self.fill):
            raise UserError(
                f"Column '{self.name}' has {values.shape[1]} numbers a row, "
                f"but the policy was trained on {len(self.fill)}."
            )
        blank = np.isnan(values)
        out[:, : len(self.fill)] = np.where(blank, np.array(self.fill, np.float32), values)
        if self.marks_blanks:
            out[:, -1] = blank.any(axis=1)


class Columns(Settings):
    """The features in the network's order, and the name of each action or axis of the action."""

    features: tuple[Feature, ...]
    action_names: tuple[str, ...]
    continuous: bool = False

    @property
    def size(self) -> int:
        return sum(feature.size for feature in self.features)

    def encode(self, rows: Any) -> np.ndarray:
        """float32 `[size]` from one dict, or `[N, size]` from many rows.

        Many rows are a list of dicts, a dict of columns or a pandas DataFrame. Columns may come in
        any order, and others are ignored. None, NaN and "" are blanks.
        """
        cells = _RawRows(rows, self.features)
        features = self.encode_cells(cells)
        return features[0] if cells.single else features

    def encode_cells(self, cells: Cells) -> np.ndarray:
        """float32 `[N, size]`."""
        out, start = np.zeros((len(cells), self.size), np.float32), 0
        for feature in self.features if len(cells) else ():
            feature.write(cells, out[:, start : start + feature.size])
            start += feature.size
        return out

    def decode(self, action: Any) -> Any:
        """The name of an action index, or a dict of a continuous action's axes; a list for many."""
        action = np.asarray(action)
        if action.ndim > self.continuous:
            return [self.decode(one) for one in action]
        if self.continuous:
            return dict(zip(self.action_names, action.tolist(), strict=True))
        return self.action_names[action]

    def mask(self, allowed: Sequence[Any]) -> np.ndarray:
        """bool `[actions]` from the names of the allowed actions."""
        keys = [label_key(name) for name in self.action_names]
        for name in map(str, allowed):
            if label_key(name) not in keys:
                raise UserError(f"Unknown action '{name}'. {suggest(name, self.action_names)}")
        return np.isin(keys, [label_key(str(name)) for name in allowed])


class _RawRows:
    """A caller's rows as `Cells`."""

    def __init__(self, rows: Any, features: Sequence[Feature]) -> None:
        self._features = {feature.name: feature for feature in features}
        self._rows, self.single = rows, False
        if not hasattr(rows, "keys"):
            if not isinstance(rows, Sequence) or not all(isinstance(r, Mapping) for r in rows):
                raise UserError("Give a dict, a list of dicts, a dict of columns or a DataFrame.")
        elif features and "state_features" not in rows:
            first = features[0]
            self.single = np.ndim(_cell(rows, first.name)) <= (len(first.fill) > 1)
        else:
            self.single = isinstance(rows, Mapping)
        if self.single:
            self._rows = [rows]
        elif hasattr(rows, "keys") and "state_features" in rows:
            self._rows = list(rows["state_features"])

    @functools.cached_property
    def _columns(self) -> dict[str, Any]:
        if hasattr(self._rows, "keys"):
            columns = {name: list(_cell(self._rows, name)) for name in self._features}
        else:
            rows = [row.get("state_features", row) for row in self._rows]
            columns = {name: [_cell(row, name) for row in rows] for name in self._features}
        if len(lengths := {len(column) for column in columns.values()}) > 1:
            raise UserError(f"The columns have different lengths: {sorted(lengths)}.")
        return columns

    def __len__(self) -> int:
        return len(next(iter(self._columns.values()), self._rows))

    def numbers(self, name: str) -> np.ndarray:
        width = len(self._features[name].fill)
        values = np.empty((len(self), width), np.float32)
        for row, cell in enumerate(self._columns[name]):
            try:
                with np.errstate(over="ignore"):
                    values[row] = math.nan if _is_blank(cell) else np.reshape(cell, width)
                fits = not np.isinf(values[row]).any()
            except (TypeError, ValueError):
                fits = False
            if not fits:
                wanted = "a finite number" if width == 1 else f"{width} finite numbers"
                raise UserError(f"Row {row}, column '{name}': {cell!r} is not {wanted}.")
        return values

    def labels(self, name: str) -> tuple[np.ndarray, list[str]]:
        texts = ["" if _is_blank(cell) else str(cell) for cell in self._columns[name]]
        return np.arange(len(texts)), texts


def _is_blank(cell: Any) -> bool:
    return str(cell).strip().casefold() in (*BLANKS, "<na>", "nat")


def _cell(row: Any, name: str) -> Any:
    if name in row:
        return row[name]
    keys = list(row.keys())
    matches = [key for key in keys if column_key(str(key)) == column_key(name)]
    if len(matches) != 1:
        raise UserError(
            f"The policy needs one column '{name}'; use None for a blank. "
            + suggest(name, map(str, keys))
        )
    return row[matches[0]]
