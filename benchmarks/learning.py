"""Run the shipped recipes as a user would, each from a cold start, and print what they learn.

python benchmarks/learning.py [CASE ...] [--seed N] [--out DIR]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CASES = {
    "moderation": "moderation",
    "moderation-8": "moderation --seeds 8",
    "moderation-classic": "moderation-classic",
    "cartpole": "cartpole",
    "cartpole-8": "cartpole --seeds 8",
    "pendulum": "pendulum",
    "pendulum-8": "pendulum --seeds 8",
    "dqn-4": "dqn --seeds 4",
    "sac-4": "sac --seeds 4",
}


def measure(case: str, seed: int, out: Path) -> None:
    command = [sys.executable, "-m", "jaxrl", "train", *CASES[case].split()]
    command += ["--seed", str(seed), "--out", str(out / case)]
    with tempfile.TemporaryDirectory() as cache:
        variables = os.environ | {"XDG_CACHE_HOME": cache}
        variables.pop("JAX_COMPILATION_CACHE_DIR", None)
        print(f"\n$ jaxrl train {CASES[case]}", flush=True)
        began = time.perf_counter()
        process = subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, text=True)
        assert process.stderr is not None
        messages = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
    if status:
        raise SystemExit(messages)
    summary = json.loads((out / case / "summary.json").read_text(encoding="utf-8"))
    returns = summary["per_seed"][list(summary["stages"])[-1]]["return"]
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    print(f"{seconds:.1f} s, {megabytes:,.0f} MB, lowest seed's return {min(returns):.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs", time.strftime("learning-%H%M%S")))
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    for case in options.cases or CASES:
        measure(case, options.seed, options.out)


if __name__ == "__main__":
    main()
