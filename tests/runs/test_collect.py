import signal

import gymnasium
import jax
import numpy as np
import pytest

from jaxrl.core.actions import Continuous
from jaxrl.core.errors import UserError
from jaxrl.data.load import DatasetSettings, load_dataset
from jaxrl.data.log_writer import DecisionLog
from jaxrl.env import registry
from jaxrl.policies.actor import Rule
from jaxrl.policies.exploration import GaussianNoise
from jaxrl.runs import collect as collecting
from jaxrl.runs.collect import collect, count_lanes

CARTPOLE = {"env": "CartPole-v1", "policy": "random"}


def load(path):
    return load_dataset(DatasetSettings(path=path))


def test_a_masked_rule_with_exploration_logs_true_propensities(tmp_path):
    name = "moderation-classic"
    log = collect(env=name, policy="teacher", epsilon=0.3, steps=3001, out=tmp_path / "a.jsonl.gz")
    data = load(log.path)
    steps = data.transitions
    assert (len(data), data.num_episodes, data.env.name) == (3001, log.episodes, name)
    env, params = registry.make(name)
    _, own, _ = jax.jit(env.baselines(params)["teacher"].decide)(None, steps.obs, steps.mask, None)
    expected = 0.7 * (np.asarray(own) == steps.action) + 0.3 / steps.mask.sum(axis=1)
    assert not steps.mask.all()
    np.testing.assert_allclose(data.propensity, expected, rtol=1e-5)
    assert np.mean(1 / steps.mask.sum(axis=1) / data.propensity) == pytest.approx(1, abs=0.1)


def test_a_gymnasium_log_holds_true_endings_and_propensities(tmp_path, monkeypatch):
    monkeypatch.setattr(collecting, "HOST_CHUNK_STEPS", 70)
    name, options = "gymnasium:CartPole-v1", {"max_episode_steps": 15}
    overrides = {"env.max_episode_steps": 15}
    log = collect(
        env=name, policy="random", steps=600, overrides=overrides, out=tmp_path / "a.parquet"
    )
    data = load(log.path)
    steps = data.transitions
    assert (len(data), data.env.name, data.env.options) == (600, name, options)
    assert steps.terminated.any() and steps.truncated.any() and data.has_next.all()
    np.testing.assert_allclose(data.propensity, 0.5, rtol=1e-6)
    assert len(np.unique(steps.obs[data.starts], axis=0)) == data.num_episodes
    cartpole = gymnasium.make("CartPole-v1").unwrapped
    for row in range(len(data)):
        cartpole.reset()
        cartpole.state = np.float64(steps.obs[row])
        successor, _, terminated, _, _ = cartpole.step(int(steps.action[row]))
        np.testing.assert_allclose(steps.next_obs[row], successor, atol=1e-5)
        assert steps.terminated[row] == terminated


def test_noisy_actions_keep_their_density_unclipped():
    rule = Rule(lambda params, obs, mask: obs)
    actor = GaussianNoise(rule, 0.25, Continuous((-2.0,), (2.0,)))
    _, action, log_prob = jax.jit(actor.decide)(None, np.full((1, 1), 2.0), None, np.ones((1, 1)))
    assert action[0, 0] == pytest.approx(2.5)
    assert np.exp(log_prob[0]) == pytest.approx(np.exp(-0.5) / np.sqrt(2 * np.pi) / 0.5)


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.parquet"])
def test_an_interruption_leaves_a_log_that_loads(tmp_path, monkeypatch, name):
    write = DecisionLog.write

    def interrupted(log, steps):
        signal.raise_signal(signal.SIGTERM)
        write(log, steps)

    monkeypatch.setattr(collecting, "CHUNK_NUMBERS", 800)
    monkeypatch.setattr(DecisionLog, "write", interrupted)
    with pytest.raises(KeyboardInterrupt, match="holds 100 whole rows"):
        collect(out=tmp_path / name, steps=1000, **CARTPOLE)
    data = load(tmp_path / name)
    assert len(data) == 100
    assert data.has_next.all()


@pytest.mark.parametrize(("steps", "lanes"), [(1000, 1), (40_000, 10), (10**6, 250), (10**8, 256)])
def test_lanes_are_long_enough_for_whole_episodes(steps, lanes):
    assert count_lanes(steps, 500) == lanes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "'steps' cannot be 0"),
        ({"policy": "randon"}, "Did you mean 'random'"),
        ({"env": None}, "--env NAME"),
        ({"noise": 0.1}, "Use --epsilon"),
        ({"overrides": {"ppo.epochs": 1}}, "Only env.KEY"),
    ],
)
def test_mistakes_leave_no_file(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        collect(out=tmp_path / "a.jsonl", **{"steps": 10, **CARTPOLE, **options})
    assert not list(tmp_path.iterdir())
