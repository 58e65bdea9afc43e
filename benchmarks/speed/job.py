"""What the harness hands to a worker process, and what it gets back."""

import dataclasses
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any


@dataclasses.dataclass(frozen=True)
class Job:
    """One training run, in the terms of a jaxrl recipe, which each worker translates.

    Attributes:
        settings: The table of `stage`. Its "total_steps" counts one seed's steps.
        episodes: How many greedy episodes each seed's last policy plays.
        recipe: The shipped recipe that jaxrl starts from, if any.
        options: The contender's own switches.
    """

    env: dict[str, Any]
    network: dict[str, Any]
    stage: str
    settings: dict[str, Any]
    seed: int
    seeds: int
    episodes: int
    recipe: str | None
    options: dict[str, Any]

    def overrides(self) -> dict[str, Any]:
        """The job as dotted keys of a recipe."""
        tables = {
            "env": self.env,
            "network": self.network,
            self.stage: self.settings,
            # The peers do not select among policies, so the last one is scored here too.
            "evaluation": {"validations": 0, "episodes": self.episodes},
        }
        keys = {f"{name}.{key}": v for name, table in tables.items() for key, v in table.items()}
        return {**keys, "seed": self.seed, "seeds": self.seeds}


@dataclasses.dataclass(frozen=True)
class Timing:
    """`steps` counts all seeds, `seconds` leaves out compilation, and each seed has one score."""

    steps: int
    seconds: float
    compile_seconds: float | None
    scores: list[float]

    @classmethod
    def of_summary(cls, summary: dict[str, Any], stage: str, metric: str = "return") -> "Timing":
        """From a jaxrl run's `summary.json`."""
        report = summary["stages"][stage]
        return cls(
            steps=report["steps"],
            seconds=report["steps"] / report["steps_per_second"],
            compile_seconds=report["compile_seconds"],
            scores=summary["per_seed"][stage][metric],
        )


def serve(run: Callable[[Job], Timing]) -> None:
    """A worker's main: the job is its argument, and the answer goes in its working folder."""
    timing = run(Job(**json.loads(sys.argv[1])))
    Path("timing.json").write_text(json.dumps(dataclasses.asdict(timing)), encoding="utf-8")
