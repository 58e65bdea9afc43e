"""What takes real processes: kills, other device counts, several hosts and a notebook."""

import json
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from interruptions import broken_off, final_state
from tiny_runs import CUE, GLIDE, resume, train

import jaxrl
from jaxrl.runs.folder import RunFolder

TESTS = Path(__file__).parents[1]
sys.path.append(str(TESTS.parent / "benchmarks"))

from runs_kills import command, contents, run_until  # noqa: E402

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def probes_in_children(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(TESTS))
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")


def recipe_file(path, recipe, env, **tables):
    path.write_text(tomli_w.dumps(recipe | {"env": recipe["env"] | {"name": env}} | tables))
    return path


def test_kills_in_a_save_and_between_stages_change_nothing(tmp_path):
    settings = {"checkpoint_seconds": 0, "episode_log": True}
    recipe = recipe_file(tmp_path / "cue.toml", CUE, "probes:Cue", run=settings)
    whole, out = tmp_path / "whole", tmp_path / "killed"
    jaxrl.train(recipe, out=whole, progress=False)
    first, later = command("train", recipe, "--out", out), command("resume", out)
    for arguments, mark, number in [
        (first, "policies/bc", signal.SIGKILL),
        (later, "checkpoints/ppo/[12]?.*tmp*", signal.SIGKILL),
        (later, "checkpoints/ppo/31", signal.SIGTERM),
    ]:
        assert run_until(arguments, lambda mark=mark: any(out.glob(mark)), number)
    assert contents(resume(out).path) == contents(whole)
    assert not list(out.glob("checkpoints/*/*tmp*"))


def test_gradients_over_four_devices_equal_those_on_one(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "4")
    script = [sys.executable, TESTS / "data_parallel.py", tmp_path]
    found = json.loads(subprocess.run(script, check=True, stdout=subprocess.PIPE).stdout)
    assert found["largest_gradient"] > 0.01
    assert found["difference"] < 1e-5
    assert found["lanes_on_a_device"] == 4 and found["rows_on_a_device"] == 40
    assert found["gradients_are_summed_over_devices"]
    # That process also left five seeds half trained on its four devices. This one has two.
    assert resume(tmp_path).summary["per_seed"]["glide"]["return"] == pytest.approx([0] * 5)


def on_two_hosts(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    cluster = "--coordinator", address, "--processes", 2, "--process"
    return [subprocess.Popen(command(*arguments, *cluster, index)) for index in range(2)]


def statuses(processes):
    try:
        return [process.wait(timeout=600) for process in processes]
    finally:
        for process in processes:
            process.kill()


def test_two_hosts_save_stop_and_finish_together(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    recipe = recipe_file(tmp_path / "glide.toml", GLIDE, "probes:Aim")
    options = {"seeds": 4, "overrides": {"glide.risk": 0.5}, "progress": False}
    whole, out = jaxrl.train(recipe, out=tmp_path / "whole", **options), tmp_path / "out"
    with broken_off("glide", 2):
        jaxrl.train(recipe, out=out, **options)
    assert statuses(on_two_hosts("resume", out, "--set", "run.checkpoint_seconds=0")) == [0, 0]
    newest = RunFolder(out).checkpoints("glide")[0]
    assert len(list(newest.glob("state/ocdbt.process_*"))) == 2
    assert contents(out) == contents(whole.path)

    # A signal to one stops both, and one process can go on from their checkpoint.
    processes = on_two_hosts("resume", out, "--set", "glide.updates=2000000")
    while newest == RunFolder(out).checkpoints("glide")[0] and processes[1].poll() is None:
        time.sleep(0.05)
    processes[1].terminate()
    assert statuses(processes) == [130, 130]
    assert final_state(out)["state.update"].min() > 8


def test_one_agents_lanes_can_be_split_over_devices(tmp_path):
    run = train(tmp_path, run__shard="envs")
    assert np.isclose(run.results["ppo"]["return"]["mean"], 10)


def test_a_notebook_shows_progress_in_place_and_then_the_run(tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    cell = nbformat.v4.new_code_cell("import jaxrl, tiny_runs; jaxrl.train(tiny_runs.GLIDE)")
    book = nbformat.v4.new_notebook(cells=[cell])
    nbclient.execute(book, cwd=tmp_path)
    bars, result = (output["data"]["text/html"] for output in cell.outputs if "data" in output)
    assert bars.count("<progress") == 1 and 'value="1.000"' in bars and "steps/s" in bars
    assert "glide beats random" in result and "data:image/png" in result
