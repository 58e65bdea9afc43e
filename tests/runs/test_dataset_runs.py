"""From a file of decisions to a policy, and on to a verdict."""

import numpy as np
import pandas as pd
import probes  # noqa: F401 - it registers the probe environments
import pytest
from interruptions import assert_same_run, interrupt_at

import jaxrl
from jaxrl.runs.folder import RunFolder

RULE = {"DE": "allow", "FR": "review"}


def orders(rows, seed):
    """A rule that explores on 30% of rows. Its own choice earns 1, and the other 0."""
    rng = np.random.default_rng(seed)
    country = rng.choice(list(RULE), rows)
    follows = rng.random(rows) < 0.7
    action = np.where((country == "DE") == follows, "allow", "review")
    return pd.DataFrame(
        {
            "id": np.arange(rows) + seed * rows,
            "amount": rng.normal(50, 10, rows).round(2),
            "country": country,
            "action": action,
            "reward": follows.astype(float),
            "propensity": np.where(follows, 0.7, 0.3),
        }
    )


def clone(path, out, **overrides):
    settings = {"dataset.path": path, "dataset.features": "amount,country", "bc.epochs": 5}
    return jaxrl.train("clone", out=out, overrides=settings | overrides, progress=False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("orders")
    orders(3000, seed=0).to_csv(folder / "log.csv", index=False)
    return folder


@pytest.fixture(scope="module")
def run(folder):
    return clone(folder / "log.csv", folder / "run")


def test_the_clone_is_scored_on_reserved_rows_against_the_log(run):
    assert run.summary["episodes"] == 600
    assert run.results["logged"]["return"]["mean"] == pytest.approx(0.7, abs=0.05)
    assert run.results["bc"]["agreement"]["mean"] == pytest.approx(
        run.results["logged"]["return"]["mean"]
    )
    assert run.results["bc"]["return"]["mean"] == pytest.approx(1, abs=0.05)
    assert run.summary["estimate"]["verdict"] == "better"
    assert jaxrl.evaluate(run.path) == run.summary


def test_the_policy_acts_on_raw_rows(run):
    policy = jaxrl.load(run.path)
    rows = [{"Country": "fr", "amount": None, "other": 1}, {"amount": 48, "country": "DE"}]
    assert policy.decode(policy.act(rows[0])) == "review"
    assert policy.decode(policy.act(rows)) == ["review", "allow"]
    frame = pd.DataFrame({"country": ["DE", "FR"], "amount": [50, 50]})
    assert policy.decode(policy.act(frame)) == ["allow", "review"]
    assert policy.decode(policy.act(rows[0], policy.spec.columns.mask(["allow"]))) == "allow"


def test_an_estimate_leaves_out_the_training_rows_of_a_grown_and_shuffled_log(run, tmp_path):
    grown = pd.concat([orders(3000, seed=0), orders(3000, seed=1)]).sample(frac=1, random_state=0)
    grown[grown.columns[::-1]].to_parquet(tmp_path / "grown.parquet", index=False)
    report = jaxrl.estimate(tmp_path / "grown.parquet", run.path)
    assert report["rows"] == 3600
    assert report["verdict"] == "better"


def test_a_bare_policy_is_not_judged_on_rows_that_it_may_have_seen(run, folder):
    with pytest.raises(jaxrl.UserError, match="only its run folder knows"):
        jaxrl.estimate(folder / "log.csv", jaxrl.load(run.path))


def test_changed_data_is_noticed(tmp_path):
    orders(3000, seed=0).to_csv(tmp_path / "log.csv", index=False)
    run = clone(tmp_path / "log.csv", tmp_path / "run")
    orders(3000, seed=0)[::-1].to_csv(tmp_path / "log.csv", index=False)
    with pytest.raises(jaxrl.UserError, match=r"'dataset\.path'.* has changed"):
        jaxrl.evaluate(run.path)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            {"env.name": "CartPole-v1", "dataset.action_names": "allow,review"},
            "3 numbers.*4 numbers",
        ),
        ({"stages": ["bc", "ppo"]}, r"env\.name"),
        ({"dataset.test": 0}, r"Raise dataset\.test"),
        ({"dataset.features": "amount,reward"}, "reward"),
    ],
)
def test_what_cannot_work_is_refused(folder, tmp_path, overrides, message):
    with pytest.raises(jaxrl.UserError, match=message):
        clone(folder / "log.csv", tmp_path / "run", **overrides)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_collected_masked_log_is_cloned_and_then_beaten_by_dqn(tmp_path, monkeypatch):
    log = tmp_path / "log.parquet"
    jaxrl.collect(env="ProbeCue", policy="teacher", epsilon=0.4, out=log, steps=2000)
    recipe = {
        "stages": ["bc", "dqn"],
        "env": {"name": "ProbeCue"},
        "dataset": {"path": log},
        "network": {"hidden": [16]},
        "dqn": {"total_steps": 8192, "warmup_steps": 512, "gamma": 0.5, "learning_rate": 0.01},
        "evaluation": {"validations": 0},
    }
    run = jaxrl.train(recipe, out=tmp_path / "run", progress=False)
    assert [run.results[stage]["return"]["mean"] for stage in ("bc", "dqn")] == [5, 10]
    first = next(line for line in RunFolder(run.path).read_metrics() if line["stage"] == "dqn")
    assert first["buffer_rows"] == 1400 + 512

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at(patch, "dqn", 7)
        jaxrl.train(recipe, out=tmp_path / "broken", progress=False)
    assert_same_run(jaxrl.resume(tmp_path / "broken", progress=False).path, run)
