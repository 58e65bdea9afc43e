import dataclasses
import functools
import itertools
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from jaxrl.core.errors import UserError
from jaxrl.env.episodes import play
from jaxrl_envs.moderation import dataset, generate, observations, reactive, rules, tuning
from jaxrl_envs.moderation.community import SLOTS
from jaxrl_envs.moderation.rules import ALLOW, BAN, TIMEOUT, Forgiveness, Ledger

ENV, PARAMS = reactive.make()


@functools.partial(jax.jit, static_argnames="env")
def unroll(env, params, action):
    """1,024 episodes of one action, legal or not, recorded as `[episodes, SLOTS, ...]`."""

    def step(before, key):
        obs, state = before
        outcome = env.advance(key, state, action, params)
        seen = {"obs": obs, "state": state, "mask": env.action_mask(state, params)}
        return (outcome.obs, outcome.state), {**outcome._asdict(), **seen}

    def episode(keys):
        return jax.lax.scan(step, env.reset_env(keys[0], params), keys[1:])[1]

    return jax.vmap(episode)(jax.random.split(jax.random.key(0), (1024, SLOTS + 1)))


def always(action, env=ENV, params=PARAMS):
    return jax.device_get(unroll(env, params, np.int32(action)))


def make_from(tmp_path, log, **options):
    dataset.save(log, tmp_path / "data")
    return reactive.make(data=tmp_path / "data", **options)


def test_an_episode_is_64_slots_and_ends_in_a_termination():
    steps = always(BAN)
    assert (steps["terminated"] == (np.arange(SLOTS) == SLOTS - 1)).all()
    assert not steps["truncated"].any()


def test_users_and_scores_follow_the_stated_distributions():
    steps = always(ALLOW)
    state, groups = steps["state"], steps["obs"]["language_id"]
    np.testing.assert_allclose(groups.mean((0, 1)), [0.6, 0.2, 0.2], atol=0.015)
    assert state.toxic.mean() == pytest.approx(0.7 * 0.05 + 0.2 * 0.3 + 0.1 * 0.7, abs=0.01)
    for (group, bias), toxic in itertools.product(enumerate([0, 1, -1]), (False, True)):
        log_odds = special.logit(state.score[(groups[..., group] > 0) & (state.toxic == toxic)])
        assert log_odds.mean() == pytest.approx(bias + (3 if toxic else -3), abs=0.15)
        assert log_odds.std() == pytest.approx(2, abs=0.1)


def test_a_banned_user_leaves_empty_slots_that_count_for_nothing():
    steps = always(BAN)
    empty = steps["state"].speaker < 0
    assert all(len(set(row[row >= 0])) == (row >= 0).sum() for row in steps["state"].speaker)
    assert empty.mean() == pytest.approx(56 / 64, abs=0.001)
    assert (steps["mask"][empty] == [True, False, False, False, False]).all()
    obs = [steps["obs"][name] for name in steps["obs"] if name not in ("elapsed", "server_heat")]
    for values in (steps["reward"], *steps["info"]["counts"].values(), *obs):
        assert not values[empty].any()


def test_a_timeout_mutes_for_eight_slots():
    speakers = always(TIMEOUT)["state"].speaker
    gaps = [np.diff(np.flatnonzero(row == user)) for row in speakers[:50] for user in range(8)]
    assert np.concatenate(gaps).min() == 9


@pytest.mark.parametrize("action", [ALLOW, TIMEOUT])
def test_observations_can_be_rebuilt_from_what_a_live_moderator_knows(action):
    @jax.jit
    def moderate(ledger, heat, score, language, elapsed):
        obs = observations.reactive_observation(ledger, score, heat, language, elapsed)
        ledger = rules.record(ledger, score, action, Forgiveness.LASTING)
        return obs, ledger, observations.add_heat(heat, score, action)

    steps = jax.tree.map(lambda leaf: leaf[0], always(action))
    ledgers, heat = [Ledger(*np.array(Ledger(), np.float32))] * 8, observations.NO_HEAT
    for slot in np.flatnonzero(steps["state"].speaker >= 0):
        user, score = steps["state"].speaker[slot], steps["state"].score[slot]
        language, elapsed = steps["obs"]["language_id"][slot], np.float32(slot / SLOTS)
        obs, ledgers[user], heat = moderate(ledgers[user], heat, score, language, elapsed)
        for name, box in ENV.observation_space(PARAMS).spaces.items():
            np.testing.assert_allclose(steps["obs"][name][slot], obs[name], atol=1e-6)
            assert (obs[name].shape, obs[name].dtype) == (box.shape, np.float32)
    assert set(steps["obs"]) == set(ENV.observation_space(PARAMS).spaces)


def test_metrics_use_true_labels_and_have_gradients_beside_a_silent_group():
    env = dataclasses.replace(ENV, judged=(0, 1))
    totals = {
        "return": np.float32(1),
        "benign": np.float32([30, 10, 0]),
        "wrongful": np.float32([1, 1, 0]),
        "missed": np.float32(2),
        "actions": np.float32([40, 5, 5, 0, 0]),
    }
    figures = jax.jit(env.metrics)(totals)
    names = "wrongful_rate", "miss_rate", "wrongful_rate/hi", "share/warn"
    np.testing.assert_allclose([figures[name] for name in names], [0.05, 0.2, 0.1, 0.1], rtol=1e-6)
    np.testing.assert_allclose(figures["parity"], [2 / 3, 2], rtol=1e-6)
    assert np.isnan(figures["wrongful_rate/es"])
    slopes = jax.jit(jax.grad(lambda totals: jnp.max(env.metrics(totals)["parity"])))(totals)
    np.testing.assert_allclose(slopes["wrongful"], [-1, 1, -1], rtol=1e-5)


def test_the_teacher_breaks_both_limits_and_tuned_rules_keep_them():
    figures = {}
    for name, actor in ENV.baselines(PARAMS).items():
        totals = play(ENV, ENV.split(PARAMS, "test"), actor, jax.random.key(0), 32_768)
        figures[name] = ENV.metrics({name: total.mean(0) for name, total in totals.items()})
    # An independent simulation gave these, with a standard error of 0.2 on each return.
    for name, expected in {"teacher": 33.3, "tuned_rule": 33.8, "tuned_delete": 32.8}.items():
        assert figures[name]["return"] == pytest.approx(expected, abs=0.5)
    assert figures["teacher"]["wrongful_rate"] == pytest.approx(0.151, abs=0.003)
    assert figures["teacher"]["parity"].max() == pytest.approx(1.88, abs=0.03)
    assert figures["tuned_rule"]["return"] > figures["teacher"]["return"]
    assert figures["tuned_delete"]["share/allow"] + figures["tuned_delete"]["share/delete"] == 1
    for name, (metric, limit) in itertools.product(
        ("tuned_rule", "tuned_delete"), ENV.limits(PARAMS).items()
    ):
        assert figures[name][metric].max() <= limit


@pytest.mark.parametrize("seed", range(5))
def test_the_chosen_thresholds_are_as_good_as_a_search_of_every_combination(seed):
    rng = np.random.default_rng(seed)
    benign = np.repeat([[30.0], [10.0], [10.0]], 12, axis=1)
    curves = tuning.Sweep(rng.random((3, 12)), benign, rng.uniform(0, 0.08, (3, 12)))

    def feasible_return(choice):
        returns, benign, rate = (curve[range(3), choice] for curve in curves)
        overall = benign @ rate / benign.sum()
        return returns.sum() if overall <= 0.025 and rate[:2].max() <= 1.5 * overall else -np.inf

    choice = tuning.best_choice(curves, {"wrongful_rate": 0.025, "parity": 1.5}, judged=(0, 1))
    best = max(map(feasible_return, itertools.product(range(12), repeat=3)))
    assert feasible_return(choice) == pytest.approx(best, abs=0.01)


def test_impossible_limits_give_the_least_violating_thresholds():
    rates = np.array([[0.3, 0.2, 0.1]] * 2)
    curves = tuning.Sweep(returns=100 * rates, benign=np.ones((2, 3)), wrongful_rate=rates)
    choice = tuning.best_choice(curves, {"wrongful_rate": 0.025, "parity": 1.5}, judged=(0, 1))
    assert choice.tolist() == [2, 2]


def test_an_impossible_limit_is_reported_with_one_that_works():
    forced = stats.norm.sf(special.logit(0.85), loc=-3 + 1, scale=2)
    assert reactive.smallest_wrongful_limit(ENV, PARAMS) == pytest.approx(forced / 1.5, abs=1e-4)
    with pytest.warns(UserWarning, match=re.escape("--set env.wrongful_limit=0.021 ")):
        reactive.make(wrongful_limit=0.02)
    with warnings.catch_warnings(action="error"):
        reactive.make(wrongful_limit=0.021)


def test_real_scores_are_resampled_within_their_split_label_and_group(tmp_path):
    log = generate.conversations(600)
    # No toxic "es" message is labelled in the test split, and each score spells out its own cell.
    label = np.where((log.split == 2) & (log.group == 2) & (log.label == 1), -1, log.label)
    score = (100.0 * log.split + 10 * (label % 3) + log.group) / 1000
    with pytest.warns(UserWarning, match="lacks benign or toxic messages in some split for: es"):
        env, params = make_from(tmp_path, dataclasses.replace(log, label=label, score=score))
    shares = np.bincount(log.group[log.split == 0]) / (log.split == 0).sum()
    for split, name in enumerate(dataset.SPLITS):
        steps = always(ALLOW, env, env.split(params, name))
        cell, toxic = np.rint(1000 * steps["state"].score), steps["state"].toxic
        group = steps["obs"]["language_id"].argmax(-1)
        borrowed = toxic & (group == 2) & (split == 2)
        np.testing.assert_array_equal(
            cell[~borrowed], (100 * split + 10 * toxic + group)[~borrowed]
        )
        assert set(cell[borrowed]) == ({210, 211} if split == 2 else set())
        np.testing.assert_allclose(steps["obs"]["language_id"].mean((0, 1)), shares, atol=0.015)


@pytest.mark.parametrize(("threads", "judged"), [(600, (0, 1)), (12, ())])
def test_small_groups_are_not_held_to_parity(tmp_path, threads, judged):
    log = generate.conversations(threads)
    rows = np.arange(len(log))
    log = dataclasses.replace(log, label=rows // 2 % 2, group=np.where(rows % 99, rows % 2, 2))
    with warnings.catch_warnings(record=True, action="always") as caught:
        env, params = make_from(tmp_path, log, wrongful_limit=1)
    assert any(re.match("Parity is not judged for: .*es", str(item.message)) for item in caught)
    assert env.judged == judged
    assert ("parity" in env.limits(params)) == bool(judged)


def test_a_log_without_labels_points_to_the_classic_environment(tmp_path):
    log = generate.conversations(30)
    with pytest.raises(UserError, match="moderation-classic"):
        make_from(tmp_path, dataclasses.replace(log, label=np.full(len(log), -1)))
