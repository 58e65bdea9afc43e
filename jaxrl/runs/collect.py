"""`collect`: play a saved policy or a baseline, and stream its decisions into a log."""

import dataclasses
import hashlib
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
import pydantic

from jaxrl.core import trees
from jaxrl.core.actions import ActionSpec, Discrete
from jaxrl.core.errors import UserError, suggest
from jaxrl.core.keys import Stream, key_for
from jaxrl.core.settings import Count, Fraction, Settings, Weight, validate
from jaxrl.data.dataset import describe_spec
from jaxrl.data.log_writer import DecisionLog, check_destination
from jaxrl.env import registry, rollout
from jaxrl.policies.actor import Actor, Uniform
from jaxrl.policies.exploration import EpsilonGreedy, GaussianNoise
from jaxrl.policies.networks import NetworkSettings
from jaxrl.policies.policy import Policy, PolicySpec
from jaxrl.runs import catalogue, interruption, saved
from jaxrl.runs.folder import RunFolder
from jaxrl.runs.problem import Problem

log = logging.getLogger("jaxrl")

MAX_LANES = 256
# The end of the log cuts one episode in each lane, so a lane must be many episodes long.
EPISODES_PER_LANE = 8
CHUNK_NUMBERS = 1 << 19

_start = jax.jit(rollout.start, static_argnames=("env", "lanes"))
_rollout = jax.jit(rollout.rollout, static_argnames=("env", "steps"))


class _Options(Settings):
    steps: Count
    seed: Annotated[int, pydantic.Field(ge=0, le=2_000_000_000)]
    epsilon: Fraction
    noise: Weight


@dataclasses.dataclass(frozen=True)
class Collected:
    """A finished log. `episodes` counts those that its end cut short too."""

    path: Path
    rows: int
    episodes: int


def collect(
    run: str | Path | None = None,
    *,
    out: str | Path,
    steps: int,
    env: str | None = None,
    policy: str | None = None,
    stage: str | None = None,
    policy_seed: int | None = None,
    seed: int = 0,
    greedy: bool = False,
    epsilon: float = 0.0,
    noise: float = 0.0,
    overrides: Mapping[str, Any] | None = None,
) -> Collected:
    """Log exactly `steps` decisions, each with the probability that it really had.

    Args:
        run: A run folder, which gives the policy and the environment unless they are named.
        out: A new .jsonl, .jsonl.gz or .parquet file.
        steps: How many rows.
        env: An environment's name.
        policy: A baseline of the environment, such as "random" or "teacher".
        stage: The run's stage; by default its last.
        policy_seed: The run's seed; by default the best on validation.
        seed: Of the episodes and the sampling.
        greedy: Take a trained policy's likeliest action instead of a sample.
        epsilon: The chance of a uniformly random legal action instead, if actions are discrete.
        noise: If continuous, Gaussian noise on the greedy action, as a share of half its range.
        overrides: The environment's options, as in `{"env.data": "chat.npz"}`.
    """
    options = validate(_Options, {"steps": steps, "seed": seed, "epsilon": epsilon, "noise": noise})
    check_destination(Path(out).expanduser())
    name, env_options = _environment(run, env, overrides or {})
    problem = Problem(*registry.make(name, **env_options))
    spec = problem.policy_spec(NetworkSettings())
    actor = _actor(problem, spec, run, policy, stage, policy_seed)
    actor = _exploring(actor.greedy() if greedy else actor, spec.actions, options)
    certain = _is_deterministic(actor)
    if certain:
        remedy = "--epsilon 0.1" if isinstance(spec.actions, Discrete) else "--noise 0.1"
        log.warning("This policy never explores, so its log cannot judge another. Try %s.", remedy)

    lanes = count_lanes(options.steps, int(problem.params.max_steps_in_episode))
    length = options.steps // lanes
    chunk = min(length, max(1, CHUNK_NUMBERS // (lanes * (spec.observations.size + 4))))
    start_key, play_key = jax.random.split(key_for(Stream.COLLECT, options.seed))
    state = _start(problem.env, problem.params, actor, start_key, lanes)
    prefix = _digest(actor, name, env_options, policy, options)
    file = DecisionLog(out, spec.actions, env=name, options=env_options, prefix=prefix)
    try:
        with interruption.deferred() as interrupted, file:
            for done in range(0, length, chunk):
                key = jax.random.fold_in(play_key, done // chunk)
                state, made = _rollout(problem.env, problem.params, actor, state, key, chunk)
                if certain and not isinstance(spec.actions, Discrete):
                    made = made.replace(log_prob=None)  # A fixed amount has no density.
                file.write(trees.take(jax.device_get(made), slice(length - done)))
                if interrupted.is_set():
                    break
    except KeyboardInterrupt:
        raise KeyboardInterrupt(f"Interrupted. {out} holds {file.rows:,} whole rows.") from None
    return Collected(file.path, file.rows, file.episodes)


def count_lanes(steps: int, time_limit: int) -> int:
    """As many as share the steps equally and leave each lane room for whole episodes."""
    most = min(MAX_LANES, max(1, steps // (EPISODES_PER_LANE * time_limit)))
    return next(lanes for lanes in range(most, 0, -1) if steps % lanes == 0)


def _environment(
    run: str | Path | None, name: str | None, overrides: Mapping[str, Any]
) -> tuple[str, dict[str, Any]]:
    table = {} if run is None else catalogue.read(RunFolder.open(run).recipe).get("env", {})
    name = name or overrides.get("env.name") or table.get("name")
    if name is None:
        cause = "No run folder was given" if run is None else f"{run} has no environment"
        raise UserError(f"{cause}. Name the environment to play in with --env NAME.")
    options = dict(table) if name == table.get("name") else {}
    for key, value in overrides.items():
        if not key.startswith("env."):
            raise UserError(f"'{key}' has no effect on collecting. Only env.KEY can be set.")
        options[key.removeprefix("env.")] = value
    options.pop("name", None)
    if options.get("data"):
        options["data"] = str(Path(str(options["data"])).expanduser().resolve())
    return name, options


def _actor(
    problem: Problem,
    spec: PolicySpec,
    run: str | Path | None,
    baseline: str | None,
    stage: str | None,
    seed: int | None,
) -> Actor:
    if run is None or baseline is not None:
        if stage is not None or seed is not None:
            raise UserError(
                "--stage and --policy-seed choose a run's policy. Drop them or --policy."
            )
        if baseline not in problem.baselines:
            hint = suggest(baseline or "", problem.baselines)
            raise UserError(f"--policy must name a baseline of {problem.env.name}. {hint}")
        return problem.baselines[baseline]
    policy = saved.load(run, stage=stage, seed=seed)
    for part in ("observations", "actions"):
        ours, theirs = (describe_spec(getattr(side, part)) for side in (policy.spec, spec))
        if ours != theirs:
            raise UserError(f"{run} has {ours}, but {problem.env.name} has {theirs}.")
    return policy


def _exploring(actor: Actor, actions: ActionSpec, options: _Options) -> Actor:
    discrete = isinstance(actions, Discrete)
    if options.noise if discrete else options.epsilon:
        given, right = ("--noise", "--epsilon") if discrete else ("--epsilon", "--noise")
        raise UserError(f"{given} does not apply to {describe_spec(actions)}. Use {right}.")
    if not (options.epsilon or options.noise) or isinstance(actor, Uniform):
        return actor
    if not isinstance(actor, Policy) and not _is_deterministic(actor):
        raise UserError("This baseline explores in its own way. Drop --epsilon and --noise.")
    if isinstance(actions, Discrete):
        return EpsilonGreedy(actor, options.epsilon, actions)
    return GaussianNoise(actor.greedy(), options.noise, actions)


def _is_deterministic(actor: Actor) -> bool:
    return jax.eval_shape(lambda: actor.noise(jax.random.key(0), (1,))) is None


def _digest(actor: Actor, *settings: Any) -> str:
    """The same for a repeat of one command, and different for any other."""
    digest = hashlib.sha256(repr((*settings, _is_deterministic(actor))).encode())
    for leaf in jax.tree.leaves(actor):
        digest.update(np.asarray(leaf).tobytes())
    return digest.hexdigest()[:8]
