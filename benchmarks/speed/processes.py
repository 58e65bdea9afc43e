"""One measurement is one process, in a folder of its own.

A child's peak memory starts from its parent's, so the harness imports nothing large until the end.
"""

import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from .contenders import Contender
from .job import Job, Timing

BENCHMARKS = Path(__file__).resolve().parents[1]
# A library without bytecode on disk would spend seconds of every process on its imports.
NOT_INHERITED = ("JAX_COMPILATION_CACHE", "JAX_PERSISTENT_CACHE", "PYTHONDONTWRITEBYTECODE")
# For environments whose data comes from jaxrl: the module that saves it in a peer's folder.
EXPORTERS, EXPORTED = {"moderation-classic": "export_threads"}, "tables.npz"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def inherited() -> dict[str, str]:
    return {key: value for key, value in os.environ.items() if not key.startswith(NOT_INHERITED)}


def variables(cache: Path) -> dict[str, str]:
    """A worker's environment variables, in which `cache` is the only compilation cache."""
    # Matplotlib's list of fonts also lives under XDG_CACHE_HOME, but it is no compiled program.
    fonts = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "matplotlib"
    ours = {"XDG_CACHE_HOME": str(cache), "PYTHONPATH": str(BENCHMARKS)}
    return {"MPLCONFIGDIR": str(fonts)} | inherited() | ours


def ask(python: Path, module: str, *arguments: str) -> str:
    """What an untimed module of this package prints."""
    command = [str(python), "-m", f"speed.{module}", *arguments]
    return subprocess.check_output(command, cwd=BENCHMARKS, text=True)


def arguments(contender: Contender, job: Job | None) -> list[str]:
    if job is None:
        return ["-m", "jaxrl", "--help"]
    if contender.worker != "command":
        return ["-m", f"speed.{contender.worker}", json.dumps(dataclasses.asdict(job))]
    changes = [f"--set={key}={json.dumps(value)}" for key, value in job.overrides().items()]
    return ["-m", "jaxrl", "train", str(job.recipe), "--out", "run", *changes]


def measure(python: Path, contender: Contender, job: Job | None, cache: Path) -> dict[str, Any]:
    """The process's time and peak memory with the worker's `Timing`, or else an "error"."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if job and contender.role != "ours" and (module := EXPORTERS.get(job.env.get("name", ""))):
            ask(Path(sys.executable), module, str(folder / EXPORTED), json.dumps(job.env))
        with (folder / "log").open("wb") as log:
            began = time.perf_counter()
            child = subprocess.Popen(
                [python, *arguments(contender, job)],
                cwd=folder,
                env=variables(cache),
                stdout=log,
                stderr=log,
            )
            _, status, usage = os.wait4(child.pid, 0)
            seconds = time.perf_counter() - began
        child.returncode = os.waitstatus_to_exitcode(status)
        if child.returncode:
            output = (folder / "log").read_text(encoding="utf-8", errors="replace")
            return {"error": f"{output[-3000:]}Exit status {child.returncode}."}
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        whole = {"process_seconds": seconds, "peak_megabytes": peak / 1e6}
        return whole if job is None else whole | _timing(folder, contender, job)


def _timing(folder: Path, contender: Contender, job: Job) -> dict[str, Any]:
    if contender.worker != "command":
        return json.loads((folder / "timing.json").read_text(encoding="utf-8"))
    summary = json.loads((folder / "run" / "summary.json").read_text(encoding="utf-8"))
    return dataclasses.asdict(Timing.of_summary(summary, job.stage))
