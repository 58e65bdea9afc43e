"""Live moderation and export: `python benchmarks/deployment.py live|export RUN`.

`live` times a moderation run with scores given, and `export` times any run's two formats.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import jaxrl

JAXRL = [sys.executable, "-m", "jaxrl"]


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def command(*arguments: Any, given: bytes = b"") -> float:
    line = [*JAXRL, *map(str, arguments)]
    return seconds(lambda: subprocess.run(line, input=given, check=True, capture_output=True))


def live(run: str, folder: Path) -> None:
    from jaxrl_envs.moderation import generate
    from jaxrl_envs.moderation.live import Moderator

    log = generate.conversations(1200, seed=1)
    rows = zip(log.thread.tolist(), log.user.tolist(), log.score.tolist(), log.group, strict=True)
    messages = [
        {"thread": thread, "user": user, "score": score, "language": log.groups[group]}
        for thread, user, score, group in rows
    ]
    print(f"{len(messages):,} messages in {log.num_threads:,} threads, saved to a file")
    for explore in (False, True):
        with Moderator(run, folder / f"state-{explore}", explore=explore) as moderator:
            moderator.decide("first", score=0.0)
            times = np.array([seconds(lambda m=m: moderator.decide(**m)) for m in messages])
        middle, tail = np.percentile(times, [50, 99]) * 1e6
        print(
            f"Moderator.decide, explore={explore}: {1 / times.mean():,.0f} messages/s, "
            f"median {middle:.0f} µs, 99th percentile {tail:.0f} µs"
        )
    lines = [json.dumps(message).encode() + b"\n" for message in messages]
    decide = "moderation", "decide", run, "--state"
    command(*decide, folder / "warm", given=lines[0])
    start = command(*decide, folder / "one", given=lines[0])
    whole = command(*decide, folder / "all", given=b"".join(lines))
    print(f"decide: {start:.1f} s for one message, {whole:.1f} s for all")
    written = command("moderation", "log", folder / "all", "--out", folder / "log.jsonl")
    print(f"log: {written:.1f} s")
    print(f"audit: {command('moderation', 'audit', run, '--out', folder):.1f} s")


def export(run: str, folder: Path) -> None:
    import onnxruntime

    from jaxrl.runs.export_program import Program

    for name in ("policy.onnx", "policy.jax"):
        taken = command("export", run, "--out", folder / name)
        print(f"export {name}: {taken:.1f} s, {(folder / name).stat().st_size / 1e3:,.0f} kB")
    session = onnxruntime.InferenceSession(folder / "policy.onnx")
    for rows, calls in ((1, 10_000), (1024, 200)):
        inputs = Program(jaxrl.load(run)).examples(np.random.default_rng(0), rows)
        times = [seconds(lambda x=inputs: session.run(None, x)) for _ in range(calls)]
        print(f"onnxruntime, batch of {rows}: median {np.median(times) * 1e6:,.0f} µs")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("live", "export"))
    parser.add_argument("run")
    options = parser.parse_args()
    jaxrl.setup()
    with tempfile.TemporaryDirectory() as scratch:
        {"live": live, "export": export}[options.what](options.run, Path(scratch))
