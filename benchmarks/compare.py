"""Time jaxrl against other libraries on identical settings. README.md gives the method."""

import argparse
import dataclasses
import json
import math
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from speed import peers, processes, schedule
from speed.contenders import CONTENDERS
from speed.workloads import WORKLOADS, Workload

FORMAT = 1
# It fills warm caches. No recorded run has it, so a cache cannot hold one seed's own program.
PRIMING_SEED = 1_000_000


def parser() -> argparse.ArgumentParser:
    names = f"Workloads: {', '.join(WORKLOADS)}. Contenders: {', '.join(CONTENDERS)}."
    parser = argparse.ArgumentParser(description=__doc__, epilog=names)
    add = parser.add_argument
    add("--only", nargs="+", default=[], metavar="NAME", help="workloads, contenders or patterns")
    add("--repeats", type=int, default=1, help="timed runs of each row (default: 1)")
    add("--scale", type=float, default=1.0, help="multiplies the number of steps (default: 1)")
    add(
        "--scores",
        choices=["none", "jax", "all"],
        default="jax",
        help="whose final scores to measure in extra runs of 8 seeds (default: jax)",
    )
    add(
        "--out",
        type=Path,
        default=Path("runs", time.strftime("speed-%Y%m%d-%H%M%S")),
        metavar="DIR",
        help="a new folder, or an earlier one to take only the measurements that it lacks",
    )
    add(
        "--peers",
        type=Path,
        default=processes.BENCHMARKS / ".peers",
        metavar="DIR",
        help="where the peers' virtual environments go (default: benchmarks/.peers)",
    )
    return parser


def describe_machine() -> dict[str, Any]:
    return json.loads(processes.ask(Path(sys.executable), "machine"))


def open_results(path: Path, scale: float) -> dict[str, Any]:
    """What an earlier run measured without failing, or a fresh start."""
    if not path.exists():
        start = {"format": FORMAT, "scale": scale, "machine": describe_machine()}
        return start | {"versions": {}, "measurements": []}
    results = json.loads(path.read_text(encoding="utf-8"))
    if (results.get("format"), results.get("scale")) != (FORMAT, scale):
        raise ValueError(f"{path} has another format or --scale. Give --out a new folder.")
    kept = [m for m in results["measurements"] if "error" not in m]
    print(f"Keeping the {len(kept)} measurements in {path}", file=sys.stderr)
    return results | {"measurements": kept}


def save(results: dict[str, Any], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".partial")
    draft.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
    draft.replace(path)


def take(
    entry: schedule.Entry, workload: Workload, python: Path, scale: float, caches: Path
) -> dict[str, Any]:
    """One measurement. Only a warm contender ever meets a cache folder that is not empty."""
    contender, job = CONTENDERS[entry.contender], None
    if workload.steps:
        scored = entry.repeat is None
        job = workload.job(entry.contender, scale=scale, seed=entry.repeat or 0, scored=scored)
    cache = caches / "-".join(map(str, entry[:2] if contender.warm else entry))
    if job and contender.warm and not cache.exists():
        processes.measure(python, contender, dataclasses.replace(job, seed=PRIMING_SEED), cache)
    measured = processes.measure(python, contender, job, cache)
    return entry._asdict() | measured | {"job": job and dataclasses.asdict(job)}


def progress(measured: dict[str, Any]) -> str:
    if "error" in measured:
        return f"failed\n{measured['error']}"
    speed = f", {measured['steps'] / measured['seconds']:,.0f} steps/s" if measured["job"] else ""
    return f"{measured['process_seconds']:.1f} s{speed}"


def publish(results: dict[str, Any], workloads: dict[str, Workload], path: Path) -> None:
    # These are large, and would have counted towards every worker's peak memory.
    from speed import chart, report

    machine = results["machine"]
    rows = report.summarise(workloads, results["measurements"], machine["gigaflops"])
    save(results | {"rows": [dataclasses.asdict(row) for row in rows]}, path)
    table = report.markdown(rows, results)
    path.with_suffix(".md").write_text(table + "\n", encoding="utf-8")
    if rows:
        processor = f"{machine['cores']} cores of {machine['processor']}"
        hardware = processor if machine["backend"] == "cpu" else machine["device"]
        chart.draw(rows, f"jaxrl and its peers on {hardware}", path.with_suffix(".png"))
    print(table)
    print(f"Saved in {path.parent}", file=sys.stderr)


def main() -> int:
    command = parser()
    options = command.parse_args()
    path = options.out / "speed.json"
    try:
        if options.repeats < 1 or not 0 < options.scale < math.inf:
            raise ValueError("--repeats and --scale must be positive.")
        chosen = schedule.select(WORKLOADS, options.only)
        results = open_results(path, options.scale)
    except ValueError as error:
        command.error(str(error))
    on_cpu = results["machine"]["backend"] == "cpu"
    workloads = {name: w if on_cpu else w.on_accelerator() for name, w in WORKLOADS.items()}
    done = {(m["workload"], m["contender"], m["repeat"]) for m in results["measurements"]}
    planned = schedule.plan(workloads, chosen, options.repeats, options.scores)
    entries = [entry for entry in planned if entry not in done]

    pythons = {}
    for name in sorted({CONTENDERS[entry.contender].environment for entry in entries}):
        pythons[name] = peers.interpreter(name, options.peers)
        results["versions"][name] = peers.versions(name, pythons[name])
    with tempfile.TemporaryDirectory() as caches:
        for number, entry in enumerate(entries, 1):
            python = pythons[CONTENDERS[entry.contender].environment]
            measured = take(entry, workloads[entry.workload], python, options.scale, Path(caches))
            results["measurements"].append(measured)
            save(results, path)
            label = f"{entry.workload}, {entry.contender}{', scores' * (entry.repeat is None)}"
            print(f"[{number}/{len(entries)}] {label}: {progress(measured)}", file=sys.stderr)
    if entries:
        # A limit measured in a busy moment would flatter every share of it.
        machine = results["machine"]
        machine["gigaflops"] = max(machine["gigaflops"], describe_machine()["gigaflops"])
    publish(results, workloads, path)
    return int(any("error" in measured for measured in results["measurements"]))


if __name__ == "__main__":
    sys.exit(main())
