"""Turns a column of cells into numbers, flags, text or times. A missing value becomes NaN."""

import warnings

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxrl.policies.columns import BLANKS

_TRUE = ("1", "true", "t", "yes", "y")
_FALSE = ("0", "false", "f", "no", "n")
_NUMBER = r"^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)$"
_LIKE_A_NUMBER = r"^[-+−]?[$€£]?[.,]?\d[\d.,\s\xa0']*(e[-+]?\d+)?\s?[%€]?$"
_MAYBE_THOUSANDS = r"^[-+]?[1-9]\d{0,2},\d{3}$"
_DAY_AND_MONTH = r"^\d{1,2}[-/.]\d{1,2}[-/.]\d{2}"


class CellError(Exception):
    """Row `index` cannot be converted."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(problem)
        self.index, self.problem = index, problem


def strings(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_nested(column.type):
        raise CellError(0, "expected one value, not a list or an object. Flatten the column.")
    if pa.types.is_floating(column.type):
        # Whole-number ids become floats when a data frame has gaps in them.
        column = pc.if_else(pc.is_nan(column), None, column)
        exact = pc.less(pc.abs(column), 2.0 ** (53 if column.type == pa.float64() else 24))
        _require(exact, column, "is too long to be exact as a float. Store the column as text.")
    return pc.utf8_trim_whitespace(column.cast(pa.large_string())).fill_null("")


def coded(column: pa.ChunkedArray) -> pa.DictionaryArray:
    """`strings` as codes by first appearance, null where empty. Each value is converted once."""
    if pa.types.is_nested(column.type) or pa.types.is_null(column.type):
        column = strings(column)
    raw = column.dictionary_encode().combine_chunks()
    try:
        texts = strings(pa.chunked_array([raw.dictionary])).combine_chunks()
    except CellError as error:
        raise CellError(pc.index(raw.indices, error.index).as_py(), error.problem) from None
    merged = pc.if_else(pc.equal(texts, ""), None, texts).dictionary_encode()
    return pa.DictionaryArray.from_arrays(merged.indices.take(raw.indices), merged.dictionary)


def numbers(column: pa.ChunkedArray) -> np.ndarray:
    """Floats `[N]`, or `[N, D]` for lists of one length."""
    if pa.types.is_nested(column.type) and hasattr(column.type, "value_type"):
        return _vectors(column)
    if pa.types.is_floating(column.type):
        return column.to_numpy()
    if pa.types.is_integer(column.type) or pa.types.is_boolean(column.type):
        return column.cast(pa.float64(), safe=False).to_numpy()
    words = _words(column)
    text = _with_decimal_points(pc.replace_substring(words, "−", "-"))
    percent = pc.ends_with(text, "%")
    text = pc.utf8_rtrim(text, "% \xa0")
    _require(pc.match_substring_regex(text, _NUMBER), words, "is not a number. Write it as 1234.5.")
    return pc.divide(text.cast(pa.float64()), pc.if_else(percent, 100.0, 1.0)).to_numpy()


def holds_numbers(column: pa.ChunkedArray) -> bool:
    """Whether most filled cells look like numbers, so that one typing error makes no categories."""
    if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
        words = _words(column).drop_null()
        return 2 * _matches(words, _LIKE_A_NUMBER).sum() >= len(words)
    return not (pa.types.is_boolean(column.type) or pa.types.is_temporal(column.type))


def written_as_nan(column: pa.ChunkedArray) -> np.ndarray:
    """bool `[N]`: the cell holds NaN itself, as opposed to nothing."""
    if pa.types.is_floating(column.type):
        return np.asarray(pc.is_nan(column).fill_null(False))
    if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
        return _matches(column, r"(?i)^\s*nan\s*$")
    return np.zeros(len(column), bool)


def lists(column: pa.ChunkedArray) -> tuple[np.ndarray, pa.ChunkedArray]:
    """The row and text of each item of a column of lists, or of text such as 'a|b' or '[1, 2]'."""
    if not hasattr(column.type, "value_type"):
        text = pc.utf8_trim(strings(column), "[](){} ")
        separator = r"[,;|]" if _matches(text, "[,;|]").any() else r"\s+"
        column = pc.split_pattern_regex(text, separator)
    rows = np.repeat(np.arange(len(column)), pc.list_value_length(column).fill_null(0).to_numpy())
    items = pc.utf8_trim(strings(pc.list_flatten(column)), "\"' ")
    filled = np.asarray(pc.not_equal(items, ""))
    return (rows, items) if filled.all() else (rows[filled], items.filter(filled))


def entries(column: pa.ChunkedArray) -> dict[str, pa.ChunkedArray]:
    """A column of maps as one column a key, null where a row lacks the key."""
    if pa.types.is_struct(column.type):
        return dict(zip((field.name for field in column.type), column.flatten(), strict=True))
    if not pa.types.is_map(column.type):
        _require(np.asarray(column.is_null()), column, 'is not a map such as {"0": 1.5}.')
        return {}
    pair = pa.struct([column.type.key_field, column.type.item_field])
    pairs = column.combine_chunks().cast(pa.list_(pair))
    keys, values = pairs.flatten().flatten()
    coded = keys.dictionary_encode()
    places = np.full((len(coded.dictionary), len(column)), -1, np.int32)
    rows = np.repeat(np.arange(len(column)), pairs.value_lengths().fill_null(0))
    places[np.asarray(coded.indices), rows] = np.arange(len(rows))
    return {
        str(key): pa.chunked_array([values.take(pa.array(place, mask=place < 0))])
        for key, place in zip(coded.dictionary.to_pylist(), places, strict=True)
    }


def flags(column: pa.ChunkedArray, true: tuple[str, ...], false: tuple[str, ...]) -> np.ndarray:
    """1.0, 0.0 or NaN."""
    problem = "is not a yes or a no. Write 1/0, true/false or yes/no."
    if pa.types.is_floating(column.type) or pa.types.is_integer(column.type):
        values = numbers(column)
        _require(np.isnan(values) | (values == 0) | (values == 1), column, problem)
        return values
    words = pc.replace_substring_regex(_words(column), r"^([01])[.,]0+$", r"\1")
    yes = np.asarray(pc.is_in(words, pa.array(_TRUE + true)))
    no = np.asarray(pc.is_in(words, pa.array(_FALSE + false)))
    missing = np.asarray(words.is_null())
    _require(yes | no | missing, words, problem)
    return np.where(missing, np.nan, yes)


def times(column: pa.ChunkedArray) -> np.ndarray:
    """Seconds since 1970 for dates, where no zone means UTC. Numbers stay as they are."""
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        return _seconds(column.to_numpy())
    if pa.types.is_floating(column.type) or pa.types.is_integer(column.type):
        return numbers(column).astype(np.float64)
    words = _words(column)
    if not len(words.drop_null()) or _matches(words.drop_null()[:1], r"^[-+]?\d*[.,]?\d+$").all():
        return numbers(column)
    return _dates(pc.utf8_upper(words))


def _dates(text: pa.ChunkedArray) -> np.ndarray:
    missing = np.asarray(text.is_null())
    seconds = _parse_dates(text, "ISO8601")
    if np.array_equal(np.isnan(seconds), missing):
        return seconds
    problem = "is not a date. Write it as 2024-03-31 14:05:00."
    two_ways = _matches(text, _DAY_AND_MONTH)
    others = np.isnan(seconds) & ~two_ways & ~missing
    if others.any():
        seconds[others] = _parse_spelled_dates(text.filter(others))
    if two_ways.any():
        seconds[two_ways] = _day_or_month_first(text, two_ways)
    _require(~np.isnan(seconds) | missing, text, problem)
    return seconds


def _day_or_month_first(text: pa.ChunkedArray, rows: np.ndarray) -> np.ndarray:
    """Reads dates like 03/04/2024 the one way that the whole column allows."""
    parts = r"^(\d{1,2})[-/.](\d{1,2})[-/.](\d{4}|\d{2})\b,?"
    dates = text.filter(rows)
    fields = pc.extract_regex(dates, r"^(?P<a>\d+)\D(?P<b>\d+)")
    first, second = (pc.struct_field(fields, f).cast(pa.int32()).to_numpy() for f in "ab")
    # Dotted dates always put the day first.
    day_first = (first > 12).any() or _matches(dates, r"^\d+\.").all()
    if not day_first and not (second > 12).any() and (first != second).any():
        index = int(np.flatnonzero(rows)[np.argmax(first != second)])
        raise CellError(
            index, f"{_show(text, index)} could be day or month first. Write it as 2024-03-31."
        )
    iso = pc.replace_substring_regex(dates, parts, r"\3-\2-\1" if day_first else r"\3-\1-\2")
    return _parse_spelled_dates(pc.replace_substring_regex(iso, r"^(\d\d)-", r"20\1-"))


def _parse_spelled_dates(text: pa.ChunkedArray) -> np.ndarray:
    """Tries the first row's layout on all, which is quick, and then each leftover on its own."""
    # A time of day needs a date to parse, and any fixed one keeps the order.
    text = pc.replace_substring_regex(text, r"^(\d{1,2}:\d\d)", r"1970-01-01 \1")
    seconds = _parse_dates(text, None)
    left = np.isnan(seconds)
    if left.any():
        seconds[left] = _parse_dates(text.filter(left), "mixed")
    return seconds


def _parse_dates(text: pa.ChunkedArray, layout: str | None) -> np.ndarray:
    import pandas as pd

    with warnings.catch_warnings(action="ignore", category=UserWarning):
        parsed = pd.to_datetime(text.to_pandas(), format=layout, utc=True, errors="coerce")
    return _seconds(parsed.dt.tz_localize(None).to_numpy())


def _seconds(moments: np.ndarray) -> np.ndarray:
    return (moments - np.datetime64(0, "s")) / np.timedelta64(1, "s")


def _vectors(column: pa.ChunkedArray) -> np.ndarray:
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    width = int(lengths[0])
    if not width or (lengths != width).any():
        index = int(np.argmax(lengths != width))
        raise CellError(index, f"a list of {lengths[index]}. Give each row's list the same length.")
    try:
        values = numbers(pc.list_flatten(column))
    except CellError as error:
        raise CellError(error.index // width, error.problem) from None
    return values.reshape(len(column), width, *values.shape[1:])


def _with_decimal_points(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """Rewrites decimal commas and thousands marks, where the column shows which is which."""
    commas = _matches(text, ",")
    if not commas.any():
        return text
    either = _matches(text, _MAYBE_THOUSANDS)
    grouped = _matches(text, r"^[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?$")
    if (commas & ~grouped).any():
        points = _matches(text, r"\.") & ~_matches(text, r"^[-+]?[1-9]\d{0,2}(\.\d{3})+,\d+$")
        _require(~points, text, "has a point among decimal commas. Write all numbers as 1234.5.")
        return pc.replace_substring(pc.replace_substring(text, ".", ""), ",", ".")
    if not (grouped & ~either).any():
        _require(~either, text, "could have a decimal or a thousands comma. Write it as 1234.5.")
    return pc.replace_substring(text, ",", "")


def _words(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Lower-case text, with null for each usual way of writing 'no value'."""
    words = pc.utf8_lower(strings(column))
    return pc.if_else(pc.is_in(words, pa.array(BLANKS)), None, words)


def _matches(text: pa.ChunkedArray, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(text, pattern).fill_null(False))


def _require(valid: np.ndarray | pa.ChunkedArray, column: pa.ChunkedArray, problem: str) -> None:
    ok = valid if isinstance(valid, np.ndarray) else np.asarray(valid.fill_null(True))
    if not ok.all():
        index = int(ok.argmin())
        raise CellError(index, f"{_show(column, index)} {problem}")


def _show(column: pa.ChunkedArray, index: int) -> str:
    value = str(column[index].as_py())
    return repr(value if len(value) <= 32 else value[:29] + "...")
