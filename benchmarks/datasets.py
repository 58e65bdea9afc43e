"""Time to write and load a CartPole-like decision log and a plain table, and the load's memory.

    python benchmarks/datasets.py write FILE [--rows N]    log.jsonl, log.jsonl.gz, log.parquet
    python benchmarks/datasets.py table FILE [--rows N]    table.csv, table.parquet
    python benchmarks/datasets.py load FILE

Each runs in a process of its own, so that the peak is its own. Memory is read on Linux only.
"""

import argparse
import time
from pathlib import Path

import jax
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from jaxrl.core.actions import Discrete
from jaxrl.core.transitions import Transitions
from jaxrl.data.load import DatasetSettings, load_dataset
from jaxrl.data.log_writer import DecisionLog

LANES, STEPS = 250, 250


def write(path: Path, rows: int) -> None:
    rng, shape, seconds = np.random.default_rng(0), (STEPS, LANES), 0.0
    with DecisionLog(path, Discrete(2)) as log:
        for _ in range(rows // (LANES * STEPS)):
            obs = rng.standard_normal((STEPS + 1, LANES, 4), np.float32)
            steps = Transitions(
                obs=obs[:-1],
                action=rng.integers(2, size=shape, dtype=np.int32),
                reward=np.ones(shape, np.float32),
                terminated=rng.random(shape) < 0.02,
                truncated=np.zeros(shape, bool),
                next_obs=obs[1:],
                log_prob=np.log(rng.uniform(0.1, 1, shape)).astype(np.float32),
            )
            start = time.perf_counter()
            log.write(steps)
            seconds += time.perf_counter() - start
    print(f"{path.name}: wrote {log.rows:,} rows in {seconds:.1f} s")


def table(path: Path, rows: int) -> None:
    rng = np.random.default_rng(0)
    columns: dict[str, object] = {name: rng.standard_normal(rows, np.float32) for name in "abcd"}
    columns |= {
        "episode": np.arange(rows) // 50,
        "action": pa.array(["allow", "review", "block"]).take(rng.integers(3, size=rows)),
        "reward": rng.random(rows).round(2),
        "propensity": rng.uniform(0.1, 1, rows).round(4),
    }
    save = pa.parquet.write_table if path.suffix == ".parquet" else pa.csv.write_csv
    save(pa.table(columns), path)


def load(path: Path) -> None:
    features = tuple("abcd") if path.name.startswith("table") else None
    before, start = megabytes("VmRSS"), time.perf_counter()
    data = load_dataset(DatasetSettings(path=str(path), features=features))
    seconds, peak = time.perf_counter() - start, megabytes("VmHWM") - before
    held = data.transitions, data.episode, data.row, data.has_next, data.complete, data.propensity
    size = sum({id(leaf): leaf.nbytes for leaf in jax.tree.leaves(held)}.values()) / 1e6
    print(
        f"{path.name}: loaded {len(data):,} rows in {seconds:.1f} s; "
        f"arrays {size:.0f} MB, peak {peak:.0f} MB above the imports ({peak / size:.1f}x)"
    )


def megabytes(field: str) -> float:
    status = Path("/proc/self/status")
    lines = status.read_text().splitlines() if status.exists() else []
    return next((int(line.split()[1]) * 1024e-6 for line in lines if field in line), np.nan)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["write", "table", "load"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--rows", type=int, default=1_000_000)
    options = parser.parse_args()
    if options.job == "load":
        load(options.file)
    else:
        {"write": write, "table": table}[options.job](options.file, options.rows)
