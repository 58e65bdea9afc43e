"""Kill `jaxrl train` at random moments, resume, and compare with the unbroken run bit for bit.

python benchmarks/runs_kills.py [--kills 50] [--seed 0] [--only ppo]

The self-play run needs the extra `pgx`.
"""

import argparse
import collections
import json
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jaxrl.core import trees
from jaxrl.runs import checkpoints
from jaxrl.runs.folder import RunFolder

# Saving after every chunk puts many of the kills in the middle of a save.
COMMON = "run.checkpoint_seconds=0 evaluation.episodes=16 evaluation.validation_episodes=16"
RUNS = {
    "ppo": "moderation bc.teacher_steps=4096 ppo.total_steps=200000 run.episode_log=true",
    "dqn": "dqn seeds=2 dqn.total_steps=20000 dqn.buffer_size=8000 run.episode_log=true",
    "bppo": "bppo-pendulum collect.ppo_steps=8192 collect.steps=8000 bc.epochs=8 "
    "critics.updates=8 critics.gradient_steps=100 bppo.updates=8 bppo.gradient_steps=20",
    "self_play": "cartpole env.name=pgx:tic_tac_toe stages=[self_play] "
    "self_play.total_steps=150000 evaluation.cross_play_episodes=16 run.episode_log=true",
}
SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGINT, signal.SIGKILL)


def command(*arguments: Any) -> list[str]:
    return [sys.executable, "-m", "jaxrl", *map(str, arguments)]


def training(name: str, out: Path) -> list[str]:
    recipe, *settings = f"{RUNS[name]} {COMMON}".split()
    return command("train", recipe, "--out", out, *(f"--set={own}" for own in settings))


def contents(path: Path) -> dict[str, Any]:
    """All that a finished run holds, except for its timings."""
    folder = RunFolder.open(path)
    summary = json.loads(folder.summary.read_text())
    found = {"metrics": folder.metrics.read_text()}
    for stage, report in summary["stages"].items():
        del report["steps_per_second"], report["compile_seconds"]
        for arrays in (folder.policies(stage), folder.checkpoints(stage)[0]):
            found[str(arrays.relative_to(folder.path))] = trees.digest(checkpoints.load(arrays)[0])
    if folder.episodes.exists():
        lines = folder.episodes.read_text().splitlines()
        found["episodes"] = "\n".join(line.partition('"time"')[0] for line in lines)
    return {**found, "summary": summary}


def run_until(arguments: Sequence[str], moment: Callable[[], bool], number: int) -> bool:
    """Send a signal when the `moment` comes. False if the command ended first."""
    with tempfile.TemporaryFile() as output:
        # A shell's background jobs ignore Ctrl-C, and so would their children.
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        with subprocess.Popen(arguments, stdout=output, stderr=output) as process:
            signal.signal(signal.SIGINT, previous)
            while process.poll() is None and not moment():
                time.sleep(0.002)
            process.send_signal(number)
        output.seek(0)
        assert process.returncode in (0, 130, -number), output.read().decode()
    return process.returncode != 0


def after(mark: Path, seconds: float) -> Callable[[], bool]:
    """True from so many seconds after a file appears."""
    seen: list[float] = []

    def moment() -> bool:
        if not seen and mark.exists():
            seen.append(time.time())
        return bool(seen) and time.time() > seen[0] + seconds

    return moment


def where(path: Path) -> str:
    """What a killed run was doing, as far as its folder shows."""
    if list(path.glob("checkpoints/*/*tmp*")) or list(path.glob("policies/*tmp*")):
        return "in a save"
    if not (begun := {own.name for own in path.glob("checkpoints/*")}):
        return "before the first save"
    if begun != {own.name for own in path.glob("policies/*")}:
        return "in a stage, between saves"
    return "between stages or in the test"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=RUNS, help="just this learner's share of the kills")
    options = parser.parse_args()
    tally: collections.Counter[str] = collections.Counter()
    for index, name in enumerate(RUNS):
        if options.only not in (None, name):
            continue
        rng = random.Random(options.seed + index)
        with tempfile.TemporaryDirectory() as scratch:
            out = Path(scratch, "run")
            for _ in range(2):  # The second is timed, with its programs cached.
                shutil.rmtree(out, ignore_errors=True)
                subprocess.run(training(name, out), check=True, capture_output=True)
            expected, end = contents(out), (out / "summary.json").stat().st_mtime
            span = end - (out / "recipe.toml").stat().st_mtime
            for kill in range(index, options.kills, len(RUNS)):
                number = SIGNALS[kill % len(SIGNALS)]
                while (out / "summary.json").exists():  # A signal that came too late is no kill.
                    shutil.rmtree(out)
                    # Much of so short a run is its start, so most count from the first update.
                    mark = out / ("recipe.toml" if kill % 7 == 0 else "metrics.jsonl")
                    delay = rng.uniform(0, span)
                    if not run_until(training(name, out), after(mark, delay), number):
                        span = delay
                place = where(out)
                subprocess.run(command("resume", out), check=True, capture_output=True)
                verdict = "identical" if contents(out) == expected else "DIFFERENT"
                print(f"{name:<10} {number.name:<8} {place:<30} {verdict}", flush=True)
                tally.update([name, number.name, place, verdict])
    print(dict(tally))
    sys.exit(tally["DIFFERENT"] > 0)


if __name__ == "__main__":
    main()
