import json
import os
import subprocess
import sys

import pytest

from jaxrl.cli.main import main
from jaxrl.cli.runs import axis, setting


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(autouse=True)
def no_setup(monkeypatch):
    monkeypatch.setattr("jaxrl.runs.machine.setup", lambda: None)


def test_the_main_job_runs_from_a_folder_with_its_own_envs_and_configs(tmp_path):
    for name in ("envs", "configs"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("raise ImportError")
    small = ["bc.teacher_steps=8192", "ppo.total_steps=100_000", "evaluation.validations=1"]
    settings = [part for value in small for part in ("--set", value)]
    table = python("-m", "jaxrl", "train", "moderation", *settings, cwd=tmp_path)
    for text in ("tuned_rule", "wrongful_rate", "limit 1.5", "ppo beats random", "of one seed"):
        assert text in table
    results = json.loads((tmp_path / "runs/moderation/summary.json").read_text())["results"]
    assert results["bc"]["return"]["mean"] == pytest.approx(
        results["teacher"]["return"]["mean"], abs=0.5
    )


def test_list_names_recipes_and_environments(capsys):
    assert main(["list"]) == 0
    listing = capsys.readouterr().out
    assert all(name in listing for name in ("moderation-classic", "pendulum", "Breakout-MinAtar"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "cartpole", "--set", "ppo.epoch=2"], "Did you mean 'ppo.epochs'?"),
        (["train", "cartpole", "--set", "env.name=[bold]x"], "Unknown environment '[bold]x'"),
        (["train", "missing.toml"], "neither a shipped recipe nor a file"),
        (["train", "moderation", "--set", "env.data=nowhere"], "nowhere"),
        (["train", "cartpole", "--sweep", "ppo.clip=1", "--sweep", "ppo.clip=2"], "twice"),
        (["train", "cartpole", "--coordinator", "localhost"], "HOST:PORT"),
        (["compare", "nowhere"], "not a run folder"),
        (["resume", "."], "not a run folder"),
        (["evaluate", "nowhere"], "not a run folder"),
    ],
)
def test_a_mistake_gives_one_line_and_status_2(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("k=1e6", 1e6),
        ("k=[64, 64]", [64, 64]),
        ("k=false", False),
        ("k = CartPole-v1", "CartPole-v1"),
        ("k=a=b.csv", "a=b.csv"),
        ("k=2024-05-01", "2024-05-01"),
        ("k=[bc,ppo]", ["bc", "ppo"]),
    ],
)
def test_a_value_is_toml_or_else_text(text, value):
    assert setting(text) == ("k", value)


def test_a_sweep_is_split_at_the_commas_between_its_values():
    assert axis('k=1e-3, [64, 64],relu,"a,b",[[1],[2]]') == (
        "k",
        [1e-3, [64, 64], "relu", "a,b", [[1], [2]]],
    )


def test_help_loads_nothing_heavy():
    code = "import sys, jaxrl.cli.main as cli; cli.parser(); print(*sys.modules)"
    assert not {"jax", "numpy", "pydantic", "matplotlib", "rich"} & set(python("-c", code).split())


def test_only_setup_changes_global_settings(tmp_path):
    code = """
import os, sys, jax
before = dict(jax.config.values), dict(os.environ)
import jaxrl
from jaxrl import *
changed = {name for name, value in before[0].items() if jax.config.values[name] != value}
assert not changed and os.environ.get("XLA_FLAGS") == before[1].get("XLA_FLAGS"), changed
assert "seaborn" not in sys.modules
env, params = make("Catch-bsuite")
env.inner.render(env.reset(jax.random.key(0))[1], params)

setup()
env, params = make("FrozenLake-misc")  # it holds an array from before the restart
env.step(jax.random.key(0), env.reset(jax.random.key(0))[1], 1)
print(jax.local_device_count("cpu"), jax.config.jax_compilation_cache_dir)
"""
    variables = {"XDG_CACHE_HOME": str(tmp_path), "MPLBACKEND": "agg"}
    devices, cache = python("-c", code, env=variables).split()
    assert int(devices) == len(os.sched_getaffinity(0))
    assert cache == str(tmp_path / "jaxrl")
