import collections

import jax
import numpy as np
import probes
import pytest
from scipy import stats

from jaxrl import UserError
from jaxrl.core.actions import Continuous
from jaxrl.policies.policy import PolicySpec

OBS = {"cue": np.float32([1, 0, 0]), "nothing": np.zeros(0, np.float32)}


def batch(rows):
    return {name: np.tile(leaf, (rows, 1)) for name, leaf in OBS.items()}


@pytest.fixture(scope="module")
def biased():
    """It scores action 2 far above action 1, and that far above action 0."""
    policy = probes.new_policy(probes.Cue())
    policy.params["mlp"]["Dense_1"]["bias"] = np.float32([0, 30, 60])
    return policy


def test_the_best_scored_action_is_never_taken_when_illegal(biased):
    mask = np.tile([True, True, False], (500, 1))
    assert biased.act(OBS, [1, 1, 1]) == 2
    assert biased.act(OBS, mask[0]) == 1
    assert set(biased.act(batch(500), mask, jax.random.key(0)).tolist()) == {1}
    assert jax.jit(biased.act)(OBS, mask[0]) == 1


def test_plain_lists_and_any_key_order_serve_as_observations(biased):
    obs = collections.OrderedDict(nothing=[], cue=[1, 0, 0])
    assert biased.act(obs, [True, False, False]) == 0


@pytest.mark.parametrize(
    ("obs", "mask", "message"),
    [
        (OBS, None, "trained with action masks"),
        (batch(2), [[1, 0, 0], [0, 0, 0]], "no legal action"),
        (OBS, [1, 1], r"shape \(2,\), but \(3,\)"),
        (batch(2), [1, 1, 1], r"\(2, 3\)"),
        ({"cue": np.zeros(4), "nothing": np.zeros(0)}, [1, 1, 1], r"cue of shape \(3,\)"),
        (np.zeros(3), [1, 1, 1], "given an array"),
        ({**OBS, "cue": [np.nan, 0, 0]}, [1, 1, 1], "NaN"),
    ],
)
def test_act_refuses_what_does_not_fit(biased, obs, mask, message):
    with pytest.raises(UserError, match=message):
        biased.act(obs, mask)


def test_a_gaussian_keeps_its_unclipped_sample_and_acts_within_bounds():
    policy, obs, key = probes.new_policy(probes.Aim()), np.zeros((999, 1)), jax.random.key(0)
    _, sample, log_prob = jax.jit(policy.step)(None, obs, None, key)
    assert sample.min() < 10 and sample.max() > 30
    np.testing.assert_allclose(log_prob, stats.norm(20, 10).logpdf(sample[:, 0]), atol=1e-4)
    np.testing.assert_allclose(policy.act(obs, key=key), np.clip(sample, 10, 30), rtol=1e-6)
    assert policy.act([0.0]) == 20


def test_bfloat16_keeps_float32_parameters_and_heads():
    plain, fast = (
        probes.new_policy(probes.Cue(), compute_dtype=d) for d in ("float32", "bfloat16")
    )
    ours, theirs = (jax.jit(policy.distribution)(batch(200)).log_probs for policy in (fast, plain))
    assert {leaf.dtype.name for leaf in [*jax.tree.leaves(fast), ours]} == {"float32"}
    assert 0 < np.abs(ours - theirs).max() < 1e-3


def test_a_spec_with_infinite_bounds_survives_json(biased):
    spec = PolicySpec(observations=biased.spec.observations, actions=Continuous((-np.inf,), (2.0,)))
    assert PolicySpec.model_validate_json(spec.model_dump_json()) == spec
