"""The file formats behind `read_table`. Each lists its columns, reads some, and locates a row."""

import contextlib
import gzip
import io
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
import pyarrow.parquet

from jaxrl.core.errors import UserError

MAX_ROW_BYTES = 1 << 22
SAMPLE_ROWS = 200
BATCH_BYTES = 1 << 24


def starts_with(path: Path, magic: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(magic)) == magic


class TableFile:
    """A file of rows. Subclasses set `names`."""

    names: list[str]

    def __init__(self, path: Path) -> None:
        self.path = path
        self.gzipped = starts_with(path, b"\x1f\x8b")
        self.float32: set[str] = set()  # columns that need no more precision than that

    def all_names(self) -> list[str]:
        """Like `names`, but complete even where that takes a pass over the file."""
        return self.names

    def read(self, names: Sequence[str]) -> pa.Table:
        raise NotImplementedError

    def batches(self) -> Iterator[pa.Table]:
        """Every column, a bounded number of rows at a time. Types may differ between batches."""
        yield self.read([name for name in self.names if name.strip()])

    def as_written(self, name: str, column: pa.ChunkedArray) -> pa.ChunkedArray:
        """The column before any guess at its type, so that 007 is not 7."""
        return column

    def locate(self, index: int) -> str:
        return f"row {index + 1}"

    def _float_type(self, name: str) -> pa.DataType:
        return pa.float32() if name in self.float32 else pa.float64()

    def _bytes(self) -> IO[bytes]:
        opener: Any = gzip.open if self.gzipped else open
        return opener(self.path, "rb")

    def _text(self) -> IO[str]:
        return io.TextIOWrapper(self._bytes(), encoding="utf-8-sig", newline="")


class ParquetFile(TableFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.names = pa.parquet.read_schema(path).names

    def read(self, names: Sequence[str]) -> pa.Table:
        with pa.parquet.ParquetFile(self.path) as file:
            return file.read(columns=list(names))

    def batches(self) -> Iterator[pa.Table]:
        with pa.parquet.ParquetFile(self.path, pre_buffer=False) as file:
            for batch in file.iter_batches():
                yield pa.Table.from_batches([batch])


class JsonLinesFile(TableFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._sample = [row for _, row in itertools.islice(self._objects(), SAMPLE_ROWS)]
        self.names = list(dict.fromkeys(key for row in self._sample for key in row))

    def all_names(self) -> list[str]:
        return list(dict.fromkeys(key for _, row in self._objects() for key in row))

    def read(self, names: Sequence[str]) -> pa.Table:
        # A column can open with whole numbers or gaps and go on with fractions.
        for widen in (False, True):
            with contextlib.suppress(pa.ArrowException, OverflowError, UnicodeEncodeError):
                return self._read_as([(name, self._guess_type(name, widen)) for name in names])
        # Arrow wants one type a column and names no line. This slower pass copes with both.
        rows = [[row.get(name) for name in names] for _, row in self._objects()]
        return pa.table({name: _mixed([row[i] for row in rows]) for i, name in enumerate(names)})

    def batches(self) -> Iterator[pa.Table]:
        # Text stays text, even where it looks like a date.
        texts = {key for row in self._sample for key, cell in row.items() if isinstance(cell, str)}
        parsing = pa.json.ParseOptions(pa.schema([(name, pa.string()) for name in sorted(texts)]))
        reading, line = pa.json.ReadOptions(True, MAX_ROW_BYTES), 1
        with self._bytes() as stream:
            while block := stream.read(BATCH_BYTES) + stream.readline():
                try:
                    table = pa.json.read_json(pa.BufferReader(block), reading, parsing)
                    table.validate(full=True)
                except pa.ArrowException:
                    lines = block.decode("utf-8-sig").split("\n")
                    rows = [self._parse(*item) for item in _filled(lines, line)]
                    names = dict.fromkeys(key for row in rows for key in row)
                    table = pa.table({key: _mixed([row.get(key) for row in rows]) for key in names})
                line += block.count(b"\n")
                yield table

    def _read_as(self, fields: list[tuple[str, pa.DataType]]) -> pa.Table:
        parsing = pa.json.ParseOptions(pa.schema(fields), unexpected_field_behavior="ignore")
        with self._bytes() as stream:
            table = pa.json.read_json(stream, pa.json.ReadOptions(False, MAX_ROW_BYTES), parsing)
        table.validate(full=True)
        return table

    def locate(self, index: int) -> str:
        with self._text() as lines:
            return f"row {next(itertools.islice(_filled(lines), index, None))[0]}"

    def _guess_type(self, name: str, widen: bool) -> pa.DataType:
        sample = pa.array([row.get(name) for row in self._sample])
        blank = pa.types.is_null(sample.type)
        short = pa.types.is_integer(sample.type) and pc.max(pc.abs(sample)).as_py() < 2**40
        if pa.types.is_floating(sample.type) or (widen and (blank or short)):
            return self._float_type(name)
        return pa.string() if blank else sample.type

    def _objects(self) -> Iterator[tuple[int, dict[str, Any]]]:
        with self._text() as lines:
            for number, line in _filled(lines):
                yield number, self._parse(number, line)

    def _parse(self, number: int, line: str) -> dict[str, Any]:
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            row = None
        if not isinstance(row, dict):
            raise UserError(
                f"{self.path}, row {number}: this is not a JSON object. "
                "JSON Lines has one complete {...} on each line."
            )
        return row


def _filled(lines: Iterable[str], first: int = 1) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in enumerate(lines, first) if line.strip())


def _mixed(values: list[Any]) -> pa.Array:
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError, UnicodeEncodeError):
        texts = (v if v is None or isinstance(v, str) else json.dumps(v) for v in values)
        # A message cut in the middle of an emoji leaves half a surrogate pair.
        return pa.array([v and v.encode(errors="replace") for v in texts], pa.string())
