"""Which measurements to take, and in what order."""

import fnmatch
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from .contenders import CONTENDERS
from .workloads import Workload

# Variants of these learn just the same, so one run of many seeds scores them all.
SCORED = ("jaxrl", "rejax", "flax")
SCORED_ON_REQUEST = ("sb3", "torch")


class Entry(NamedTuple):
    """A timed run's `repeat` counts from 0. The run that gives final scores has None."""

    workload: str
    contender: str
    repeat: int | None


def select(workloads: Mapping[str, Workload], only: Sequence[str]) -> dict[str, list[str]]:
    """Each chosen workload's chosen contenders. `only` holds names or patterns of either kind."""

    def matching(names: Iterable[str]) -> list[str]:
        return [name for name in names if any(fnmatch.fnmatchcase(name, word) for word in only)]

    known = [*workloads, *CONTENDERS]
    for word in only:
        if not fnmatch.filter(known, word):
            raise ValueError(f"--only {word} matches none of: {', '.join(known)}.")
    names = matching(workloads) or [name for name, w in workloads.items() if not w.on_request]
    wanted = matching(CONTENDERS) or CONTENDERS
    chosen = {name: [c for c in workloads[name].contenders if c in wanted] for name in names}
    if not any(chosen.values()):
        raise ValueError("None of those contenders runs those workloads. Name fewer in --only.")
    return {name: contenders for name, contenders in chosen.items() if contenders}


def plan(
    workloads: Mapping[str, Workload], chosen: Mapping[str, list[str]], repeats: int, scores: str
) -> list[Entry]:
    """Rounds of timed runs, then the scoring runs that `scores` ("none", "jax", "all") asks for.

    A workload's contenders run back to back, and every other round in reverse, so that a drift
    in the machine's speed favours none of them.
    """
    timed = [
        Entry(name, contender, repeat)
        for repeat in range(repeats)
        for name, contenders in chosen.items()
        for contender in (reversed(contenders) if repeat % 2 else contenders)
    ]
    scored = {"none": (), "jax": SCORED, "all": SCORED + SCORED_ON_REQUEST}[scores]
    return timed + [
        Entry(name, contender, None)
        for name, contenders in chosen.items()
        for contender in contenders
        if contender in scored and _needs_scoring(workloads[name], contender)
    ]


def _needs_scoring(workload: Workload, contender: str) -> bool:
    return bool(workload.scored_steps or (workload.scored_by and contender in SCORED_ON_REQUEST))
