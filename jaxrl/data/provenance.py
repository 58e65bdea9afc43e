"""Recognises the rows that a policy was fitted or selected on, in any later copy of the log.

Looking alike is not enough: a fresh log may repeat ids, customers or discrete states, and dropping
the rows whose action happens to agree would bias an estimate. So rows are paired by a *key* that
was fixed before the decision, and the pairs count as the same rows only if their *outcomes*
(action and reward) agree nearly always, where chance would have them differ.
"""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxrl.core.errors import UserError
from jaxrl.data import tables
from jaxrl.data.dataset import Dataset
from jaxrl.data.splits import TEST
from jaxrl.policies.columns import column_key, label_key

FORMAT = 1
# Of the file's first other columns, the few with the most different values serve as ids.
CANDIDATES, TAGS = 32, 3
# Pairs are the same rows if chance would give at least this many differing outcomes, and they show
# at most this share of that number.
EVIDENCE, TOLERANCE = 5, 0.01

_DATE = re.compile(r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}\b")

Fingerprints = Mapping[str, np.ndarray]


def fingerprints(data: Dataset) -> dict[str, np.ndarray]:
    """uint64 arrays for `np.savez`: 32 to 64 bytes a row, and no cell as it was written.

    Args:
        data: The whole dataset as loaded for training. All but its test part counts as used.
    """
    state, action = _hash(data.features), _hash(data.transitions.action)
    prints = {
        "format": np.array([FORMAT], np.uint64),
        "used": (data.partition.part != TEST)[data.episode].astype(np.uint64),
        "state": state,
        "action": action,
        "row": data.row.astype(np.uint64),
    }
    if not data.one_step:
        prints["history"] = _history(data, state, action)
    if data.source.reward:
        prints[f"reward:{data.source.reward}"] = _hash(data.transitions.reward)
    tags = _tags(data, _candidates(data))
    variety = {name: len(pd.unique(values)) for name, values in tags.items()}
    for name in sorted(variety, key=lambda name: -variety[name])[:TAGS]:
        if variety[name] > 1:
            prints[f"column:{name}"] = tags[name]
    return prints


def seen_episodes(data: Dataset, prints: Fingerprints) -> np.ndarray:
    """bool `[episodes]`: those of `data` that were used in training, or cannot be told from them.

    Args:
        data: Loaded with the policy's `columns` and `actions`, so that equal rows encode equally.
        prints: What `fingerprints` returned.
    """
    if prints["format"][0] != FORMAT:
        raise UserError("This run's record of its training rows is in another format. Train again.")
    old, used = dict(prints), prints["used"].astype(bool)
    state, action = _hash(data.features), _hash(data.transitions.action)
    outcomes = [_pair(old["action"], action)]
    for name, reward in _named(old, "reward:").items():
        with contextlib.suppress(UserError):
            values = data.transitions.reward if name == data.source.reward else data.column(name)
            outcomes.insert(0, outcomes[-1].and_(_pair(reward, _hash(values))))
    states = _pair(old["state"], state)
    tags = _tags(data, list(_named(old, "column:")))
    history = _history(data, state, action)
    for key in _keys(data, old, states, tags, history):
        for outcome in outcomes if key.shared.any() else ():
            if _same_rows(key, outcome):
                return _episodes(data, key, outcome, used)
    # No key tells the rows apart. A mere reordering still shows, as equal counts of equal rows.
    for outcome in outcomes if states.shared.any() else ():
        before, now = states.and_(outcome).counts
        if (before == now).all():
            return _episodes(data, states, outcome, used)
    return _doubtful(data, old, states, tags, history, used)


def _doubtful(
    data: Dataset,
    old: Fingerprints,
    states: "_Pair",
    tags: Fingerprints,
    history: np.ndarray,
    used: np.ndarray,
) -> np.ndarray:
    """The episodes that could not have been recognised, had they been trained on.

    They are chosen by what was known before their first decision, so leaving them out is unbiased.
    """
    key = states
    for name, values in tags.items():
        key = key.and_(_pair(old[f"column:{name}"], values))
    finest = key.and_(_pair(old["history"], history)) if "history" in old else key
    if 2 * np.count_nonzero(finest.counts[0] == 1) >= len(used):
        return np.zeros(data.num_episodes, bool)
    return np.isin(key.new[data.starts], key.old[used])


@dataclasses.dataclass(frozen=True)
class _Pair:
    """One quantity on the training rows and on the new rows, as common codes below `size`."""

    old: np.ndarray
    new: np.ndarray
    size: int

    @property
    def counts(self) -> tuple[np.ndarray, np.ndarray]:
        return np.bincount(self.old, minlength=self.size), np.bincount(
            self.new, minlength=self.size
        )

    @property
    def shared(self) -> np.ndarray:
        """For each code, how many rows can be paired off."""
        return np.minimum(*self.counts)

    def and_(self, other: "_Pair") -> "_Pair":
        return _pair(self.old * other.size + other.old, self.new * other.size + other.new)


def _pair(old: np.ndarray, new: np.ndarray) -> _Pair:
    codes, values = pd.factorize(np.concatenate([old, new]))
    return _Pair(codes[: len(old)], codes[len(old) :], len(values))


def _keys(
    data: Dataset, old: Fingerprints, states: _Pair, tags: Fingerprints, history: np.ndarray
) -> Iterator[_Pair]:
    """Ways to pair rows, the surest first."""
    ids = [_pair(old[f"column:{name}"], values) for name, values in tags.items()]
    if states.shared.any():
        yield from map(states.and_, ids)
        if "history" in old:
            yield states.and_(_pair(old["history"], history))
        yield states
        # A log that was only added to keeps its rows' places, counted from one end or the other.
        before, now = old["row"].astype(np.int64), data.row.astype(np.int64)
        yield states.and_(_pair(before, now))
        yield states.and_(_pair(before.max() - before, now.max() - now))
    # An export may have rounded the features.
    yield from (key for key in ids if key.counts[0].max() == 1)


def _same_rows(key: _Pair, outcome: _Pair) -> bool:
    """Judged on the keys that training held once, since common ones pair off by chance."""
    shared, single = key.shared, key.counts[0] == 1
    pairs = shared[single].sum()
    if 2 * pairs < shared.sum():
        return False
    trained = np.full(key.size, -1)
    trained[key.old] = outcome.old
    rows = single[key.new]
    keys, now = key.new[rows], outcome.new[rows]

    def differing(outcomes: np.ndarray) -> int:
        return pairs - np.count_nonzero(np.bincount(keys[trained[keys] == outcomes]))

    by_chance = differing(np.random.default_rng(0).permutation(now))
    return bool(by_chance >= EVIDENCE and differing(now) <= TOLERANCE * by_chance)


def _episodes(data: Dataset, key: _Pair, outcome: _Pair, used: np.ndarray) -> np.ndarray:
    """Marks as many rows of each kind as training used, and then the episodes that hold them."""
    kind = key.and_(outcome)
    quota = np.bincount(kind.old[used], minlength=kind.size)[kind.new]
    before, now = (counts[kind.new] for counts in kind.counts)
    occurrence = pd.Series(kind.new).groupby(kind.new).cumcount().to_numpy()
    # A file that holds the training log twice holds each of its rows twice.
    once = kind.counts[0] == 1
    copies = int(np.quantile(now[once[kind.new]], TOLERANCE)) if once[kind.new].any() else 1
    seen = occurrence < quota * copies
    certain = np.bincount(data.episode, seen & (before == 1) & (now <= copies)) > 0
    return certain | (2 * np.bincount(data.episode, seen) > np.bincount(data.episode))


def _named(prints: Fingerprints, prefix: str) -> dict[str, np.ndarray]:
    return {name.removeprefix(prefix): prints[name] for name in prints if name.startswith(prefix)}


def _candidates(data: Dataset) -> list[str]:
    if data.source.kind != "table" or data.columns is None:
        return ["mdp_id"] if data.source.kind == "decision log" else []
    known = [feature.name for feature in data.columns.features] + list(data.source.outcomes)
    taken = set(map(column_key, known))
    names = tables.first_columns(data.source.path)
    return [n for n in names if column_key(n) not in taken and names.count(n) == 1][:CANDIDATES]


def _tags(data: Dataset, names: list[str]) -> dict[str, np.ndarray]:
    """Hashes `[N]` of those columns that the file has, by value rather than by spelling."""
    if data.source.kind not in ("table", "decision log"):
        return {}
    present = tables.first_columns(data.source.path)
    found = {name: other for name in names if (other := tables.find_column(name, present))}
    if not found:
        return {}
    table, tags = tables.read_table(data.source.path, found.values()), {}
    for name, column in found.items():
        if pa.types.is_nested(table.kind(column)):
            continue
        with contextlib.suppress(UserError):
            tags[name] = _column_hash(table, column)[data.row]
    return tags


def _column_hash(table: tables.Table, name: str) -> np.ndarray:
    with contextlib.suppress(UserError):
        if table.holds_numbers(name):
            values = table.numbers(name, missing=np.nan)
            # Ids and clock times need more digits than `_hash` keeps.
            whole = np.floor(values)
            exact = np.isnan(values) | (values == whole) | (np.abs(values) > 2**20)
            return _mix(np.nan_to_num(whole).view(np.uint64)) if exact.all() else _hash(values)
    codes, labels = table.labels(name)
    if pa.types.is_temporal(table.kind(name)) or _DATE.match(labels[0]):
        with contextlib.suppress(UserError):
            return _mix(np.floor(table.times(name)).view(np.uint64))
    return pd.util.hash_array(np.array(list(map(label_key, labels)), object))[codes]


def _history(data: Dataset, state: np.ndarray, action: np.ndarray) -> np.ndarray:
    """A hash of all that came before each row in its episode."""
    own = _mix(_mix(state + data.step.astype(np.uint64)) + action)
    before = np.cumsum(own) - own
    return before - before[data.starts][data.episode]


def _hash(values: np.ndarray) -> np.ndarray:
    """uint64 `[N]` from `[N, ...]`, blind to the last digits, which a text format may lose."""
    result = np.zeros(len(values), np.uint64)
    for column in (values[:, None] if values.ndim == 1 else values).T:
        bits = (np.nan_to_num(column.astype(np.float32), nan=3e38) + np.float32(0)).view(np.uint32)
        result = _mix(result + ((bits + np.uint32(32)) >> np.uint32(6)))
    return result


def _mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
