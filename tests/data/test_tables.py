import csv
import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl.core.errors import UserError
from jaxrl.data.tables import column_names, read_table

CLEAN = "user_id,reward,done\n007,0.5,1\nNA,-1.25,0\n7,3,0\n"
ROWS = [
    {"user_id": "007", "reward": 0.5, "done": True},
    {"user_id": "NA", "reward": -1.25, "done": False},
    {"user_id": 7, "reward": 3, "done": 0},
]
JSON_LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
SAVED = {
    "clean.csv": CLEAN,
    "bom.csv": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "mac.csv": CLEAN.replace("\n", "\r"),
    "tabs.TSV": CLEAN.replace(",", "\t"),
    "semicolons.csv": SEMICOLONS,
    "hint.csv": "sep=;\n" + SEMICOLONS,
    "header.csv": CLEAN.replace("user_id,reward", " User ID , REWARD"),
    "title.csv": "Report, March\n\n" + CLEAN,
    "padded-title.csv": "Report,,\nExported,today,\n,,\n" + CLEAN,
    "gaps.csv": CLEAN.replace("\nNA", "\n\n,,\n  \nNA") + ",,\n",
    "trailing.csv": CLEAN.replace("\n", ",\n").replace("done,", "done"),
    "index.csv": ",user_id,reward,done\n0,007,50%,Yes\n1,NA,-1.25,no\n2,7,3e0,FALSE",
    "zipped.csv.gz": CLEAN,
    "lines.jsonl": "\ufeff" + JSON_LINES + "\n",
    "lines.jsonl.gz": JSON_LINES,
}


@pytest.fixture
def write(tmp_path):
    def write(text, name="log.csv"):
        data = text.encode()
        (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
        return tmp_path / name

    return write


@pytest.fixture
def column(write):
    return lambda *cells: read_table(write("x;y\n" + "".join(f"{c};1\n" for c in cells)))


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_values(write, name):
    table = read_table(write(SAVED[name], name))
    assert table.text("user_id").tolist() == ["007", "NA", "7"]
    assert table.numbers("reward").tolist() == [0.5, -1.25, 3]
    assert table.flags("done").tolist() == [True, False, False]


def test_parquet_keeps_long_ids_lists_and_times(tmp_path):
    data = {
        "id": [2**62 + 1, 2**62, 2**62 + 1],
        "obs": [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]],
        "at": pa.array([0, 1500, 3000], pa.timestamp("ms", "Asia/Tokyo")),
        "kind": pa.array(["a", None, "a"]).dictionary_encode(),
    }
    pq.write_table(pa.table(data), tmp_path / "log.parquet")
    table = read_table(tmp_path / "log.parquet")
    assert table.ids("id")[0].tolist() == [0, 1, 0]
    assert table.numbers("obs", np.float32).tolist() == data["obs"]
    assert table.times("at").tolist() == [0, 1.5, 3]
    assert table.ids("kind", missing=-1)[0].tolist() == [0, -1, 0]


@pytest.mark.parametrize(
    ("name", "text"), [("a.csv", "x,y\n0.1,0.1\n"), ("a.jsonl", '{"x": 0.1, "y": 0.1}')]
)
def test_only_the_named_columns_are_parsed_as_float32(write, name, text):
    table = read_table(write(text, name), float32=["X"])
    assert table.numbers("x").tolist() == [float(np.float32(0.1))]
    assert table.numbers("y").tolist() == [0.1]


def test_ids_that_look_like_numbers_stay_text(write):
    codes, names = read_table(write("id,x\n007,1\n,\n7,1\n7.0,1\n007,1\n")).ids("id")
    assert (codes.tolist(), names) == ([0, 1, 2, 0], ["007", "7", "7.0"])


def test_a_row_is_empty_only_if_the_unread_columns_are_too(write):
    table = read_table(write("a,b\n1,x\n,y\n,\n2,z\n"), ["a"])
    assert table.columns == ("a",)
    assert table.numbers("a", missing=-1).tolist() == [1, -1, 2]


def test_errors_count_titles_gaps_and_quoted_newlines(write):
    table = read_table(write('Title\n\ntext,x\n"two\nlines",1\n\nfine,oops\n'))
    with pytest.raises(UserError, match=r"log.csv, row 6 \(line 7\), column 'x': 'oops'"):
        table.numbers("x")


def test_faults_and_columns_past_the_sampled_rows_are_found(write):
    with pytest.raises(UserError, match="row 502, column 'b'"):
        read_table(write("a,b\n" + "1,2\n" * 500 + "1,x\n")).numbers("b")
    path = write('{"a": 1}\n' * 500 + '{"a": 1.5, "late": 2}\n', "log.jsonl")
    assert column_names(path) == ["a", "late"]
    table = read_table(path, ["a", "late"])
    assert (table.numbers("a")[-1], table.numbers("late", missing=0).sum()) == (1.5, 2)


@pytest.mark.parametrize("before", [1, 500])
def test_an_unclosed_quote_swallows_no_rows(write, before):
    text = "a,text\n" + "1,x\n" * before + '2,"hello\n3,y\n4,z\n'
    with pytest.raises(UserError, match=f"line {before + 2}: a quoted value"):
        read_table(write(text), ["a"])
    tabs = read_table(write(text.replace(",", "\t"), "log.tsv"))
    assert tabs.text("text").tolist()[-3:] == ['"hello', "y", "z"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "reward,b\n", "is empty"),
        ("a.jsonl", "\n", "is empty"),
        ("a.csv", "rewards,b\n1,2\n", "no column 'reward'. Did you mean 'rewards'"),
        ("a.csv", "reward,reward\n1,2\n", "2 columns named"),
        ("a.csv", "reward,b\n1,2\n1,2,3\n1,2\n", "row 3: 3 cells"),
        ("a.jsonl", '{"reward": 1}\n\n{"reward"\n', "row 3: this is not a JSON object"),
        ("a.parquet", "reward\n1\n", "Cannot read"),
        ("a.xlsx", "x", "no known table ending"),
    ],
)
def test_bad_files_get_one_message(write, name, text, message):
    with pytest.raises(UserError, match=message):
        read_table(write(text, name), ["reward"])


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,234", "0,5"], [1.234, 0.5]),
        (["1,234", "1,234.5"], [1234, 1234.5]),
        (["1.234,5", "−2"], [1234.5, -2]),
    ],
)
def test_the_column_settles_what_a_comma_means(column, cells, expected):
    assert column(*cells).numbers("x").tolist() == expected


@pytest.mark.parametrize(
    ("method", "cells", "message"),
    [
        ("numbers", ["1", "1,234"], "decimal or a thousands"),
        ("numbers", ["0,5", "1.234"], "point among decimal commas"),
        ("numbers", ["1", "NaN"], "missing"),
        ("numbers", ["1", "inf"], "infinite"),
        ("flags", ["1", "2"], "not a yes or a no"),
        ("ids", ["a", ""], "missing"),
        ("ids", ["1", "1.23457E+17"], "rounded"),
        ("times", ["01/01/2024", "01/02/2024"], "day or month first"),
        ("times", ["2024-01-01", "soon"], "not a date"),
    ],
)
def test_doubtful_cells_are_refused_with_their_row(column, method, cells, message):
    with pytest.raises(UserError, match=f"row 3, column 'x': .*{message}"):
        getattr(column(*cells), method)("x")


def test_whole_numbers_are_never_rounded(column):
    with pytest.raises(UserError, match=r"row 3.*whole number"):
        column("1", "1.5").numbers("x", np.int32)


@pytest.mark.parametrize(
    "cells",
    [
        ["2024-02-01 13:00:00", "2024-02-13T15:00+02:00"],
        ["01/02/2024 13:00", "13/02/2024 13:00"],
        ["2/1/24 1:00 PM", "2/13/24 1:00 pm"],
        ["01.02.2024 13:00", "13.02.2024 13:00"],
        ["Feb 1, 2024 13:00", "13 February 2024 13:00"],
        ["1706792400", "1707829200"],
    ],
)
def test_spellings_of_a_time_agree(column, cells):
    assert column(*cells).times("x").tolist() == [1706792400, 1707829200]


@given(st.lists(st.text('ab ,;"\n\té', max_size=8), min_size=1), st.sampled_from(",;\t"))
def test_any_text_survives_a_round_trip(tmp_path_factory, texts, separator):
    path = tmp_path_factory.mktemp("table") / "log.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([("n", "text"), *enumerate(texts)])
    assert read_table(path).text("text").tolist() == [text.strip() for text in texts]
