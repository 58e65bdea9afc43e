"""The speed comparison's planning and arithmetic, and the peers' copies of our environments."""

import dataclasses
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.runs.recipe import resolve

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))

from speed import flops, matching, matching_numpy, moderation_numpy, processes, report, schedule
from speed.contenders import CONTENDERS
from speed.matching_jax import Matching, State
from speed.workloads import WORKLOADS

TRAINED = [name for name, w in WORKLOADS.items() if w.steps and w.stage != "bc"]


@pytest.mark.parametrize("name", TRAINED)
def test_every_job_is_a_valid_recipe_that_scores_the_last_policy(name):
    for workload in (WORKLOADS[name], WORKLOADS[name].on_accelerator()):
        job = workload.job(workload.contenders[0])
        recipe = resolve(job.recipe or {"stages": [job.stage]}, job.overrides())
        assert recipe.evaluation.validations == 0
        assert recipe.stages[job.stage].total_steps == job.settings["total_steps"]


def test_outside_a_race_contenders_differ_only_in_the_stated_pytorch_steps():
    for workload in WORKLOADS.values():
        first, *others = (workload.job(name, scale=0.37) for name in workload.contenders)
        for name, job in zip(workload.contenders[1:], others, strict=True):
            if CONTENDERS[name].environment == "torch":
                job.settings["total_steps"] = first.settings["total_steps"]
            assert workload.goal or dataclasses.replace(job, options=first.options) == first


def test_the_moderation_rows_use_the_shipped_recipes_own_settings():
    job = WORKLOADS["moderation-full"].job("jaxrl")
    shipped, measured = resolve(job.recipe), resolve(job.recipe, job.overrides())
    assert (measured.env, measured.network) == (shipped.env, shipped.network)
    ours, theirs = measured.stages["ppo"], shipped.stages["ppo"]
    assert ours.num_updates == theirs.num_updates
    assert dict(ours, total_steps=0) == dict(theirs, total_steps=0)


def test_rounds_interleave_and_alternate():
    chosen = schedule.select(WORKLOADS, ["wide", "jaxrl", "rejax"])
    plan = schedule.plan(WORKLOADS, chosen, 2, "jax")
    assert [entry[1:] for entry in plan] == [
        *[("jaxrl", 0), ("rejax", 0), ("rejax", 1), ("jaxrl", 1)],
        *[("jaxrl", None), ("rejax", None)],
    ]


def test_only_takes_patterns_and_refuses_what_matches_nothing():
    assert list(schedule.select(WORKLOADS, ["memory-*"])) == ["memory-1x", "memory-10x"]
    assert "moderation-full" not in schedule.select(WORKLOADS, [])
    with pytest.raises(ValueError, match="narow matches none"):
        schedule.select(WORKLOADS, ["narow"])
    with pytest.raises(ValueError, match="None of those"):
        schedule.select(WORKLOADS, ["help", "rejax"])


def test_a_worker_inherits_no_compilation_cache_and_may_keep_bytecode(monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", "elsewhere")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    variables = processes.variables(tmp_path)
    assert not {"JAX_COMPILATION_CACHE_DIR", "PYTHONDONTWRITEBYTECODE"} & set(variables)
    assert variables["XDG_CACHE_HOME"] == str(tmp_path)


def test_flops_of_narrow():
    actor, critic = 2 * (4 * 64 + 64 * 64 + 64 * 2), 2 * (4 * 64 + 64 * 64 + 64)
    input_gradients = 4 * 2 * (2 * 4 * 64)
    assert flops.per_step(WORKLOADS["narrow"]) == (actor + critic) * (1 + 4 * 3) - input_gradients


def measured(workload, contender, seconds, scores=(500,)):
    times = {"seconds": seconds, "compile_seconds": 1, "process_seconds": seconds + 1}
    where = {"workload": workload, "contender": contender, "repeat": 0}
    return where | times | {"steps": 8000, "scores": list(scores), "peak_megabytes": 1}


def test_ratios_are_to_the_fastest_peer_as_shipped_and_intervals_over_seeds():
    runs = [measured("narrow", "jaxrl", seconds) for seconds in (1, 2, 9)]
    runs += [measured("narrow", *peer) for peer in [("rejax", 6), ("sb3", 60), ("rejax-warm", 3)]]
    runs += [measured("seeds", "jaxrl", 1, scores=range(8))]
    ours, rejax, *_ = report.summarise(WORKLOADS, runs, gigaflops=1)
    assert (ours.ratio, ours.peer, rejax.score) == (pytest.approx(3), "rejax", None)
    assert ours.share == pytest.approx(4000 * flops.per_step(WORKLOADS["narrow"]) / 1e9)
    expected = {"mean": 3.5, "low": 1.452, "high": 5.548, "seeds": 8, "steps": 1000}
    assert ours.score == pytest.approx(expected, abs=1e-3)


def test_a_race_compares_whole_processes_that_reached_the_goal():
    race = {"race": WORKLOADS["narrow"].but(goal=475)}
    runs = [measured("race", "jaxrl", 1), measured("race", "rejax", 7)]
    runs += [measured("race", "sb3", 0.5, scores=[474])]
    assert [row.ratio for row in report.summarise(race, runs, 1)] == [4, 1, 0]


def test_matching_is_the_same_task_in_numpy_and_jax():
    theirs, ours = matching_numpy.Matching(matching.tables()), Matching()
    params, key = ours.default_params, jax.random.key(0)

    @jax.jit
    def step(state, action):
        view = ours.get_obs(state, params), ours.action_mask(state, params)
        return *view, *ours.step_env(key, state, action, params)[2:4]

    obs, _ = theirs.reset(seed=0)
    for time in range(matching.LENGTH):
        state, mask = State(time, int(theirs.request)), theirs.action_masks()
        action = int(np.flatnonzero(mask)[time])
        next_obs, reward, done, *_ = theirs.step(action)
        for found, expected in zip((obs, mask, reward, done), step(state, action), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-6)
        obs = next_obs
    assert done


def test_moderation_is_the_same_task_in_numpy_and_jax():
    env, params = jaxrl.make("moderation-classic", threads=300, embedding_size=384)
    tables = {f.name: np.asarray(getattr(params, f.name)) for f in dataclasses.fields(params)}
    theirs, rng = moderation_numpy.Moderation(tables), np.random.default_rng(0)
    # Long enough for both penalties' windows to slide.
    thread, played, seen = 0, [], []
    obs, _ = theirs.reset(options={"thread": thread})
    for _ in range(3000):
        mask = theirs.action_masks()
        action = rng.choice(np.flatnonzero(mask))
        next_obs, reward, done, *_ = theirs.step(action)
        seen.append((obs, mask, reward, done))
        thread = (thread + done) % 200
        played.append((action, thread))
        obs = theirs.reset(options={"thread": thread})[0] if done else next_obs

    def step(state, choice):
        view = jax.numpy.concatenate(jax.tree.leaves(env.get_obs(state, params)))
        outcome = env.advance(None, state, choice[0], params)
        _, after = env.restart_if_done(outcome, env.reset_instance(None, choice[1], params))
        return after, (view, env.action_mask(state, params), outcome.reward, outcome.terminated)

    replay = jax.jit(lambda xs: jax.lax.scan(step, env.reset_instance(None, 0, params)[1], xs)[1])
    assert obs.shape == (403,)
    for found, expected in zip(zip(*seen, strict=True), replay(np.array(played)), strict=True):
        np.testing.assert_allclose(np.array(found), expected, atol=1e-5)
