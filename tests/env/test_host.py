import sys

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from jaxrl.core.actions import Continuous, Discrete
from jaxrl.core.errors import UserError
from jaxrl.data.load import DatasetSettings, load_dataset
from jaxrl.env import host
from jaxrl.policies.actor import Actor, Rule
from jaxrl.runs.collect import collect

KEY = jax.random.key(3)


class Countdown(gymnasium.Env):
    """Lasts 1 to 9 steps and pays the action's sum. It reuses its observation's memory."""

    observation_space = spaces.Dict(
        {"left": spaces.Box(0, 9, (1,)), "parts": spaces.Tuple([spaces.Discrete(2)])}
    )

    def __init__(self, actions=None, mask=lambda left: None):
        self.action_space = spaces.Discrete(3, start=10) if actions is None else actions
        self.mask, self.left = mask, np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left[0] = self.np_random.integers(1, 10)
        return self.view()

    def step(self, action):
        assert self.action_space.contains(action)
        self.left -= 1
        obs, info = self.view()
        return obs, float(np.sum(action)), bool(self.left[0] == 0), False, info

    def view(self):
        left = int(self.left[0])
        info = {} if (mask := self.mask(left)) is None else {"action_mask": np.int8(mask)}
        return {"left": self.left, "parts": (left % 2,)}, info


@pytest.fixture(autouse=True)
def countdown(monkeypatch):
    def register(name, **options):
        spec = gymnasium.envs.registration.EnvSpec(
            name, Countdown, disable_env_checker=True, **options
        )
        monkeypatch.setitem(gymnasium.registry, name, spec)

    register("Countdown-v0", max_episode_steps=7)
    register("Endless-v0")
    register("Masked-v0", max_episode_steps=7, kwargs={"mask": by_parity})


def by_parity(left):
    return [[1, 0, 0], [0, 1, 1]][left % 2] if left else [0, 0, 0]


def constant(params, obs, mask):
    return params


class Counter(Actor):
    """Its action is the number of steps that the episode has had."""

    def initial_carry(self, lanes):
        return jnp.zeros((lanes, 1))

    def decide(self, carry, obs, mask, noise):
        return carry + 1, carry, jnp.zeros(len(carry))


def test_the_specs_describe_the_spaces():
    env = host.make("Countdown-v0")
    assert (env.name, env.action_spec) == ("gymnasium:Countdown-v0", Discrete(3))
    assert env.observation_spec.leaves == (("left", (1,)), ("parts.0", ()))
    assert (env.masked, env.time_limit, env.reference_returns) == (False, 7, None)


def test_an_episode_depends_on_the_key_and_its_number_alone(monkeypatch):
    env = host.make("Countdown-v0")
    random = env.baselines["random"]
    many = host.play(env, random, KEY, 100)
    assert set(many["length"]) == set(range(1, 8))
    assert len(set(many["return"][many["length"] == 7])) > 3
    assert (host.play(env, random, jax.random.key(4), 100)["length"] != many["length"]).any()
    fixed = host.play(env, Rule(constant, 2), KEY, 100)
    np.testing.assert_array_equal(fixed["return"], 12 * many["length"])
    monkeypatch.setattr(host, "LANES", 3)
    few = host.play(env, random, KEY, 40)
    np.testing.assert_array_equal(few["return"], many["return"][:40])


def test_memory_starts_afresh_in_each_episode():
    env = host.make("Countdown-v0", actions=spaces.Box(0, 99, (1,)))
    totals = host.play(env, Counter(), KEY, 100)
    np.testing.assert_array_equal(totals["return"], totals["length"] * (totals["length"] - 1) / 2)


def test_actions_are_clipped_and_shaped_and_nan_scores_nan():
    env = host.make("Countdown-v0", actions=spaces.Box(0.1, 2, (2, 1), np.float64))
    assert env.action_spec == Continuous((0.1, 0.1), (2, 2))
    totals = host.play(env, Rule(constant, np.float32([-5, 5])), KEY, 5)
    np.testing.assert_allclose(totals["return"], 2.1 * totals["length"])
    diverged = host.play(env, Rule(constant, np.float32([np.nan, 1])), KEY, 5)
    assert np.isnan(diverged["return"]).all()


def test_masks_and_nested_observations_reach_the_log(tmp_path):
    log = collect(env="Masked-v0", policy="random", steps=224, out=tmp_path / "a.jsonl")
    data = load_dataset(DatasetSettings(path=log.path))
    steps, odd = data.transitions, data.transitions.obs["parts"]["0"] == 1
    np.testing.assert_array_equal(steps.next_obs["left"], steps.obs["left"] - 1)
    np.testing.assert_array_equal(steps.mask, np.where(odd[:, None], [0, 1, 1], [1, 0, 0]))
    np.testing.assert_array_equal(steps.reward, steps.action + 10)
    np.testing.assert_allclose(data.propensity, np.where(odd, 0.5, 1), rtol=1e-6)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (lambda left: [0, 0, 0], "no legal action"),
        (lambda left: [1], r"of shape \(1,\)"),
        (lambda left: None if left == 2 else [1, 1, 1], "only at times"),
        (lambda left: None if left else [1, 1, 1], "not after a reset"),
    ],
)
def test_a_wrong_mask_is_refused(mask, message):
    env = host.make("Countdown-v0", mask=mask)
    with pytest.raises(UserError, match=message):
        host.play(env, env.baselines["random"], KEY, 20)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("Endless-v0", {}, "no time limit.*env.max_episode_steps"),
        ("Countdown-v0", {"max_episode_steps": 0}, "'env.max_episode_steps' cannot be 0"),
        ("Countdown-v0", {"colour": 1}, "colour"),
        ("Countdown-v0", {"actions": spaces.MultiBinary(2)}, "acts in MultiBinary"),
        ("gymnasium:Countdwn-v0", {}, "Did you mean: `Countdown`"),
    ],
)
def test_mistakes_are_named(name, options, message):
    with pytest.raises(UserError, match=message):
        host.make(name, **options)


def test_missing_mujoco_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "mujoco", None)
    with pytest.raises(UserError, match=r"pip install '\.\[locomotion\]'"):
        host.make("Hopper-v5")
