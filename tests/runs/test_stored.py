"""Runs that earlier versions wrote. If one no longer opens, raise the format and convert it."""

import json
import shutil

import pytest
from stored_runs import ARCHIVES, RUNS, decisions

import jaxrl
from jaxrl.runs import checkpoints, programs, training
from jaxrl.runs.folder import RunFolder


@pytest.fixture(scope="module", params=sorted(path.name for path in ARCHIVES.glob("*.tar.xz")))
def stored(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("stored")
    shutil.unpack_archive(ARCHIVES / request.param, root, filter="data")
    return root


def assert_decides_as(path, recorded):
    expected = json.loads((path.parent / "expected.json").read_text())[recorded]
    assert decisions(path) == {name: pytest.approx(x, abs=1e-4) for name, x in expected.items()}


@pytest.mark.parametrize("name", [*RUNS, "sweep"])
def test_a_finished_run_opens_and_its_policies_decide_as_they_did(stored, name):
    assert_decides_as(stored / name, name)
    assert "95% intervals" in jaxrl.resume(stored / name)._repr_html_()


@pytest.mark.slow
def test_an_interrupted_run_ends_as_it_would_have(stored):
    assert_decides_as(jaxrl.resume(stored / "interrupted", progress=False).path, "unbroken")


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_the_last_checkpoint_still_fits_its_learner(stored, name, tmp_path):
    folder = RunFolder(shutil.copytree(stored / name, tmp_path / name))
    last = RUNS[name]["stages"][-1]
    shutil.rmtree(folder.policies(last))
    (group,) = training._reopened(folder, {}, None).groups
    origin = group.origin(last, next(reversed(group.finished().values()), None), group.members)
    state = programs.state_shapes(group.family.learners[last], origin)
    arrays = checkpoints.load(path := folder.checkpoints(last)[0])[0]
    checkpoints.fill({"state": state}, {key: x[0] for key, x in arrays.items()}, path)


@pytest.mark.parametrize("record", ["dqn/inputs.json", "dqn/summary.json", "sweep/sweep.json"])
def test_a_newer_format_is_refused_by_name(stored, record, tmp_path):
    run, _, name = record.partition("/")
    path = shutil.copytree(stored / run, tmp_path / run) / name
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    with pytest.raises(jaxrl.UserError, match=f"{name} has format 99"):
        jaxrl.resume(path.parent)
