"""CSV and TSV files as people and spreadsheets save them."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jaxrl.core.errors import UserError
from jaxrl.data.table_files import MAX_ROW_BYTES, SAMPLE_ROWS, TableFile

_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*")


class DelimitedFile(TableFile):
    """CSV or TSV. The separator and the header's position are found from the first rows."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
        self._quoted = True
        self._filled_rows: np.ndarray | None = None
        with self._text() as lines:
            head = list(itertools.islice(lines, SAMPLE_ROWS))
        self.separator = max("\t;,|", key=lambda separator: _regularity(head, separator))
        self._check_quotes(SAMPLE_ROWS)
        sample = [row for row in itertools.islice(self._rows(), SAMPLE_ROWS) if _filled(row[2])]
        self.names = []
        if sample:
            position = _find_header([cells for _, _, cells in sample])
            self._header_row, self._header_line, header = sample[position]
            self._sample = [cells for _, _, cells in sample[position + 1 :]]
            self.names = self._fit_header(header)

    def _fit_header(self, header: list[str]) -> list[str]:
        """Pads the header where the rows, unlike it, end with a separator."""
        if self._sample and all(len(c) > len(header) and not c[-1] for c in self._sample):
            return [*header, ""]
        return header

    def read(self, names: Sequence[str]) -> pa.Table:
        # Parsing numbers straight away takes a fraction of the memory that their text would.
        types = {name: self._guess_type(name) for name in names}
        lines = self._count_lines_if_quoted()
        try:
            table = self._read_as(types)
        except pa.ArrowInvalid:
            table = None
        if table is None or (lines and lines != self._header_line + len(table)):
            # An unclosed quote swallows the rows after it, and Arrow would not say so.
            was_quoted = self._quoted
            self._check_quotes()
            if table is None or was_quoted != self._quoted:
                table = self._read_as_text(names)
        if _all_empty(table).any():
            everything = self._batches(dict.fromkeys(range(len(self.names)), pa.string()))
            self._filled_rows = ~np.concatenate([_all_empty(batch) for batch in everything])
        return self._without_empty_rows(table)

    def as_written(self, name: str, column: pa.ChunkedArray) -> pa.ChunkedArray:
        if pa.types.is_string(column.type):
            return column
        return self._without_empty_rows(self._read_as_text([name]))[name]

    def locate(self, index: int) -> str:
        row, line, _ = next(itertools.islice(self._data_rows(), index, None))
        return _place(row, line)

    def _without_empty_rows(self, table: pa.Table) -> pa.Table:
        return table if self._filled_rows is None else table.filter(self._filled_rows)

    def _guess_type(self, name: str) -> pa.DataType:
        position = self.names.index(name)
        cells = [row[position] for row in self._sample if len(row) > position and row[position]]
        numeric = cells and all(map(_NUMBER.fullmatch, cells))
        return self._float_type(name) if numeric else pa.string()

    def _read_as_text(self, names: Sequence[str]) -> pa.Table:
        try:
            return self._read_as(dict.fromkeys(names, pa.string()))
        except pa.ArrowInvalid:
            for row, line, cells in self._data_rows():
                if len(cells) != len(self.names):
                    raise UserError(
                        f"{self.path}, {_place(row, line)}: {len(cells)} cells under a header of "
                        f"{len(self.names)}. Complete or remove the row, and put quotes round "
                        f"any value that contains {self.separator!r}."
                    ) from None
            raise

    def _read_as(self, types: dict[str, pa.DataType]) -> pa.Table:
        by_position = {self.names.index(name): kind for name, kind in types.items()}
        schema = pa.schema([(str(position), kind) for position, kind in by_position.items()])
        batches = list(self._batches(by_position)) if self._sample else []
        return pa.Table.from_batches(batches, schema).rename_columns(list(types))

    def _batches(self, types: dict[int, pa.DataType]) -> Iterator[pa.RecordBatch]:
        reading = pa.csv.ReadOptions(
            column_names=[str(position) for position in range(len(self.names))],
            skip_rows=self._header_line,
            block_size=MAX_ROW_BYTES,
        )
        parsing = pa.csv.ParseOptions(
            delimiter=self.separator,
            quote_char='"' if self._quoted else False,
            newlines_in_values=True,
            invalid_row_handler=lambda row: "error" if row.text.strip(' \t,;|"') else "skip",
        )
        converting = pa.csv.ConvertOptions(
            column_types={str(position): kind for position, kind in types.items()},
            include_columns=[str(position) for position in types],
            null_values=[""],
        )
        compression = "gzip" if self.gzipped else None
        with pa.input_stream(self.path, compression=compression) as stream:
            yield from pa.csv.open_csv(stream, reading, parsing, converting)

    def _count_lines_if_quoted(self) -> int:
        lines, quoted, last = 0, False, b""
        with self._bytes() as stream:
            while block := stream.read(MAX_ROW_BYTES):
                lines += block.count(b"\n")
                quoted, last = quoted or b'"' in block, block[-1:]
        return lines + (last != b"\n") if quoted else 0

    def _check_quotes(self, limit: int | None = None) -> None:
        last_line = 0
        try:
            for _, line, _ in itertools.islice(self._rows(), limit):
                last_line = line
        except csv.Error:
            if self.separator != "\t" or not self._quoted:
                raise UserError(
                    f"{self.path}, line {last_line + 1}: a quoted value does not end where its "
                    f"cell does, or is over {MAX_ROW_BYTES >> 20} MB. Close the quote, and write "
                    'a quote inside a value as "".'
                ) from None
            self._quoted = False  # Many TSV writers never quote, so a quote is just text.

    def _rows(self) -> Iterator[tuple[int, int, list[str]]]:
        """Each row's number in a spreadsheet, its last line in a text editor, and its cells."""
        quoting: Any = csv.QUOTE_MINIMAL if self._quoted else csv.QUOTE_NONE
        with self._text() as lines:
            reader = csv.reader(lines, delimiter=self.separator, quoting=quoting, strict=True)
            for row, cells in enumerate(reader, 1):
                yield row, reader.line_num, cells

    def _data_rows(self) -> Iterator[tuple[int, int, list[str]]]:
        """The rows that `read` returns, each with the line it starts on."""
        last_line = 0
        for row, line, cells in self._rows():
            if row > self._header_row and _filled(cells):
                yield row, last_line + 1, cells
            last_line = line


def _place(row: int, line: int) -> str:
    return f"row {row}" if row == line else f"row {row} (line {line})"


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _regularity(lines: list[str], separator: str) -> int:
    """How many rows this separator cuts into the same number of cells, two or more."""
    widths = Counter(len(cells) for cells in csv.reader(lines, delimiter=separator))
    return max((count for width, count in widths.items() if width > 1), default=0)


def _find_header(rows: list[list[str]]) -> int:
    """Skips titles and notes, which fill fewer cells than the header below them."""
    filled = [_filled(cells) for cells in rows]
    usual = sorted(filled)[len(filled) // 2]
    first = next(i for i, count in enumerate(filled) if 2 * count > usual)
    for i in range(first, min(first + 10, len(rows))):
        if filled[i] >= usual:
            all_names = not any(_NUMBER.fullmatch(cell) for cell in rows[i])
            return i if all_names and rows[first][0].strip() else first
    return first


def _all_empty(table: pa.Table | pa.RecordBatch) -> np.ndarray:
    empty = np.ones(len(table), bool)
    for column in table.columns:
        if pa.types.is_string(column.type):
            empty &= np.asarray(pc.equal(pc.utf8_trim_whitespace(column), ""))
        else:
            empty &= np.asarray(column.is_null())
        if not empty.any():
            break
    return empty
