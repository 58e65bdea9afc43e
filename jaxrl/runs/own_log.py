"""The log that a recipe with a `[collect]` table makes for itself."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from jaxrl.data.dataset_settings import DatasetSettings
from jaxrl.runs.folder import RunFolder
from jaxrl.runs.recipe import OWN_LOG, Recipe


@contextlib.contextmanager
def located(
    recipe: Recipe, folder: RunFolder | None
) -> Iterator[tuple[DatasetSettings, dict[str, bytes]]]:
    """The dataset's settings with a path that can be read, and the files for the run to keep.

    A new log is made elsewhere, because a run that is refused must leave no folder.
    """
    settings = recipe.dataset
    assert settings is not None
    if recipe.collect is None:
        yield settings, {}
    elif folder is not None:
        yield settings.model_copy(update={"path": str(folder.path / OWN_LOG)}), {}
    else:
        with tempfile.TemporaryDirectory() as scratch:
            path = _make(recipe, Path(scratch).resolve())
            yield settings.model_copy(update={"path": str(path)}), {OWN_LOG: path.read_bytes()}


def _make(recipe: Recipe, scratch: Path) -> Path:
    from jaxrl.runs.collect import collect
    from jaxrl.runs.training import train

    settings = recipe.collect
    assert settings is not None and recipe.env is not None
    logger = {
        "stages": ["ppo"],
        "env": recipe.env.model_dump(exclude_none=True),
        "ppo": {"total_steps": settings.ppo_steps, "gamma": settings.gamma},
        "evaluation": {"episodes": 2, "validations": 0},
    }
    run = train(logger, out=scratch / "logger", seed=settings.seed, progress=False)
    return collect(run.path, out=scratch / OWN_LOG, steps=settings.steps, seed=settings.seed).path
