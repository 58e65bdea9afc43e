import json

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pytest

from jaxrl.core.actions import Continuous, Discrete
from jaxrl.core.errors import UserError
from jaxrl.data.load import DatasetSettings, load_dataset


def load(path, actions=None, **settings):
    return load_dataset(DatasetSettings(path=path, **settings), actions=actions)


def d4rl(tmp_path, **changes):
    """A terminal after two rows, a timeout after three more, and an unfinished tail."""
    arrays = {
        "observations": np.arange(7.0)[:, None],
        "actions": np.zeros((7, 2)),
        "rewards": np.ones((7, 1)),
        "terminals": np.arange(7) == 1,
        "timeouts": np.arange(7) == 4,
        **changes,
    }
    with h5py.File(path := tmp_path / "d4rl.hdf5", "w") as file:
        file.update({name: array for name, array in arrays.items() if array is not None})
    return path


@pytest.mark.parametrize("changes", [{}, {"timeouts": None}])
def test_d4rl_endings(tmp_path, changes):
    data = load(d4rl(tmp_path, **changes), episode_limit=3)
    assert data.episode.tolist() == [0, 0, 1, 1, 1, 2, 2]
    assert np.flatnonzero(data.transitions.terminated).tolist() == [1]
    assert np.flatnonzero(data.transitions.truncated).tolist() == [4, 6]
    assert np.flatnonzero(~data.has_next).tolist() == [4, 6]
    assert data.transitions.next_obs[[0, 2, 3, 5], 0].tolist() == [1, 3, 4, 6]
    assert data.actions == Continuous((-1, -1), (1, 1))
    assert "mean return 2.5" in data.describe()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"timeouts": None}, "dataset.episode_limit"),
        ({"rewards": np.ones(6)}, "7 observations but 6 rows of 'rewards'"),
        ({"rewards": [1, 1, np.nan, 1, 1, 1, 1]}, r"row 2 \(from 0\): the reward is NaN"),
        (
            {"actions": np.where(np.eye(7, 2, -3), np.nan, 0)},
            r"row 3 \(from 0\): the action is NaN",
        ),
        ({"terminals": None}, "no D4RL array 'terminals'"),
    ],
)
def test_bad_d4rl(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        load(d4rl(tmp_path, **changes))


def test_d4rl_that_is_cut_or_does_not_fit(tmp_path):
    path = d4rl(tmp_path)
    with pytest.raises(UserError, match=r"of size 2, but .* has 3 discrete actions"):
        load(path, Discrete(3))
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match="Check that the file is whole"):
        load(path)


def minari(root, storage, short=None):
    (folder := root / "toy/nested-v0/data").mkdir(parents=True)
    pair = {"type": "Tuple", "subspaces": [{"type": "Discrete", "n": 9}]}
    space = {"type": "Dict", "subspaces": {"z": {"type": "Box", "shape": [2]}, "pair": pair}}
    metadata = {
        "data_format": storage,
        "total_episodes": 11,
        "observation_space": json.dumps(space),
        "action_space": json.dumps({"type": "Discrete", "n": 2, "start": 1}),
        "env_spec": json.dumps({"id": "Toy-v0"}),
        "ref_min_score": 0,
        "ref_max_score": 9,
    }
    (folder / "metadata.json").write_text(json.dumps(metadata))
    for number in range(11):
        z, index = np.full((3, 2), float(number)), np.arange(3)
        steps = {
            "actions": [1, 2],
            "rewards": [number, 0.5],
            "terminations": [False, True],
            "truncations": [False, True],
        }
        if storage == "hdf5":
            with h5py.File(folder / "main_data.hdf5", "a") as file:
                episode = file.create_group(f"episode_{number}")
                episode.update({**steps, "infos/action_probability": [0, 0.25, 0.5]})
                episode["observations/z"] = z[:2] if number == short else z
                episode["observations/pair/_index_0"] = index
        else:
            inner = pa.StructArray.from_arrays([index], ["0"])
            boxes = pa.FixedSizeListArray.from_arrays(z.ravel(), 2)
            columns = {name: [*values, values[0]] for name, values in steps.items()}
            columns["observations"] = pa.StructArray.from_arrays([boxes, inner], ["z", "pair"])
            columns["infos"] = [{"action_probability": p} for p in (0, 0.25, 0.5)]
            (folder / str(number)).mkdir()
            pa.feather.write_feather(pa.table(columns), folder / f"{number}/part-0.arrow")
    return folder


@pytest.mark.parametrize("storage", ["hdf5", "arrow"])
def test_nested_minari_by_id(tmp_path, monkeypatch, storage):
    minari(tmp_path, storage)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    data = load("toy/nested-v0")
    steps = data.transitions
    assert data.returns.tolist() == [number + 0.5 for number in range(11)]
    assert data.features[-2:].tolist() == [[0, 10, 10], [1, 10, 10]]
    assert steps.next_obs["pair"]["0"][:4].tolist() == [1, 2, 1, 2]
    assert (steps.action[:2].tolist(), data.propensity[:2].tolist()) == ([0, 1], [0.25, 0.5])
    assert (steps.terminated.sum(), steps.truncated.sum()) == (11, 0)
    assert (data.env.name, data.env.reference_returns) == ("Toy-v0", (0, 9))
    np.testing.assert_array_equal(data.column("action_probability"), data.propensity)
    with pytest.raises(UserError, match="downloads nothing"):
        load("toy/other-v0")


def test_a_short_minari_episode_is_named(tmp_path):
    with pytest.raises(UserError, match="episode 7: 2 actions need 3 rows of 'observations/z'"):
        load(minari(tmp_path, "hdf5", short=7))


@pytest.mark.reference
def test_minari_samples(reference):
    paths = list((reference / "data/offline/minari").glob("*/*/data/metadata.json"))
    assert paths
    for path in paths:
        metadata, data = json.loads(path.read_text()), load(path.parents[1])
        assert (len(data), data.num_episodes) == (
            metadata["total_steps"],
            metadata["total_episodes"],
        )


@pytest.mark.reference
def test_d4rl_sample(reference):
    path = reference / "data/offline/hopper-medium.hdf5"
    data = load(path)
    with h5py.File(path) as file:
        assert data.num_episodes == np.sum(file["terminals"][:] | file["timeouts"][:])
        np.testing.assert_array_equal(data.transitions.next_obs, file["next_observations"])
