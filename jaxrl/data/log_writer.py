"""Writes rollouts as a decision log: ReAgent's pre-timeline rows, with their true endings."""

import dataclasses
import datetime
import gzip
import json
import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
import pydantic

from jaxrl.core import trees
from jaxrl.core.actions import ActionSpec, Discrete, is_legal
from jaxrl.core.errors import UserError
from jaxrl.core.files import draft_of
from jaxrl.core.settings import Settings
from jaxrl.core.transitions import Transitions
from jaxrl.data.dataset import flatten
from jaxrl.policies.observations import ObservationSpec

FORMAT = 1
_NUMBERS_AT_ONCE = 1 << 19


class LogHeader(Settings):
    """What the rows cannot say. It is JSON in the `jaxrl` field of each episode's first row."""

    model_config = pydantic.ConfigDict(allow_inf_nan=True, ser_json_inf_nan="strings")

    format: int = FORMAT
    observations: ObservationSpec
    actions: ActionSpec
    masked: bool
    env: str | None = None
    options: dict[str, Any] = pydantic.Field(default_factory=dict)


class DecisionLog:
    """A new log file, to use in a `with` block. The name's ending chooses the format.

    Args:
        path: Ends in .jsonl, .jsonl.gz or .parquet. An existing file is refused.
        actions: The environment's.
        env: The environment's name, recorded with its `options`.
        prefix: Starts each episode id, so that logs can be joined end to end. Random by default.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        actions: ActionSpec,
        *,
        env: str | None = None,
        options: Mapping[str, Any] | None = None,
        prefix: str | None = None,
    ) -> None:
        self.path = Path(path).expanduser()
        self.rows = self.episodes = 0
        self._actions, self._env, self._options = actions, env, dict(options or {})
        self._prefix = secrets.token_hex(4) if prefix is None else prefix
        self._date = datetime.datetime.now(datetime.UTC).date().isoformat()
        self._held: Transitions | None = None
        self._episode = self._count = np.zeros(0, np.int64)
        check_destination(self.path)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._file = (_Parquet if _is_parquet(self.path) else _JsonLines)(self.path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def write(self, transitions: Transitions) -> None:
        """Append `[T, lanes]` steps, each lane going on from the last call."""
        steps = jax.tree.map(np.asarray, dataclasses.replace(transitions, counts=None))
        if not steps.reward.size:
            return
        if not len(self._count):
            self._episode, self._count = np.zeros((2, steps.reward.shape[1]), np.int64)
            self._header = LogHeader(
                observations=ObservationSpec.of(trees.take(steps.obs, (0, 0))),
                actions=self._actions,
                masked=steps.mask is not None,
                env=self._env,
                options=self._options,
            )
        self._check(trees.merge_leading_axes(steps))
        # The newest step waits, since it must carry its successor if it proves to be the last.
        if (held := self._held) is not None:
            steps = jax.tree.map(lambda *parts: np.concatenate(parts), held, steps)
        self._held = None
        length = max(
            1, _NUMBERS_AT_ONCE // (len(self._count) * (self._header.observations.size + 4))
        )
        ready = len(steps.reward) - 1
        for start in range(0, ready, length):
            self._append(trees.take(steps, slice(start, min(start + length, ready))), last=False)
        self._held = jax.tree.map(lambda leaf: leaf[-1:].copy(), steps)

    def close(self) -> None:
        """Finish the file. A log with no rows leaves none behind."""
        held, self._held = self._held, None
        try:
            if held is not None:
                self._append(held, last=True)
        finally:
            self._file.close()

    def _check(self, rows: Transitions) -> None:
        numbers = rows.obs, rows.next_obs, rows.reward, rows.log_prob
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(numbers)):
            problem = "an observation, reward or log-probability that is NaN or infinite"
        elif not is_legal(self._actions, rows.action, rows.mask).all():
            problem = "an illegal action"
        else:
            return
        raise UserError(
            f"{self.path} stops early: the next steps hold {problem}. "
            "Check the environment and the policy."
        )

    def _append(self, steps: Transitions, last: bool) -> None:
        episode, count = self._number(steps.done)
        rows = jax.tree.map(
            lambda leaf: leaf.swapaxes(0, 1).reshape(steps.reward.size, *leaf.shape[2:]), steps
        )
        self._file.append(self._table(rows, episode.T.ravel(), count.T.ravel(), rows.done | last))
        self.rows += count.size

    def _number(self, done: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each step's episode and place in it, `[T, lanes]`. Ids go by order of beginning."""
        time = np.arange(len(done))[:, None]
        begins = np.concatenate([[self._count == 0], done[:-1]])
        began = np.maximum.accumulate(np.where(begins, time, -1))
        numbers = self.episodes - 1 + np.cumsum(begins).reshape(done.shape)
        episode = np.where(began < 0, self._episode, np.take_along_axis(numbers, began, axis=0))
        count = np.where(began < 0, self._count + time, time - began)
        self.episodes += int(begins.sum())
        self._episode, self._count = episode[-1], np.where(done[-1], 0, count[-1] + 1)
        return episode, count

    def _table(
        self, rows: Transitions, episode: np.ndarray, count: np.ndarray, final: np.ndarray
    ) -> pa.Table:
        spec, size = self._header.observations, len(count)
        reward = rows.reward.astype(np.float64)
        probability = pa.nulls(size, pa.float64())
        if rows.log_prob is not None:
            probability = np.exp(rows.log_prob.astype(np.float64))
        # Only an episode's last row needs a successor: the others have the next row.
        finals = pa.array(np.cumsum(final) - 1, mask=~final)
        ends = trees.take(rows, final)
        columns = {
            "ds": pa.repeat(self._date, size),
            "mdp_id": _join(f"{self._prefix}-", pa.array(episode).cast(pa.string())),
            "sequence_number": count,
            "state_features": self._file.maps(flatten(spec, rows.obs), range(spec.size)),
            "action": self._action(rows.action, spec.size),
            "action_probability": probability,
            "reward": reward,
            "metrics": self._file.maps(reward[:, None], ["reward"]),
            "terminated": rows.terminated,
            "truncated": rows.truncated,
            "next_state_features": self._file.maps(
                flatten(spec, ends.next_obs), range(spec.size)
            ).take(finals),
        }
        if isinstance(self._actions, Discrete):
            everything = np.ones((size, self._actions.size), bool)
            columns["possible_actions"] = _lists(everything if rows.mask is None else rows.mask)
            if rows.next_mask is not None:
                columns["possible_next_actions"] = _lists(ends.next_mask).take(finals)
        header = pa.array([self._header.model_dump_json()])
        columns["jaxrl"] = header.take(pa.array(np.zeros(size, np.int8), mask=count > 0))
        return pa.table(columns)

    def _action(self, action: np.ndarray, first_id: int) -> pa.Array:
        if isinstance(self._actions, Discrete):
            return pa.array(action.astype(np.int32)).cast(pa.string())
        return self._file.maps(action, range(first_id, first_id + self._actions.size))


def check_destination(path: Path) -> None:
    """Refuse a name that is taken or has no known ending."""
    name = path.name.lower().removesuffix(".gz")
    if not _is_parquet(path) and not name.endswith((".jsonl", ".json", ".ndjson")):
        raise UserError(f"{path} has no known ending. Use .jsonl, .jsonl.gz or .parquet.")
    if os.path.lexists(path):
        raise UserError(f"{path} already exists, and a log never overwrites. Choose another name.")


def _is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def _join(*parts: Any) -> pa.Array:
    return pc.binary_join_element_wise(*parts, "")


def _lists(mask: np.ndarray) -> pa.Array:
    """`[N, A]` flags as lists of the allowed indices in decimal."""
    offsets = np.concatenate([[0], np.cumsum(mask.sum(axis=1))]).astype(np.int32)
    names = pa.array([str(index) for index in range(mask.shape[1])])
    return pa.ListArray.from_arrays(offsets, names.take(np.nonzero(mask)[1]))


class _JsonLines:
    """Each batch is one write of whole lines, and one whole gzip member if compressed."""

    def __init__(self, path: Path) -> None:
        self._path, self._file = path, path.open("xb", buffering=0)

    @staticmethod
    def maps(values: np.ndarray, keys: Any) -> pa.Array:
        return pa.StructArray.from_arrays(list(values.T), [str(key) for key in keys])

    def append(self, table: pa.Table) -> None:
        fields = [
            _join(f'{"," if place else "{"}"{name}":', _json(column.combine_chunks())).fill_null(
                ',"action_probability":null' if name == "action_probability" else ""
            )
            for place, (name, column) in enumerate(zip(table.column_names, table, strict=True))
        ]
        lines = _join(*fields, "}\n")
        data = memoryview(lines.buffers()[2])[: pc.sum(pc.binary_length(lines)).as_py()]
        if self._path.suffix.lower() == ".gz":
            data = memoryview(gzip.compress(data, compresslevel=1, mtime=0))
        whole = self._file.tell()
        try:
            while data:
                data = data[self._file.write(data) :]
        except BaseException:
            self._file.truncate(self._file.seek(whole))
            raise

    def close(self) -> None:
        if not self._file.closed:
            empty = not self._file.tell()
            self._file.close()
            if empty:
                self._path.unlink()


def _json(column: pa.Array) -> pa.Array:
    """Each value as JSON text, null where it is null. Arrow has no JSON writer of its own."""
    if pa.types.is_struct(column.type):
        parts: list[Any] = []
        for field, values in zip(column.type, column.flatten(), strict=True):
            parts += [f'{"," if parts else "{"}"{field.name}":', _json(values)]
        return _join(*parts, "}")
    if pa.types.is_list(column.type):
        quoted = pa.ListArray.from_arrays(
            column.offsets, _json(column.values), mask=column.is_null()
        )
        return _join("[", pc.binary_join(quoted, ","), "]")
    if pa.types.is_string(column.type):
        coded = column.dictionary_encode()
        quoted = pa.array(map(json.dumps, coded.dictionary.to_pylist()), pa.string())
        return quoted.take(coded.indices)
    text = column.cast(pa.string())
    if pa.types.is_floating(column.type):
        # Readers that infer types must not take a column of whole doubles for integers.
        whole = pc.and_(pc.equal(pc.floor(column), column), pc.less(pc.abs(column), 1e9))
        return _join(text, pc.if_else(whole, ".0", ""))
    return text


class _Parquet:
    """Parquet cannot be read before its footer is written, so it gets its name only then."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._partial = draft_of(path)
        self._writer: pa.parquet.ParquetWriter | None = None

    @staticmethod
    def maps(values: np.ndarray, keys: Any) -> pa.Array:
        rows, width = values.shape
        offsets = np.arange(rows + 1, dtype=np.int32) * width
        every_key = pa.array(list(keys)).take(np.tile(np.arange(width), rows))
        return pa.MapArray.from_arrays(offsets, every_key, values.astype(np.float64).ravel())

    def append(self, table: pa.Table) -> None:
        self._writer = self._writer or pa.parquet.ParquetWriter(self._partial, table.schema)
        self._writer.write_table(table)

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()
            if os.path.lexists(self._path):
                raise UserError(f"{self._path} appeared meanwhile. The log is in {self._partial}.")
            self._partial.rename(self._path)
