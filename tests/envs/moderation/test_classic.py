import dataclasses
import functools
import gzip
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.core.errors import UserError
from jaxrl.env.episodes import play
from jaxrl_envs.moderation import classic, dataset, generate
from jaxrl_envs.moderation.dataset import LANGUAGES, ChatLog
from jaxrl_envs.moderation.rules import ACTIONS, ALLOW, BAN, DELETE, WARN

OBSERVED = ("toxicity_score", "user_history", "server_heat", "language_id")


def log_of(threads):
    """A log that is all train split, from each thread's "users", "scores" and "langs"."""
    users, scores, names = (
        np.concatenate([thread[field] for thread in threads])
        for field in ("users", "scores", "langs")
    )
    zeros = np.zeros(len(users))
    return ChatLog(
        thread=np.repeat(np.arange(len(threads)), [len(thread["users"]) for thread in threads]),
        user=users,
        score=scores,
        label=zeros - 1,
        group=zeros,
        groups=("all",),
        language=[LANGUAGES.index(name) if name in LANGUAGES else len(LANGUAGES) for name in names],
        split=zeros,
    )


@functools.partial(jax.jit, static_argnames="env")
def replay(env, params, actions):
    """Feed `actions` `[threads, steps]` to each thread, and record every step."""
    key = jax.random.key(0)

    def step(before, action):
        obs, state = before
        outcome = env.advance(key, state, action, params)
        author = params.user[state.start + state.position]
        return (outcome.obs, outcome.state), {
            "t": state.position,
            "obs": jnp.concatenate([obs[name] for name in OBSERVED]),
            "mask": env.action_mask(state, params),
            "oracle": classic.rules.oracle(*classic._judged(state, params)),
            "ledger": outcome.state.ledgers[author, :4],
            "reward": outcome.info["raw_reward"],
            "cost": outcome.info["counts"]["false_positives"],
            "done": outcome.terminated,
            "truncated": outcome.truncated,
            "scaled": outcome.reward,
            "counts": outcome.info["counts"],
        }

    def episode(index, actions):
        return jax.lax.scan(step, env.reset_instance(key, index, params), actions)[1]

    return jax.vmap(episode)(jnp.arange(len(actions)), actions)


@pytest.mark.reference
def test_moderation_traces_all_match(reference):
    with gzip.open(reference / "conformance/moderation/traces.jsonl.gz", "rt") as lines:
        traces = [json.loads(line) for line in lines]
    lengths = np.array([len(trace["steps"]) for trace in traces])
    steps = [step for trace in traces for step in trace["steps"]]
    recorded = np.arange(lengths.max()) < lengths[:, None]
    actions = np.zeros(recorded.shape, np.int32)
    actions[recorded] = [step["action"] for step in steps]

    ours = jax.device_get(replay(*classic.from_log(log_of(traces)), actions))
    for field in ("t", "mask", "oracle", "ledger", "cost", "done", "obs", "reward"):
        np.testing.assert_allclose(
            ours[field][recorded].astype(float),
            np.array([step[field] for step in steps], float),
            rtol=0,
            atol=1e-5 if field in ("obs", "reward") else 0,
            err_msg=field,
        )


@pytest.fixture(scope="module")
def short():
    thread = {
        "users": [0, 1, 0, 1, 1, 0],
        "scores": [0.9, 0.2, 0.9, 0.75, 0.1, 0.9],
        "langs": ["hi", "en", "hi", "en", "xx", "hi"],
    }
    return classic.from_log(log_of([thread]))


def test_a_worked_thread(short):
    env, params = short
    steps = jax.device_get(replay(env, params, np.int32([[BAN, WARN, ALLOW, ALLOW]])))
    steps = jax.tree.map(lambda leaf: leaf[0], steps)
    assert steps["t"].tolist() == [0, 1, 3, 4]
    assert steps["done"].tolist() == [False, False, False, True]
    assert not steps["truncated"].any()
    np.testing.assert_allclose(steps["obs"][2, :7], [0.75, 0.2, 0, 0.1, 0.5, 1, 1], atol=1e-6)
    np.testing.assert_allclose(steps["obs"][3, 6:], 1 / 13)
    np.testing.assert_allclose(steps["reward"], [-6, -0.5, -3.5, 1.5])
    np.testing.assert_allclose(steps["scaled"], [-1, -0.2, -0.7, 0.3], atol=1e-6)

    totals = {name: count.sum(0) for name, count in steps["counts"].items()}
    figures = env.metrics({**totals, "return": steps["scaled"].sum(), "length": np.float32(4)})
    expected = {
        "unscaled_return": -9,
        "agreement": 0.25,
        "false_positives": 1,
        "false_positive_rate": 0.25,
        "false_negatives": 1,
        "false_negative_rate": 0.25,
        "checkpoint_score": -9 - 5 * 0.05 - 10 * 0.2,
        "actions/allow": 2,
        "actions/allow/en": 1,
        "actions/allow/other": 1,
        "actions/ban/hi": 1,
        "actions/ban/en": 0,
    }
    assert {name: figures[name] for name in expected} == pytest.approx(expected)
    assert "actions/ban/ru" not in figures


def test_penalties_outlive_resets_and_ledgers_do_not(short):
    env, params = short
    key = jax.random.key(0)

    def step(state, _):
        # Deleting everything costs a third of the steps, and only "hi" ends a thread with a ban.
        action = jnp.where(state.position == 5, BAN, DELETE)
        obs, state, _, _, _, info = env.step(key, state, action, params)
        return state, (obs["user_history"], info["raw_reward"] - info["counts"]["unscaled_return"])

    _, (history, penalty) = jax.lax.scan(step, env.reset(key, params)[1], length=600)
    history, penalty = np.reshape(history, (100, 6, 3)), np.reshape(penalty, (100, 6))
    np.testing.assert_array_equal(history[0], history[-1])
    np.testing.assert_allclose(penalty[0], [0, 0.5, 0, 0, 0.5, 0])
    price = 0.5 + 0.01 * (167 / 500 - 0.05)
    np.testing.assert_allclose(penalty[-1], [0, price, 0, 0, price, 2], atol=1e-6)


def test_evaluation_plays_each_held_out_thread_once():
    env, params = classic.make(threads=1000)
    log, actors = generate.conversations(1000), env.baselines(params)
    for index, name in enumerate(dataset.SPLITS):
        totals = play(
            env, env.split(params, name), actors["static_threshold"], jax.random.key(0), 999
        )
        _, lengths = np.unique(log.thread[log.split == index], return_counts=True)
        np.testing.assert_array_equal(totals["length"], lengths)

    totals = play(env, params, actors["teacher"], jax.random.key(0), 999)
    figures = env.metrics({name: total.mean(0) for name, total in totals.items()})
    assert figures["agreement"] > 0.998
    assert all(figures[f"actions/{action}"] > 0.2 for action in ACTIONS)


def test_resets_draw_every_thread_of_the_split_and_no_other():
    env, params = classic.make(threads=30, embedding_size=384)
    log, keys = generate.conversations(30), jax.random.split(jax.random.key(0), 400)
    reset = jax.jit(jax.vmap(env.reset_env, (0, None)))
    for index, name in enumerate(dataset.SPLITS):
        obs, state = jax.device_get(reset(keys, env.split(params, name)))
        assert set(log.thread[state.start]) == set(log.thread[log.split == index])
    shapes = {name: box.shape for name, box in env.observation_space(params).spaces.items()}
    assert {name: value.shape[1:] for name, value in obs.items()} == shapes
    assert sum(size for (size,) in shapes.values()) == 403


def test_generated_conversations_are_a_valid_log():
    log = generate.conversations(200)
    dataset.check(log)
    for thread in range(200):
        users = list(dict.fromkeys(log.user[log.thread == thread]))
        assert users == list(range(len(users)))


def test_environments_are_equal_only_when_their_data_is(tmp_path):
    log = generate.conversations(30)
    dataset.save(log, tmp_path / "data")
    env, _ = classic.make(threads=30)
    assert len({env, classic.make(data=tmp_path / "data")[0]}) == 1
    assert env != classic.from_log(dataclasses.replace(log, score=1 - log.score))[0]


def test_unusable_data_is_refused(tmp_path):
    log = generate.conversations(30)
    dataset.save(dataclasses.replace(log, split=log.split.clip(max=1)), tmp_path / "data")
    with pytest.raises(UserError, match="no test threads"):
        classic.make(data=tmp_path / "data")
    with pytest.raises(UserError, match="embedding_size=0"):
        classic.make(data=tmp_path / "data", embedding_size=8)
