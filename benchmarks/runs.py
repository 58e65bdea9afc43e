"""What saving and reporting cost, and what a sweep gains.

python benchmarks/runs.py overhead    (twice: the first time fills the compilation cache)
python benchmarks/runs.py sweep [--sample 8]
"""

import argparse
import collections
import functools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

RATES = (1e-4, 2e-4, 5e-4, 1e-3, 2e-3, 3e-3, 5e-3, 1e-2)
SEEDS = 8
OVERHEAD_RUNS = (
    "cartpole",
    "dqn",
    "moderation",
    "cartpole --seeds=2 --set=ppo.total_steps=2e7",
)


def timed(*arguments: Any, **options: Any) -> tuple[float, subprocess.CompletedProcess[str]]:
    began = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, check=True, capture_output=True, text=True, **options)
    return time.perf_counter() - began, done


def accounted(arguments: list[str]) -> None:
    """Run the command with a stopwatch on each part, and print their seconds.

    The difference between two whole runs would be lost in their noise.
    """
    from jaxrl.cli.main import script
    from jaxrl.runs import machine

    machine.setup()
    from jaxrl.runs import checkpoints, curves, loop, programs

    seconds: dict[str, float] = collections.defaultdict(float)

    def watch(owner: Any, name: str, part: str) -> None:
        function = getattr(owner, name)

        @functools.wraps(function)
        def watched(*given: Any, **named: Any) -> Any:
            began = time.perf_counter()
            try:
                return function(*given, **named)
            finally:
                seconds[part] += time.perf_counter() - began

        setattr(owner, name, watched)

    watch(loop.StageLoop, "_train", "loop")
    watch(loop.StageLoop, "_validate", "validation")
    watch(programs.Programs, "run", "updates")
    watch(checkpoints.Writer, "wait", "waiting")
    watch(curves, "draw", "picture")
    saves, saving = [], checkpoints.saving
    checkpoints.saving = lambda *given: saves.append(given) or saving(*given)
    sys.argv[1:] = arguments
    script()
    # Saves run beside the training, so their processor time is found by repeating them alone.
    began = time.perf_counter()
    for path, *contents in saves:
        before = time.process_time()
        saving(path.with_name(f"again-{path.name}"), *contents)()
        kind = "policies" if path.parent.name == "policies" else "checkpoints"
        seconds[kind] += time.process_time() - before
    seconds["repeats"] = time.perf_counter() - began
    print(json.dumps(seconds))


def overhead(options: argparse.Namespace) -> None:
    print("run; seconds; shares: reports, checkpoints, waiting for saves; final policies, picture")
    for run in OVERHEAD_RUNS[: options.runs]:
        with tempfile.TemporaryDirectory() as scratch:
            total, done = timed(__file__, "accounted", "train", *run.split(), "--out", scratch)
        spent = json.loads(done.stdout.splitlines()[-1])
        host = spent["loop"] - spent["updates"] - spent.get("validation", 0)
        parts = host, *(spent[name] for name in ("checkpoints", "waiting", "policies", "picture"))
        total -= spent["repeats"]
        print(f"{run:<45} {total:5.1f}", *(f"{part / total:6.2%}" for part in parts), flush=True)


def sweep(options: argparse.Namespace) -> None:
    def train(*arguments: Any, **more: Any) -> tuple[float, subprocess.CompletedProcess[str]]:
        with tempfile.TemporaryDirectory() as scratch:
            return timed("-m", "jaxrl", "train", "cartpole", "--out", scratch, *arguments, **more)

    together = "--seeds", SEEDS, "--sweep", f"ppo.learning_rate={','.join(map(str, RATES))}"
    train()  # These two fill the cache.
    logged = os.environ | {"JAX_LOG_COMPILES": "1"}
    log = train(*together, "--set", "ppo.total_steps=2048", env=logged)[1].stderr
    print(f"The training program was compiled {log.count('Compiling jit(_chunk)')} time(s).")
    every = [(rate, seed) for rate in RATES for seed in range(SEEDS)]
    sample = random.Random(0).sample(every, options.sample)
    each = []
    for index, (rate, seed) in enumerate(sample):
        each.append(train("--seed", seed, "--set", f"ppo.learning_rate={rate}")[0])
        if index == (len(sample) - 1) // 2:
            swept, done = train(*together)
    separate = len(every) * sum(each) / len(each)
    print(done.stdout)
    print(f"{len(each)} of the {len(every)} commands: {min(each):.2f} to {max(each):.2f} s each")
    print(f"all of them: {separate:.0f} s; the sweep: {swept:.1f} s; {separate / swept:.1f} times")


def main() -> None:
    if sys.argv[1:2] == ["accounted"]:
        accounted(sys.argv[2:])
        return
    parser = argparse.ArgumentParser(description=__doc__, prog=Path(__file__).name)
    parser.add_argument("part", choices=["overhead", "sweep"])
    parser.add_argument("--sample", type=int, default=8, help="how many separate commands to time")
    parser.add_argument("--runs", type=int, help="only the first so many runs for the overhead")
    options = parser.parse_args()
    {"overhead": overhead, "sweep": sweep}[options.part](options)


if __name__ == "__main__":
    main()
