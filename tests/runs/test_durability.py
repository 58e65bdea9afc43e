"""Mirrors, locks, full disks and extension."""

import errno
import os
import resource
import shutil
import threading
import time

import numpy as np
import pytest
from interruptions import assert_same_run, broken_off
from tiny_runs import glide, resume

import jaxrl
from jaxrl.runs import checkpoints, lock, loop, mirror, training
from jaxrl.runs.folder import RunFolder

pytestmark = pytest.mark.usefixtures("no_pictures")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return glide(tmp_path_factory.mktemp("whole"), 2)


def test_a_mirror_resumes_after_the_local_disk_is_lost(run, tmp_path):
    local, drive = tmp_path / "local", tmp_path / "drive"
    with broken_off("glide", 6):
        glide(local, 2, run__mirror=drive, run__checkpoint_seconds=0)
    shutil.rmtree(local)
    assert [path.name for path in RunFolder(drive).checkpoints("glide")] == ["6", "5"]
    drive = drive.rename(tmp_path / "mounted elsewhere")
    shutil.copytree(drive, tmp_path / "lagging")
    assert_same_run(resume(drive, out=local).path, run)
    assert_same_run(drive, run)

    # The newest checkpoint arrived, but its lines only in part.
    os.truncate(
        tmp_path / "lagging/metrics.jsonl",
        (drive / "metrics.jsonl").read_text().index('"update": 6'),
    )
    assert_same_run(resume(tmp_path / "lagging", run__mirror="").path, run)


def test_a_mirror_never_overwrites_anything_else(run, tmp_path):
    local, drive = tmp_path / "local", tmp_path / "drive"
    for place, message in [
        (run.path, "holds another run"),
        (run.path / "policies", "not an empty folder"),
        (tmp_path / "unmounted/run", "Mount it"),
        (tmp_path, "inside"),
    ]:
        with pytest.raises(jaxrl.UserError, match=message):
            glide(local, 2, run__mirror=place)
    with broken_off("glide", 2):
        glide(local, 2, run__mirror=drive)
    resume(drive)
    with pytest.raises(jaxrl.UserError, match="a later state"):
        resume(local)
    assert_same_run(drive, run)


def test_a_failing_mirror_only_warns_and_catches_up_later(run, tmp_path, monkeypatch, caplog):
    copy = mirror._copy_contents

    def flaky(source, target):
        if source.name != mirror.SITTINGS:
            raise OSError(errno.ENOTCONN, "Transport endpoint is not connected")
        copy(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(mirror, "_copy_contents", flaky)
        glide(tmp_path / "local", 2, run__mirror=tmp_path / "drive")
    assert "out of date" in caplog.text
    resume(tmp_path / "local")
    assert_same_run(tmp_path / "drive", run)


# TensorStore's other writes report to an event loop that the first failure has closed.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("allowed", [0, 600])
def test_a_full_disk_keeps_what_was_saved(run, tmp_path, monkeypatch, allowed):
    """The system refuses to let a file grow: first the metrics, then only a checkpoint."""
    limits, save = resource.getrlimit(resource.RLIMIT_FSIZE), loop.StageLoop._save

    def fill_up(self):
        if self.position.update == 4:
            self.writer.wait()
            resource.setrlimit(resource.RLIMIT_FSIZE, (allowed, limits[1]))
        save(self)

    monkeypatch.setattr(loop, "CHUNK_SECONDS", 0)
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"intact.*jaxrl resume"):
        patch.setattr(loop.StageLoop, "_save", fill_up)
        try:
            glide(tmp_path, 2, run__checkpoint_seconds=0)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(path.name for path in (tmp_path / "checkpoints/glide").iterdir()) == ["2", "3"]
    assert_same_run(resume(tmp_path).path, run)


def test_a_changed_bit_is_noticed(tmp_path):
    noise = {"x": np.random.default_rng(0).integers(256, size=50_000, dtype="uint8")}
    checkpoints.save(tmp_path / "saved", noise, {})
    largest = max((p for p in tmp_path.rglob("*") if p.is_file()), key=lambda p: p.stat().st_size)
    data = bytearray(largest.read_bytes())
    data[20_000] ^= 1
    largest.write_bytes(data)
    with pytest.raises(checkpoints.DamagedError):
        checkpoints.load(tmp_path / "saved")


def test_a_run_killed_while_its_folder_was_being_made_can_start_again(run, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(training, "write_whole", lambda *_: 1 / 0)
        glide(tmp_path, 2, run__group_size=1)
    assert_same_run(glide(tmp_path, 2).path, run)


def test_another_machines_lock_holds_only_while_it_lives(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.01)
    pulse = tmp_path / lock.PULSE
    pulse.write_text("elsewhere 7")
    with monkeypatch.context() as patch, pytest.raises(jaxrl.UserError, match="on 'elsewhere'"):
        patch.setattr(time, "sleep", lambda _: pulse.write_text("elsewhere 8"))
        lock.held(tmp_path).__enter__()
    with lock.held(tmp_path):
        first = pulse.read_text()
        assert any(threading.Event().wait(0.01) or pulse.read_text() != first for _ in range(3000))
    assert not pulse.exists()


def test_an_extended_run_goes_on_from_its_end_and_so_does_its_mirror(run, tmp_path):
    local, drive = tmp_path / "local", tmp_path / "drive"
    glide(local, 2, glide__updates=4, evaluation__validations=1, run__mirror=drive)
    with broken_off("glide", 6):
        resume(local, glide__updates=8)
    assert not (drive / "summary.json").exists()
    assert resume(drive).summary["stages"]["glide"]["selected_updates"] == [8, 8]
    assert_same_run(drive, run)


@pytest.mark.parametrize(
    "change", [{"glide__updates": 4}, {"glide__target": 3}, {"seeds": 3}, {"network__hidden": [3]}]
)
def test_nothing_else_can_change_in_a_run_that_has_begun(run, change):
    before = {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()}
    with pytest.raises(jaxrl.UserError, match="cannot change like that"):
        resume(run.path, **change)
    assert before == {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()}


def test_a_run_without_its_checkpoints_cannot_be_extended(run, tmp_path):
    shutil.copytree(run.path, tmp_path / "copy", ignore=shutil.ignore_patterns("checkpoints"))
    with pytest.raises(jaxrl.UserError, match="no checkpoint"):
        resume(tmp_path / "copy", glide__updates=9)
