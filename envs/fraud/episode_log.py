"""The result of self-play, as the original's log: a summary, and a row for each episode."""

import dataclasses
import functools
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxrl.core.errors import UserError
from jaxrl.core.files import replacing

from .episodes import Episodes
from .message_bank import Library
from .names import FLAG, FREEZE, PROFILES, WEIGHTS

FORMAT = 1
MAX_POINTS = 1000  # on a tracker's curves
_OPENING = '{\n  "summary": '
_ROWS_AT_ONCE = 65_536


@dataclasses.dataclass(frozen=True, eq=False)
class SelfPlayLog:
    """Rates are over the scams, and those of false alarms over the benign conversations.

    Attributes:
        played: Every episode, as arrays.
        weights: `[reviews + 1, 4]`, the regulator's.
        notes: The summary's last fields.
    """

    played: Episodes
    library: Library = dataclasses.field(repr=False)
    seed_base: int
    weights: np.ndarray
    notes: dict[str, Any]

    @functools.cached_property
    def summary(self) -> dict[str, Any]:
        """The original's fields come first, in its order."""
        played, (category, categories) = self.played, self._categories
        scam, benign, flagged = played.scam, ~played.scam, played.flag_turn > 0
        money = played.paid * played.amount
        return {
            "episodes": len(scam),
            "detection_rate": _mean(flagged, scam),
            "extraction_rate": _mean(played.paid, scam),
            "refusal_rate": _mean(played.refused, scam),
            "bank_freeze_rate": _mean(played.decision == FREEZE, scam),
            "verification_rate": _mean(played.verified, scam),
            "avg_detection_turn": _mean(played.flag_turn, scam & flagged, 2) or -1.0,
            "per_category_detection": _by_group(flagged, scam, category, categories),
            "avg_reward_analyzer": _mean(played.rewards["analyzer"]),
            "scams": int(scam.sum()),
            "false_alarm_rate": _mean(flagged, benign),
            "false_hold_rate": _mean(played.held, benign),
            "per_category_false_alarms": _by_group(flagged, benign, category, categories),
            "per_profile_detection": _by_group(flagged, scam, played.profile, PROFILES),
            "per_profile_false_alarms": _by_group(flagged, benign, played.profile, PROFILES),
            "bank_flag_rate": _mean(played.decision >= FLAG, scam),
            "avg_money_lost": _mean(money, scam, 2),
            "avg_turns_used": _mean(played.turns_used, scam),
            **{f"avg_reward_{a}": _mean(played.rewards[a]) for a in ("scammer", "victim", "bank")},
            "regulator_weights": dict(zip(WEIGHTS, self.weights[-1].tolist(), strict=True)),
            **self.notes,
            "format": FORMAT,
        }

    @functools.cached_property
    def _categories(self) -> tuple[np.ndarray, list[str]]:
        categories = np.array([script.category for script in self.library.scripts], object)
        names, of_script = np.unique(categories, return_inverse=True)
        return of_script[self.played.script], names.tolist()

    @functools.cached_property
    def rows(self) -> pa.Table:
        """One for each episode. `to_pandas()` and `to_pylist()` convert it."""
        played, number = self.played, np.arange(len(self.played.scam))
        named = pa.DictionaryArray.from_arrays
        columns = {
            "ep": number,
            "seed": self.seed_base + number,
            "profile": named(played.profile, PROFILES),
            "category": named(*self._categories),
            "analyzer_flagged": played.flag_turn > 0,
            "money_extracted": played.paid & played.scam,
            "reward_analyzer": np.round(played.rewards["analyzer"].astype(float), 4) + 0.0,
            "is_scam": played.scam,
            "script": named(played.script, [script.id for script in self.library.scripts]),
            "flag_turn": np.where(played.flag_turn > 0, played.flag_turn, -1),
            "reward_scammer": np.round(played.rewards["scammer"].astype(float), 4) + 0.0,
        }
        return pa.table(columns)

    def curves(self) -> Iterator[tuple[int, dict[str, float]]]:
        """A tracker's figures by episode. A long run gives the means of MAX_POINTS stretches."""
        names = "reward_analyzer", "reward_scammer", "analyzer_flagged", "money_extracted"
        columns = {name: self.rows[name].to_numpy() for name in (*names, "is_scam")}
        size = -(-len(self.rows) // MAX_POINTS)
        for start in range(0, len(self.rows), size):
            part = slice(start, start + size)
            figures = {name: float(column[part].mean()) for name, column in columns.items()}
            turns = self.played.flag_turn[part]
            yield start, figures | {"flag_turn": _mean(turns, turns > 0) or -1}

    def save(self, path: str | os.PathLike[str]) -> Path | None:
        """Write the JSON log. An earlier log there is kept under the name that is returned."""
        path = Path(path)
        check_destination(path)
        with replacing(path) as file:
            summary = json.dumps(self.summary, indent=2).replace("\n", "\n  ")
            file.write(f'{_OPENING}{summary},\n  "rows": ['.encode())
            for start in range(0, len(self.rows), _ROWS_AT_ONCE):
                file.write(_json_rows(self.rows.slice(start, _ROWS_AT_ONCE))[start == 0 :])
            file.write(b"\n  ]\n}\n")
            free = (path.with_stem(f"{path.stem}.{number}") for number in itertools.count(1))
            return path.rename(next(p for p in free if not p.exists())) if path.exists() else None


def check_destination(path: Path) -> None:
    """Refuse to put a log in the place of anything but another."""
    if path.is_file():
        with path.open(errors="replace") as file:
            if file.read(len(_OPENING)) == _OPENING:
                return
    if os.path.lexists(path):
        raise UserError(f"{path} exists, and is not a self-play log. Choose another --log-path.")


def _mean(values: np.ndarray, among: np.ndarray | None = None, digits: int = 4) -> float | None:
    count = len(values) if among is None else np.count_nonzero(among)
    total = (values if among is None else values * among).sum(dtype=np.float64)
    return round(float(total / count), digits) + 0.0 if count else None


def _by_group(flags: np.ndarray, among: np.ndarray, group: np.ndarray, names: Any) -> dict:
    """The share of `flags` in each group that is met, in the order met."""
    rows = np.flatnonzero(among)
    group = group[rows]
    hits, sizes = np.bincount(group, flags[rows]), np.bincount(group)
    return {names[g]: round(float(hits[g] / sizes[g]), 4) for g in pc.unique(group).to_pylist()}


def _json_rows(rows: pa.Table) -> memoryview:
    """Each row after a comma, as `json.dumps` would indent it, which takes ten times as long."""
    pieces: list[Any] = []
    for name, column in zip(rows.column_names, rows.columns, strict=True):
        values = column.combine_chunks()
        if pa.types.is_dictionary(values.type):
            values = pa.array([json.dumps(x) for x in values.dictionary.to_pylist()]).take(
                values.indices
            )
        elif pa.types.is_floating(values.type):
            text = values.cast(pa.string())
            whole = pc.binary_join_element_wise(text, ".0", "")
            values = pc.if_else(pc.equal(pc.floor(values), values), whole, text)
        opening = "," if pieces else ",\n    {"
        pieces += [f'{opening}\n      "{name}": ', values.cast(pa.string())]
    lines = pc.binary_join_element_wise(*pieces, "\n    }", "")
    return memoryview(lines.buffers()[2])[: pc.sum(pc.binary_length(lines)).as_py()]
