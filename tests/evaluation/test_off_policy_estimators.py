import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl.evaluation import off_policy_estimators as estimators
from jaxrl.evaluation.off_policy_bootstrap import Bootstrap
from jaxrl.evaluation.off_policy_estimators import BlockSums, Decisions


def point_estimates(log):
    sums = BlockSums(log, np.zeros(log.episodes, np.int8), 1)
    return {name: float(value[0]) for name, value in sums.estimates(np.ones((1, 1))).items()}


def bounds_of(lengths):
    return np.concatenate([[0], np.cumsum(lengths)])


def padded(episodes, gamma):
    """The textbook formulas, on episodes padded with rho = 1 and r = Q = V = 0."""
    horizon = max(len(episode) for episode in episodes)
    table = np.tile([1.0, 0, 0, 0], (len(episodes), horizon, 1))
    for row, episode in zip(table, episodes, strict=True):
        row[: len(episode)] = episode
    rho, r, q, v = np.moveaxis(table, -1, 0)
    c, g = rho.cumprod(axis=1), gamma ** np.arange(horizon)
    w = np.where(c.sum(axis=0) > 0, c, 1.0)
    w /= w.sum(axis=0)
    before = np.column_stack([np.full(len(w), 1 / len(w)), w[:, :-1]])
    x = np.zeros(len(w))
    for t in reversed(range(horizon)):
        x = v[:, t] + rho[:, t] * (r[:, t] + gamma * x - q[:, t])
    return {
        "logged": (g * r).sum() / len(w),
        "direct": v[:, 0].mean(),
        "ips": (g * c * r).sum() / len(w),
        "snips": (g * w * r).sum(),
        "dr": x.mean(),
        "weighted_dr": (g * (w * (r - q) + before * v)).sum(),
    }


def decisions(episodes, gamma):
    rho, r, q, v = np.concatenate(episodes).T
    with np.errstate(divide="ignore"):
        return Decisions(bounds_of([len(e) for e in episodes]), r, gamma, np.log(rho), q, v)


@given(
    st.lists(st.integers(1, 7), min_size=1, max_size=9),
    st.sampled_from([0.0, 0.9, 1.0]),
    st.sampled_from([0.0, 0.3]),
    st.integers(0, 1000),
)
def test_ragged_sums_match_the_padded_formulas(lengths, gamma, zeros, seed):
    rng = np.random.default_rng(seed)
    episodes = [rng.normal(size=(length, 4)) for length in lengths]
    for episode in episodes:
        episode[:, 0] = np.exp(episode[:, 0]) * (rng.random(len(episode)) >= zeros)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(estimators, "CHUNK_ROWS", 5)
        assert point_estimates(decisions(episodes, gamma)) == pytest.approx(padded(episodes, gamma))


def test_reweighting_blocks_is_resampling_their_episodes():
    rng = np.random.default_rng(0)
    episodes = [rng.uniform(0.2, 2, (length, 4)) for length in (3, 1, 6, 2, 4, 4)]
    block, counts = np.array([0, 1, 2, 0, 1, 2]), np.array([2, 1, 0])
    found = BlockSums(decisions(episodes, 0.9), block, 3).estimates(counts[:, None] * 1.0)
    drawn = [e for e, own in zip(episodes, block, strict=True) for _ in range(counts[own])]
    assert {name: value[0] for name, value in found.items()} == pytest.approx(padded(drawn, 0.9))


def test_ended_episodes_keep_their_weight():
    zeros = np.zeros(8)
    found = point_estimates(
        Decisions(bounds_of([1, 1, 1, 5]), np.ones(8), 1.0, zeros, zeros, zeros)
    )
    assert found == pytest.approx({**dict.fromkeys(found, 2.0), "direct": 0.0})


@pytest.mark.parametrize("ratio", [4.0, 0.25])
def test_normalised_estimates_survive_weights_beyond_float64(ratio):
    log = Decisions(bounds_of([2000] * 3), np.ones(6000), 1.0, np.full(6000, np.log(ratio)))
    assert Bootstrap(log, np.random.default_rng(0)).interval("snips") == pytest.approx([2000] * 3)


def test_episodes_that_went_on_stand_in_for_unfinished_ones():
    # Half of all episodes last 1 step and half last 4. One long one was cut after 2.
    log = Decisions(bounds_of([1, 1, 4, 2]), np.ones(8))
    whole = estimators.make_up_for_unfinished(log, np.array([False, False, False, True]))
    assert point_estimates(whole)["logged"] == pytest.approx(2.5)


@pytest.mark.parametrize("rows", [1000, 50_000])
def test_the_bootstrap_gives_the_standard_error_even_on_sorted_rows(rows):
    reward = np.sort(np.random.default_rng(0).normal(size=rows))
    log = Decisions(np.arange(rows + 1), reward, 1.0, np.zeros(rows))
    bootstrap = Bootstrap(log, np.random.default_rng(0))
    _, low, high = bootstrap.interval("ips")
    assert high - low == pytest.approx(2 * 1.96 / np.sqrt(rows), rel=0.1)
    assert bootstrap.gain("ips") == pytest.approx([0, 0, 0], abs=1e-12)


@pytest.mark.reference
@pytest.mark.parametrize("name", ["equal_length", "ragged"])
def test_ope_conformance(reference, name):
    case = json.loads((reference / "conformance/offline/ope.json").read_text())[name]
    expected, gamma = case.pop("expected"), case.pop("gamma")
    case = {key: np.array(value) for key, value in case.items()}
    rows = np.arange(len(case["action"]))
    log_ratio = np.log(case["target_probs"][rows, case["action"]] / case["logged_prob"])

    def run(bounds, model):
        q, v = model[rows, case["action"]], (model * case["target_probs"]).sum(axis=1)
        return point_estimates(Decisions(bounds, case["reward"], gamma, log_ratio, q, v))

    by_row = run(np.arange(len(rows) + 1), case["reward_hat"])
    by_episode = run(bounds_of(np.bincount(case["episode"])), case["q_hat"])
    found = {
        "dm": by_row["direct"],
        "dr": by_row["dr"],
        "sequential_dr": by_episode["dr"],
        "weighted_dr_absorbing": by_episode["weighted_dr"],
    }
    assert found == pytest.approx({key: expected[key] for key in found}, abs=1e-9, rel=0)
    # The recorded IPS rounded its weights to float32, so it is good to that precision only.
    assert by_row["ips"] == pytest.approx(expected["ips"], rel=2**-24)
    assert by_row["ips"] == pytest.approx(np.mean(np.exp(log_ratio) * case["reward"]), rel=1e-12)
    assert by_episode["direct"] == pytest.approx(expected["j_step_returns"]["-1"], abs=1e-9, rel=0)
