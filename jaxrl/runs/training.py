"""`train`, `resume` and `evaluate`: what the commands of those names call."""

import contextlib
import dataclasses
import functools
import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl.core.errors import UserError
from jaxrl.core.settings import validate
from jaxrl.learners.base import Learner
from jaxrl.policies.policy import PolicySpec
from jaxrl.runs import checkpoints, curves, environments, inputs, judging, reuse, stages
from jaxrl.runs.folder import RunFolder, to_json, write_whole
from jaxrl.runs.loop import StageLoop
from jaxrl.runs.problem import Problem
from jaxrl.runs.programs import Origin
from jaxrl.runs.progress import Progress
from jaxrl.runs.recipe import EvaluationSettings, Recipe, resolve
from jaxrl.runs.saved import StageResult, finished_stages


@dataclasses.dataclass(frozen=True)
class Run:
    """A finished run: its folder, and the contents of its `summary.json`."""

    path: Path
    summary: dict[str, Any] = dataclasses.field(repr=False)

    @property
    def results(self) -> dict[str, Any]:
        """`results[policy][metric]` holds "mean", "low" and "high"."""
        return self.summary["results"]


def train(
    recipe: str | Path | Mapping[str, Any],
    *,
    env: Any = None,
    out: str | Path | None = None,
    seed: int | None = None,
    seeds: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> Run:
    """Run a recipe's stages, then score their policies against the baselines.

    Args:
        recipe: A shipped recipe's name, a TOML file, or such a file's contents as a dict.
        env: Instead of the recipe's: a name, a gymnax class, an instance, or `(env, params)`.
        out: The run folder, new or empty. By default a new one under `runs/`.
        seed: The first seed.
        seeds: How many seeds to train side by side.
        overrides: Dotted keys and their values, as in `{"ppo.total_steps": 10**6}`.
        progress: Whether to show a progress bar.
    """
    named = {"seed": seed, "seeds": seeds, "env.name": env and environments.name_of(env)}
    given = {key: value for key, value in named.items() if value is not None}
    resolved = resolve(recipe, {**(overrides or {}), **given})
    folder = None if out is None else RunFolder.free(out)
    # Whatever can be refused is refused before the folder is made.
    bar = Progress(visible=progress)
    with bar.phase("prepare", "reading and checking"):
        given_inputs = inputs.read(resolved, env=env)
        resolved, reused = given_inputs.recipe, reuse.find(given_inputs)
        bar.say(given_inputs.description)
        bar.say(reused.description)
        job = _Job.prepare(resolved, given_inputs.problem, bar, dict(reused.results))
    folder = folder or RunFolder.claim("run" if isinstance(recipe, Mapping) else Path(recipe).stem)
    with folder.writing():
        folder.check_free()
        given_inputs.record(folder)
        reused.record(folder)
        del given_inputs  # a large dataset's fingerprints are large too
        write_whole(folder.recipe, resolved.to_toml())
        return job.finish(folder)


def resume(path: str | Path, *, env: Any = None, progress: bool = True) -> Run:
    """Finish an interrupted run, with the result that it would have had unbroken.

    If `train` was given an environment as an object, `env` must be that again.
    """
    folder = RunFolder.open(path)
    if folder.summary.exists():
        return _finished(folder)
    with folder.writing():
        recipe = resolve(folder.recipe)
        results = {}
        # A stage whose policies were only half written ends again, from its last checkpoint.
        with contextlib.suppress(checkpoints.DamagedError):
            for stage in recipe.stages:
                results[stage] = StageResult.load(folder.policies(stage))
        bar = Progress(visible=progress)
        with bar.phase("prepare", "reading and checking"):
            job = _Job.prepare(recipe, _same_problem(recipe, folder, env), bar, results)
        return job.finish(folder)


def evaluate(path: str | Path, *, episodes: int | None = None, env: Any = None) -> dict[str, Any]:
    """Score a run's finished stages and the baselines. Returns a summary and writes nothing."""
    folder = RunFolder.open(path)
    recipe = resolve(folder.recipe)
    settings = recipe.evaluation
    if episodes is not None:
        if recipe.env is None:
            raise UserError(f"{path} has no environment. It is scored on all its test episodes.")
        settings = validate(EvaluationSettings, dict(settings, episodes=episodes), "evaluation")
    results = {stage: StageResult.load(folder.policies(stage)) for stage in finished_stages(folder)}
    problem = _same_problem(recipe, folder, env)
    return json.loads(to_json(judging.summarise(problem, settings, results)))


def _same_problem(recipe: Recipe, folder: RunFolder, env: Any) -> Problem:
    found = inputs.read(recipe, folder, env)
    found.check_unchanged(folder)
    return found.problem


def _finished(folder: RunFolder) -> Run:
    summary = json.loads(folder.summary.read_text(encoding="utf-8"))
    checkpoints.check_format(summary.get("format"), folder.summary)
    return Run(folder.path, summary)


@dataclasses.dataclass
class _Job:
    """A run with its input read and checked, and the results of the stages it has finished."""

    recipe: Recipe
    progress: Progress
    problem: Problem
    spec: PolicySpec
    learners: dict[str, Learner]
    results: dict[str, StageResult]

    @classmethod
    def prepare(
        cls,
        recipe: Recipe,
        problem: Problem,
        progress: Progress,
        results: dict[str, StageResult],
    ) -> "_Job":
        spec = problem.policy_spec(recipe.network)
        judging.check_names(problem, recipe.evaluation)
        learners = {
            name: stages.build(name, problem, spec, recipe.stages)
            for name in recipe.stages
            if name not in results
        }
        for learner in learners.values():
            learner.check_memory(len(recipe.seeds))
        return cls(recipe, progress, problem, spec, learners, results)

    def finish(self, folder: RunFolder) -> Run:
        try:
            for name in list(self.learners):
                with self.progress.phase(name, "compiling"):
                    self.results[name] = self._train(name, folder)
                self.results[name].save(folder.policies(name))
            with self.progress.phase("test", "scoring on fresh episodes"):
                summary = judging.summarise(self.problem, self.recipe.evaluation, self.results)
                curves.draw(folder.read_metrics(), summary, folder.curves)
        except KeyboardInterrupt:
            command = shlex.join(["jaxrl", "resume", str(folder.path)])
            raise KeyboardInterrupt(f"Interrupted. Go on with: {command}") from None
        write_whole(folder.summary, to_json(summary, indent=2) + "\n")
        return _finished(folder)

    def _train(self, name: str, folder: RunFolder) -> StageResult:
        seeds, evaluation = np.array(self.recipe.seeds, np.int32), self.recipe.evaluation
        earlier = next(reversed(self.results.values()), None)
        index = np.full_like(seeds, len(self.results))
        learner, problem = self.learners.pop(name), self.problem
        validations = 0 if stages.find(name).selects_itself else evaluation.validations
        if learner.follows_best:
            validations = learner.num_updates
        elif name in stages.offline_stages(self.recipe.stages):
            problem = Problem(None, None, problem.dataset)
        policies, extras = (earlier.policies, earlier.extras) if earlier else (None, {})
        return StageLoop(
            name=name,
            learner=learner,
            origin=Origin(seeds, index, policies, self.spec, extras),
            problem=problem,
            merit=functools.partial(judging.validation_merit, problem, evaluation),
            validations=validations,
            settings=self.recipe.run,
            folder=folder,
            progress=self.progress,
        ).run(earlier.metrics_size if earlier else 0)
