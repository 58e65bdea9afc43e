"""The policies that a finished stage leaves behind, one for each seed."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl.core import trees
from jaxrl.core.errors import UserError, suggest
from jaxrl.core.settings import validate
from jaxrl.data.dataset_settings import DatasetSettings
from jaxrl.policies.policy import Policy, PolicySpec
from jaxrl.runs import catalogue, checkpoints
from jaxrl.runs.folder import RunFolder

log = logging.getLogger("jaxrl")

_EXTRA, _PLAYER = "extras.", "players."


@dataclasses.dataclass(frozen=True)
class StageResult:
    """A stage's selected policies as host arrays `[seeds, ...]`, and how it came by them.

    Attributes:
        best_seed: The seed whose policy did best on validation.
        report: The stage's entry in the summary.
        metrics_size: How far the metrics file had got when the stage ended.
        extras: The learner's further arrays `[seeds, ...]`, named as by `trees.by_path`.
        players: A game's other policies `[seeds, ...]`, named as in `Learner.extras`.
    """

    policies: Policy
    seeds: list[int]
    best_seed: int
    report: dict[str, Any]
    metrics_size: int
    extras: dict[str, Any] = dataclasses.field(default_factory=dict)
    players: dict[str, Policy] = dataclasses.field(default_factory=dict)

    def with_extras(self, extras: dict[str, Any]) -> "StageResult":
        """Take in `Learner.extras`. A learner's own estimate of its gain ranks the seeds."""
        report = {name: values.tolist() for name, values in extras.pop("report", {}).items()}
        gains = report.get("estimated_gain")
        return dataclasses.replace(
            self,
            best_seed=self.best_seed if gains is None else self.seeds[np.argmax(gains)],
            report=self.report | report,
            players=extras.pop("players", {}),
            extras=trees.by_path(extras),
        )

    def last(self) -> "StageResult | None":
        """The policies of the last update, if the learner kept them beside the selected ones."""
        if not any(name.startswith("last.") for name in self.extras):
            return None
        params = trees.from_paths({"last": self.policies.params}, self.extras)["last"]
        return dataclasses.replace(self, policies=self.policies.replace(params=params), extras={})

    def policy(self, seed: int, player: str | None = None) -> Policy:
        policies = self.policies if player is None else self.players[player]
        return trees.take(policies, self.seeds.index(seed))

    def save(self, path: Path) -> None:
        notes = dict(vars(self))
        extras = {_EXTRA + name: array for name, array in notes.pop("extras").items()}
        players = {_PLAYER + name: array for name, array in trees.by_path(self.players).items()}
        notes["players"] = {name: own.spec.model_dump_json() for name, own in self.players.items()}
        arrays = trees.by_path(notes.pop("policies")) | extras | players
        checkpoints.save(path, arrays, {"spec": self.policies.spec.model_dump_json(), **notes})

    @classmethod
    def load(cls, path: Path) -> "StageResult":
        arrays, notes = checkpoints.load(path)
        keys = jax.ShapeDtypeStruct((len(notes["seeds"]),), jax.random.key(0).dtype)

        def example(written: str) -> Policy:
            spec = PolicySpec.model_validate_json(written)
            return jax.eval_shape(jax.vmap(lambda key: Policy.create(key, spec)), keys)

        policies = checkpoints.fill(example(notes.pop("spec")), arrays, path)
        players = {"players": {name: example(spec) for name, spec in notes.pop("players").items()}}
        extras = {n.removeprefix(_EXTRA): a for n, a in arrays.items() if n.startswith(_EXTRA)}
        return cls(policies, **notes, extras=extras, **checkpoints.fill(players, arrays, path))


def finished_stages(folder: RunFolder) -> list[str]:
    """In the recipe's order. A run with none is refused."""
    stages = catalogue.read(folder.recipe).get("stages", [])
    finished = [stage for stage in stages if folder.policies(stage).is_dir()]
    if not finished:
        raise UserError(f"{folder.path} has no finished stage. Go on with `jaxrl resume`.")
    return finished


def dataset_settings(path: str | Path) -> DatasetSettings | None:
    table = catalogue.read(RunFolder.open(path).recipe).get("dataset")
    return None if table is None else validate(DatasetSettings, table, "dataset")


def fitted_fingerprints(path: str | Path) -> dict[str, np.ndarray] | None:
    """Those of the dataset that a run was trained on, if it had one."""
    if dataset_settings(path) is None:
        return None
    with np.load(RunFolder.open(path).fingerprints, allow_pickle=False) as arrays:
        return dict(arrays)


def load(
    path: str | Path, *, stage: str | None = None, seed: int | None = None, role: str | None = None
) -> Policy:
    """A run's policy, ready to `act`. It needs neither the environment nor the data.

    Args:
        path: The run folder.
        stage: The last one, unless named.
        seed: The one that did best on validation, unless named.
        role: In a game of several roles, one other than the first.
    """
    folder = RunFolder.open(path)
    finished = finished_stages(folder)
    last = catalogue.read(folder.recipe)["stages"][-1]
    if stage is None and last not in finished:
        raise UserError(
            f"{path} has not finished its {last} stage. Go on with `jaxrl resume`, "
            f"or ask for stage='{finished[-1]}'."
        )
    stage = stage or last
    if stage not in finished:
        raise UserError(f"{path} has no finished stage '{stage}'. {suggest(stage, finished)}")
    result = StageResult.load(folder.policies(stage))
    if seed is None:
        seed = result.best_seed
        if len(result.seeds) > 1:
            log.warning("Using the %s policy of seed %d, the best on validation.", stage, seed)
    if seed not in result.seeds:
        raise UserError(f"{path} has seeds {result.seeds[0]} to {result.seeds[-1]}, not {seed}.")
    if role is not None and role not in result.players:
        hint = suggest(role, result.players) if result.players else "It trained only one."
        raise UserError(f"The {stage} stage of {path} has no further role '{role}'. {hint}")
    return jax.device_put(result.policy(seed, role))
