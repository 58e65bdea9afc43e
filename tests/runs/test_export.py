import json
import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from untrained import random_policy, save_run

import jaxrl
from jaxrl.cli.main import main
from jaxrl.core.actions import Continuous, Discrete, MultiDiscrete
from jaxrl.core.errors import UserError
from jaxrl.policies.columns import Columns, Feature
from jaxrl.policies.heads import HEADS
from jaxrl.policies.networks import NetworkSettings
from jaxrl.policies.observations import ObservationSpec
from jaxrl.policies.policy import PolicySpec

FLAT = {"": (6,)}
NESTED = {"board.cells": (18, 5), "board.turn": (), "hand": (3,)}
BOX = Continuous((-2.0, 10.0, -np.inf), (2.0, 30.0, np.inf))
FORMATS = ["jax", pytest.param("onnx", marks=pytest.mark.slow)]


class Varied(nn.Module):
    """Most of the layers that users' torsos are made of."""

    @nn.compact
    def __call__(self, obs):
        cells, hand = obs["board"]["cells"], obs["hand"]
        image = nn.Conv(4, (3, 2), strides=(2, 1), kernel_dilation=(1, 2))(cells[..., None])
        image = nn.max_pool(nn.leaky_relu(image), (2, 2), (2, 2), "SAME")
        image = nn.avg_pool(nn.GroupNorm(2)(image), (2, 1))
        cards = nn.Embed(5, 4)(jnp.clip(jnp.round(hand), -2, 2).astype(int) % 5)
        tokens = nn.LayerNorm()(jnp.concatenate([image.reshape(-1, 12, 4), cards], axis=1))
        tokens += nn.MultiHeadDotProductAttention(2)(tokens)
        best = jnp.take_along_axis(cells, cells.argmax(1)[:, None], axis=1)[:, 0]
        parts = nn.gelu(tokens, approximate=False).mean(1), nn.softplus(best), cells[:, [7, 2], -1]
        more = jnp.cumsum(hand[:, ::-1], 1), jnp.tile(nn.one_hot(hand.argmin(1), 3), 2)
        return jnp.concatenate([*parts, *more, jnp.stack(jnp.unstack(hand, axis=1), 1)], axis=1)


class Sorting(nn.Module):
    def __call__(self, obs):
        return jnp.sort(obs)


@pytest.fixture(autouse=True)
def torsos(monkeypatch):
    monkeypatch.setitem(sys.modules, "my_torsos", sys.modules[__name__])


def policy_of(leaves, actions, head=None, columns=None, **network):
    spec = PolicySpec(
        observations=ObservationSpec(tuple(leaves.items())),
        actions=actions,
        network=NetworkSettings(hidden=(16,), **network),
        head=head,
        masked=not isinstance(actions, Continuous),
        columns=columns,
    )
    return random_policy(spec)


def runner(path):
    if path.suffix == ".jax":
        return jax.export.deserialize(bytearray(path.read_bytes())).call
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))


def check_acts_alike(policy, path):
    """Three steps for each of two batch sizes, each side carrying its own memory."""
    run, spec, rng = runner(jaxrl.export(policy, path).path), policy.spec, np.random.default_rng(1)
    for batch in (1, 50):
        memory, inputs = None, {}
        if spec.network.memory:
            inputs["memory"] = np.zeros((batch, spec.network.memory), np.float32)
        for _ in range(3):
            shapes = spec.observations.leaves
            obs = {path: rng.standard_normal((batch, *shape), np.float32) for path, shape in shapes}
            inputs |= {f"obs.{path}".rstrip("."): leaf for path, leaf in obs.items()}
            if spec.masked:
                inputs["mask"] = rng.random((batch, spec.actions.size)) < 0.7
                inputs["mask"][:, [0, -1]] = True
            memory, action = policy.act_with(memory, obs, inputs.get("mask"))
            found = run(inputs)
            assert found["action"].dtype == action.dtype
            np.testing.assert_allclose(found["action"], action, atol=1e-4)
            if memory is not None:
                inputs["memory"] = np.asarray(found["next_memory"])
                np.testing.assert_allclose(inputs["memory"], memory, atol=1e-4)
    assert len(np.unique(action)) > 2


@pytest.mark.slow
@pytest.mark.parametrize("head", HEADS)
def test_every_head_acts_alike_in_onnx(tmp_path, head):
    actions = BOX if "gaussian" in head else Discrete(5)
    activation = ["tanh", "relu", "swish", "gelu", "elu"][list(HEADS).index(head) % 5]
    check_acts_alike(policy_of(FLAT, actions, head, activation=activation), tmp_path / "p.onnx")


@pytest.mark.parametrize("suffix", FORMATS)
def test_nested_images_memory_and_several_heads(tmp_path, suffix):
    policy = policy_of(NESTED, MultiDiscrete((4, 3)), torso="conv", channels=(2,), memory=8)
    check_acts_alike(policy, tmp_path / f"p.{suffix}")


@pytest.mark.slow
def test_a_users_torso(tmp_path):
    check_acts_alike(policy_of(NESTED, BOX, torso="my_torsos:Varied"), tmp_path / "p.onnx")


@pytest.mark.slow
def test_an_unknown_primitive_or_a_wrong_translation_writes_nothing(tmp_path, monkeypatch):
    from jaxrl.runs.onnx_rules import RULES

    with pytest.raises(UserError, match="primitive 'sort'"):
        jaxrl.export(policy_of(FLAT, BOX, torso="my_torsos:Sorting"), tmp_path / "p.onnx")
    monkeypatch.setitem(RULES, "tanh", RULES["logistic"])
    with pytest.raises(UserError, match="differs from the policy"):
        jaxrl.export(policy_of(FLAT, Discrete(5)), tmp_path / "p.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", FORMATS)
def test_raw_columns_go_in_as_they_are(tmp_path, suffix):
    known = ("", "1", "7", "a.b", "fr", "strasse")
    features = (
        Feature(name="amount", fill=(0.5,), marks_blanks=True),
        Feature(name="mask", categories=known),
        Feature(name="place", fill=(1.0, -1.0)),
    )
    columns = Columns(features=features, action_names=("x", "y", "z"), continuous=True)
    policy = policy_of({"": (columns.size,)}, BOX, columns=columns)
    texts = ["N/A", "Yes", "007.0", "A.b", " FR ", "Straße", "", "axb", "17", "france"]
    rng = np.random.default_rng(0)
    amount, place = rng.random(10, np.float32), rng.random((10, 2), np.float32)
    amount[::3] = place[1, 0] = np.nan
    exported = jaxrl.export(policy, tmp_path / f"p.{suffix}")
    assert exported.description["categories"] == {"obs.mask": list(known)}
    given = np.array(texts) if suffix == "onnx" else np.int32([*range(6), 0, -1, -1, -1])
    found = runner(exported.path)({"obs.amount": amount, "obs.mask": given, "obs.place": place})
    rows = pd.DataFrame({"amount": amount, "mask": texts, "place": list(place)})
    np.testing.assert_allclose(found["action"], policy.act(rows), atol=1e-4)


def test_the_command_never_overwrites_unasked(tmp_path, capsys):
    run, out = save_run(tmp_path / "run", policy_of(FLAT, Discrete(5))), tmp_path / "p.jax"
    out.write_text("mine")
    assert main(["export", str(run), "--out", str(out)]) == 2
    assert main(["export", str(run), "--out", str(tmp_path / "p.pt")]) == 2
    assert out.read_text() == "mine"
    jaxrl.export(run, out, overwrite=True)
    assert list(json.loads((tmp_path / "p.jax.json").read_text())["inputs"]) == ["obs", "mask"]
    only_last = np.arange(5)[None] == 4
    assert runner(out)({"obs": np.zeros((1, 6), np.float32), "mask": only_last})["action"] == 4


def test_a_role_is_exported_with_its_own_shapes(tmp_path):
    players = {"scammer": policy_of({"": (2,)}, Discrete(3))}
    run = save_run(tmp_path / "run", policy_of(FLAT, Discrete(5)), players=players)
    inputs = jaxrl.export(run, tmp_path / "p.jax", role="scammer").description["inputs"]
    assert (inputs["obs"]["shape"], inputs["mask"]["shape"]) == (["batch", 2], ["batch", 3])


@pytest.mark.slow
def test_the_onnx_file_runs_where_jax_cannot_be_imported(tmp_path):
    policy = policy_of(FLAT, Discrete(5))
    run = save_run(tmp_path / "run", policy)
    assert main(["export", str(run), "--out", str(tmp_path / "p.onnx")]) == 0
    script = """
import sys
sys.modules.update(jax=None, jaxrl=None, onnx=None)
import numpy as np, onnxruntime
inputs = {"obs": np.eye(6, dtype="f4") * 3, "mask": np.ones((6, 5), bool)}
print(onnxruntime.InferenceSession("p.onnx").run(None, inputs)[0].tolist())
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)
    assert json.loads(printed) == policy.act(np.eye(6) * 3, np.ones((6, 5), bool)).tolist()
