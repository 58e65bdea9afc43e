"""How a run reports, saves and uses its devices."""

from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic

from jaxrl.core.settings import Count, Weight
from jaxrl.runs.trackers import TrackerSettings

STANDARD_OUTPUT = "-"


def _anchored(path: Any) -> Any:
    """A resumed run must find the same place from any working directory. "" is no place."""
    if not isinstance(path, str | Path) or path == STANDARD_OUTPUT:
        return path
    return str(Path(path).expanduser().resolve()) if path else None


class RunSettings(TrackerSettings):
    """The `[run]` table. Nothing in it changes what is learned, beyond rounding."""

    reports: Count = 100
    checkpoint_seconds: Weight = 30.0
    reuse: Annotated[str, pydantic.BeforeValidator(str)] | None = None
    mirror: Annotated[str | None, pydantic.BeforeValidator(_anchored)] = None
    episode_log: Annotated[bool | str | None, pydantic.BeforeValidator(_anchored)] = False
    group_size: Count | None = None
    shard: Literal["seeds", "envs"] = "seeds"
