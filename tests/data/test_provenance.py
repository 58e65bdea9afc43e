import numpy as np
import pandas as pd
import pytest

from jaxrl.data.load import DatasetSettings, load_dataset
from jaxrl.data.provenance import fingerprints, seen_episodes

ROWS = 600
KINDS = ["continuous", "same customers", "discrete with ids", "discrete", "episodes"]
KINDS += ["clock times", "days"]


def log(kind, seed, rows=ROWS):
    rng = np.random.default_rng(seed)
    x = {
        "continuous": rng.standard_normal(rows),
        "same customers": np.random.default_rng(9).standard_normal(rows),
    }.get(kind, rng.integers(3, size=rows))
    frame = pd.DataFrame({"x": x, "action": (x > 0) ^ (rng.random(rows) < 0.1)}).astype(
        {"action": int}
    )
    frame["reward"] = rng.integers(2, size=rows)
    if kind == "discrete with ids":
        frame["id"] = np.arange(rows)
    if kind == "clock times":
        frame["at"] = 1.7e9 + 1e5 * seed + 1.37 * np.arange(rows)
    if kind == "days":
        frame["day"] = 100 * seed + np.arange(rows) // 100
    if kind == "episodes":
        frame["episode"], frame["order"] = np.divmod(np.arange(rows) + seed * 10_000, 20)
    return frame


@pytest.fixture(params=KINDS)
def trained(request, tmp_path):
    kind = request.param
    old = log(kind, 0)
    old.to_csv(path := tmp_path / "old.csv", index=False)
    data = load_dataset(DatasetSettings(path=path, features="x"))
    np.savez(tmp_path / "prints.npz", **fingerprints(data))

    def left(frame, name="new.parquet", **settings):
        path = tmp_path / name
        frame.to_parquet(path) if "parquet" in name else frame.to_json(
            path, orient="records", lines=True
        )
        new = load_dataset(DatasetSettings(path=path, **settings), columns=data.columns)
        with np.load(tmp_path / "prints.npz") as prints:
            return frame.iloc[new.select(~seen_episodes(new, prints)).row]

    return kind, old, old.iloc[data.split().test.row], left


def rows(frame):
    return sorted(frame[["x", "action", "reward"]].itertuples(index=False))


def test_only_the_test_part_of_a_copy_is_left(trained):
    _, old, test, left = trained
    shuffled = old.sample(frac=1, random_state=0).iloc[:, ::-1]
    assert rows(left(shuffled)) == rows(left(shuffled, "new.jsonl")) == rows(test)
    assert rows(left(old.assign(profit=2.5), reward="profit")) == rows(test)


def test_appended_rows_are_kept(trained):
    kind, old, test, left = trained
    fresh = log(kind, 1)
    expected = rows(pd.concat([test, fresh]))
    assert rows(left(pd.concat([old, fresh]))) == rows(left(pd.concat([fresh, old]))) == expected
    if kind not in ("discrete", "days"):
        assert rows(left(pd.concat([old, fresh]).sample(frac=1, random_state=0))) == expected


@pytest.mark.parametrize("size", [ROWS // 2, ROWS, 5 * ROWS])
def test_a_fresh_log_that_looks_alike_loses_nothing(trained, size):
    kind, _, _, left = trained
    # With three states and no ids, nothing could show that it is fresh.
    assert len(left(log(kind, 1, size))) == (0 if kind == "discrete" else size)


@pytest.mark.parametrize(
    "trained", ["continuous", "discrete", "clock times", "days"], indirect=True
)
def test_no_training_row_is_left_in_a_rolling_window_or_a_filtered_copy(trained):
    kind, old, test, left = trained
    both = pd.concat([old, log(kind, 1).set_axis(range(ROWS, 2 * ROWS))])
    for part in (both[200:], both[both.x > 0]):
        kept = set(left(part).index)
        assert kept <= {*test.index, *range(ROWS, 2 * ROWS)}
        if kind != "discrete":
            assert kept >= set(part.index[part.index >= ROWS])


def test_rewards_filled_in_later_hide_nothing(trained):
    _, old, test, left = trained
    assert len(left(old.assign(reward=old.reward + 1))) == len(test)
