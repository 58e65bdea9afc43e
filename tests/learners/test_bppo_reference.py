"""Against outputs recorded from the authors' PyTorch code."""

import functools
import json

import h5py
import jax
import numpy as np
import pytest

from jaxrl.core.actions import Discrete
from jaxrl.core.distributions import Gaussian
from jaxrl.core.moments import Moments
from jaxrl.data.load import DatasetSettings, load_dataset
from jaxrl.learners import bppo
from jaxrl.learners.experience import Experience
from jaxrl.learners.logged_values import Steps, Values
from jaxrl.policies.heads import bounded_gaussian
from jaxrl.runs.recipe import resolve

pytestmark = pytest.mark.reference
close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)


@pytest.fixture(scope="module")
def recorded(reference):
    def arrays(table):
        numeric = {k: v for k, v in table.items() if type(v) is list and type(v[0]) is not dict}
        return table | {name: np.float32(values) for name, values in numeric.items()}

    text = (reference / "conformance" / "offline" / "bppo.json").read_text()
    return json.loads(text, object_hook=arrays)


def check_loss(loss, case):
    value, gradient = jax.value_and_grad(loss)(Gaussian(case["mean"], case["log_std"]))
    close(value, case["loss"])
    close(gradient.mean, case["grad_mean"])
    close(gradient.log_std, case["grad_log_std"])


def test_head(recorded):
    case = recorded["head"]
    head = bounded_gaussian(case["raw"])
    close(head.mean, case["mean"])
    close(np.exp(head.log_std), case["std"])
    close(head.entropy(), case["entropy"])


def test_cloning_loss(recorded):
    check_loss(lambda head: -head.log_prob(recorded["bc"]["action"]).mean(), recorded["bc"])


def test_policy_loss(recorded):
    for case in recorded["bppo"]:
        close(bppo.weighted_advantage(case["q"] - case["v"], 0.5), case["adv_normalised"])
        advantage = bppo.weighted_advantage(case["q"] - case["v"], case["omega"])
        close(advantage, case["adv_weighted"])
        log_prob = Gaussian(case["old_mean"], case["old_log_std"]).log_prob(case["action"])
        batch = bppo.Batch(None, None, case["action"], log_prob, advantage)
        rest = batch, case["clip_used"], case["entropy_weight"]
        check_loss(lambda head, rest=rest: bppo.policy_loss(head, *rest)[0], case)


def test_sarsa_loss(recorded):
    class Identity:
        def apply(self, params, features):
            return features

    case = recorded["sarsa"]
    steps = Steps(None, None, case["reward"], case["not_done"] == 0, None)
    values = Values(None, [None], 0.0, 1.0, 1.0, None, Identity(), Discrete(1), relative=False)
    target = values.q_target(None, steps.backup(case["target_q_next"], case["gamma"]))
    batch = case["q"][:, None], np.zeros(len(target), int), target
    close(values.q_loss(values.qs, batch)[0], case["loss"])


def test_schedule(recorded):
    case = recorded["schedule"]
    settings = resolve("bppo-full", {"dataset.path": "unread"}).stages["bppo"]
    clip, rate = settings.schedule(np.arange(len(case["clip_used"])))
    close(clip, case["clip_used"], atol=0)
    close(rate, case["lr_used"], atol=0)


def test_returns_with_the_tails_set_to_zero_and_the_last_row_removed(recorded, tmp_path):
    case, kept = recorded["returns"], recorded["returns"]["rows_kept"]
    with h5py.File(path := tmp_path / "rows.hdf5", "w") as file:
        for name in ("observations", "actions", "rewards", "terminals", "timeouts"):
            file[name] = case[name][:kept]
        file["next_observations"] = case["observations"][1 : kept + 1]
    data = Experience.of(load_dataset(DatasetSettings(path=path)))
    close(data.returns(np.zeros(data.truncated.sum()), case["gamma"]), case["returns"])
    within = data.successor == np.arange(kept) + 1
    within &= ~data.truncated
    assert within[:-1].tolist() == (case["not_done"][:-1] == 1).tolist()
    close(data.action[data.successor[within]], case["next_actions"][within])
    moments = Moments.empty(case["obs_mean"].shape).add(data.obs[:kept])
    close(moments.mean, case["obs_mean"])
    close(moments.spread, case["obs_std"])
