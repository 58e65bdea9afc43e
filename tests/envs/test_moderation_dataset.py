import dataclasses
import json
import subprocess
import sys

import numpy as np
import pytest

from jaxrl.core.errors import UserError
from jaxrl_envs.moderation import dataset

LOG = dataset.ChatLog(
    thread=[0, 0, 1, 2],
    user=[0, 1, 0, 0],
    score=[0, 0.3, 0.85, 1],
    label=[0, -1, 1, 1],
    group=[0, 1, 0, 0],
    language=[0, 13, 0, 0],
    split=[0, 0, 1, 2],
    groups=("en", "other"),
)


@pytest.fixture
def folder(tmp_path):
    dataset.save(LOG, tmp_path / "data")
    return tmp_path / "data"


def test_round_trip(folder):
    loaded = dataset.load(folder)
    for name, expected in vars(LOG).items():
        np.testing.assert_array_equal(getattr(loaded, name), expected, strict=True)


def test_a_newer_format_is_refused(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps(manifest | {"format": dataset.FORMAT + 1}))
    with pytest.raises(UserError, match="Upgrade jaxrl"):
        dataset.load(folder)


@pytest.mark.parametrize("name", ["manifest.json", "messages.npz"])
def test_a_half_copied_folder_is_called_damaged(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:40])
    with pytest.raises(UserError, match=f"damaged: {name}"):
        dataset.load(folder)
    (folder / name).unlink()
    with pytest.raises(UserError, match=f"damaged: {name}"):
        dataset.load(folder)


@pytest.mark.parametrize("name", ["log.csv", ".", "absent"])
def test_anything_else_points_to_prepare(tmp_path, name):
    (tmp_path / "log.csv").write_text("a,b\n")
    with pytest.raises(UserError, match="jaxrl moderation prepare"):
        dataset.load(tmp_path / name)


@pytest.mark.parametrize(
    "change", [{"split": [0, 1, 1, 2]}, {"thread": [0, 0, 2, 3]}, {"score": [0, 0, 0, np.nan]}]
)
def test_broken_promises_are_caught(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        dataset.check(dataclasses.replace(LOG, **change))


def test_only_earlier_data_is_replaced_and_only_on_request(folder):
    changed = dataclasses.replace(LOG, groups=("a", "b"))
    with pytest.raises(UserError, match="--overwrite"):
        dataset.save(changed, folder)
    dataset.save(changed, folder, overwrite=True)
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="other files"):
        dataset.save(LOG, folder, overwrite=True)
    assert dataset.load(folder).groups == ("a", "b")
    assert list(folder.parent.iterdir()) == [folder]


def test_a_failed_write_keeps_the_earlier_data(folder, monkeypatch):
    def full_disk(*args, **kwargs):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(np, "savez_compressed", full_disk)
    with pytest.raises(UserError, match="No space"):
        dataset.save(LOG, folder, overwrite=True)
    assert len(dataset.load(folder)) == len(LOG)
    assert list(folder.parent.iterdir()) == [folder]


def test_imports_stay_light():
    code = """
import sys, jaxrl_envs.moderation.cli
assert "numpy" not in sys.modules
import jaxrl_envs.moderation.dataset
assert not {"jax", "pyarrow", "sklearn", "pandas"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
