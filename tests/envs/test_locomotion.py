import sys
from importlib.util import find_spec
from typing import NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxrl
from jaxrl.data.load import DatasetSettings, load_dataset
from jaxrl.env import host
from jaxrl.runs.collect import collect
from jaxrl_envs.locomotion import environment
from jaxrl_envs.locomotion.environment import State

KEY = jax.random.key(0)
NAMES = "hopper", "halfcheetah", "walker2d"
needs_extra = pytest.mark.skipif(
    not (find_spec("mujoco") and find_spec("mujoco.mjx")), reason="needs the locomotion extra"
)


@pytest.fixture(params=[pytest.param(name, marks=needs_extra) for name in NAMES])
def task(request):
    env, params = jaxrl.make(request.param)
    with gymnasium.make(env.task.twin) as twin:
        yield env, params, twin


class Steps(NamedTuple):
    before: State
    action: np.ndarray
    after: State
    obs: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    contacts: np.ndarray


def record(twin, steps, disturb):
    """Random play on the C simulator, with some actions at their bounds."""
    body, random, rows = twin.unwrapped, np.random.default_rng(0), []

    def state(time):
        arrays = body.data.qpos, body.data.qvel, body.data.qacc_warmstart
        return State(*map(np.copy, arrays), np.int32(time))

    twin.reset(seed=0)
    for time in range(steps):
        disturb(body, random)
        before, action = state(time), np.float32(random.uniform(-1.2, 1.2, body.model.nu))
        obs, reward, terminated, _, _ = twin.step(action.clip(-1, 1))
        rows.append(Steps(before, action, state(time + 1), obs, reward, terminated, body.data.ncon))
        if terminated:
            twin.reset()
    return jax.tree.map(lambda *leaves: np.stack(leaves), *rows)


def stepper(env, params):
    compiled = jax.jit(jax.vmap(env.advance, (None, 0, 0, None)))
    return lambda state, action: jax.device_get(compiled(KEY, state, action, params))


def to_an_edge(body, random):
    """A first state with one number moved to either side of the limits of health or clipping."""
    position, velocity = body.init_qpos.copy(), body.init_qvel.copy()
    position[:2] = random.uniform(-300, 300), 1.6
    match random.integers(3):
        case 0:
            position[1] = random.uniform(0.5, 2.3)
        case 1:
            position[2] = random.uniform(-1.2, 1.2) * random.choice([0.25, 1])
        case 2:
            velocity[0] = random.uniform(-130, 130)
    body.set_state(position, velocity)


def test_observations_rewards_and_endings_are_gymnasium_s(task, monkeypatch):
    env, params, twin = task
    steps = record(twin, 400, to_an_edge)
    arrived = steps.after.position.copy()
    arrived[:, 0] -= steps.before.position[:, 0]

    def replay(model, state, action, substeps):
        assert substeps == twin.unwrapped.frame_skip
        position = jnp.asarray(arrived)[state.time].at[0].add(state.position[0])
        return state.replace(
            position=position, velocity=jnp.asarray(steps.after.velocity)[state.time]
        )

    monkeypatch.setattr(environment, "simulate", replay)
    ours = stepper(env, params.replace(max_steps_in_episode=400))(steps.before, steps.action)
    np.testing.assert_allclose(ours.obs, steps.obs, rtol=1e-6)
    np.testing.assert_allclose(ours.reward, steps.reward, rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(ours.state.position, steps.after.position, rtol=1e-6)
    np.testing.assert_array_equal(ours.terminated, steps.terminated)
    assert steps.terminated.any() == (env.name != "halfcheetah")
    assert np.flatnonzero(ours.truncated).tolist() == [399]


def far_along(body, random):
    body.data.qpos[0] = random.uniform(0, 500)


@pytest.mark.slow
def test_the_physics_is_gymnasium_s(task):
    """What differs is float32's rounding, which stiff contacts magnify in the velocities."""
    env, params, twin = task
    steps, advance = record(twin, 1000, far_along), stepper(env, params)
    assert 300 < np.count_nonzero(steps.contacts) < 900
    assert steps.terminated.any() == (env.name != "halfcheetah")
    ours = advance(steps.before, steps.action)
    error, positions = np.abs(ours.obs - steps.obs), params.model.nq - 1
    assert error[:, :positions].max() < 1e-4
    assert error[:, positions:].max() < 1e-2
    assert np.median(error.max(axis=1)) < 5e-5
    np.testing.assert_allclose(ours.reward, steps.reward, atol=1e-3)
    np.testing.assert_array_equal(ours.terminated, steps.terminated)

    # The small state is enough to go on from: row `t` plays steps `t` to `t + 4` on its own.
    same_episode = np.arange(1000) < 996
    for ahead in range(1, 5):
        same_episode &= ~np.roll(steps.terminated, 1 - ahead)
        ours = advance(ours.state, np.roll(steps.action, -ahead, axis=0))
    drift = np.abs(ours.obs - np.roll(steps.obs, -4, axis=0)).max(axis=1)[same_episode]
    assert np.percentile(drift, 99) < 1e-2


def test_the_model_the_spaces_and_the_starts_are_gymnasium_s(task):
    env, params, twin = task
    model = twin.unwrapped.model
    for field in ("body_mass", "geom_friction", "actuator_gear", "jnt_range"):
        np.testing.assert_allclose(getattr(params.model, field), getattr(model, field), rtol=1e-6)
    described = host.twin(env, params) or host.make(env.task.twin)
    assert env.action_spec(params) == described.action_spec
    assert env.observation_space(params).shape == twin.observation_space.shape
    assert params.max_steps_in_episode == twin.spec.max_episode_steps == described.time_limit
    starts = jax.jit(
        lambda key: jax.vmap(env.reset_env, (0, None))(jax.random.split(key, 500), params)
    )
    theirs = np.stack([twin.reset(seed=seed)[0] for seed in range(500)])
    ours = np.asarray(starts(KEY)[0])
    assert stats.ks_2samp(ours, theirs).pvalue.min() > 1e-4
    np.testing.assert_allclose(ours.std(axis=0), theirs.std(axis=0), rtol=0.15)


@needs_extra
def test_reference_returns_hold_only_for_the_usual_task():
    assert host.make("Hopper-v5").reference_returns == (-20.272305, 3234.3)
    assert host.make("HalfCheetah-v5", render_mode="human").reference_returns[1] == 12135.0
    assert host.make("Walker2d-v5", max_episode_steps=1000).reference_returns[1] == 4592.3
    assert host.make("Hopper-v5", max_episode_steps=10).reference_returns is None
    assert host.make("Hopper-v5", healthy_reward=5.0).reference_returns is None


@needs_extra
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="an accelerator collects on MJX")
def test_a_cpu_collects_on_the_twin(tmp_path):
    out, overrides = tmp_path / "a.parquet", {"env.max_steps_in_episode": 5}
    collect(env="hopper", policy="random", steps=20, overrides=overrides, out=out)
    data = load_dataset(DatasetSettings(path=out))
    assert (data.env.name, data.num_episodes) == ("gymnasium:Hopper-v5", 4)
    np.testing.assert_allclose(data.propensity, 1 / 8, rtol=1e-6)


@needs_extra
def test_mujoco_prints_nothing_and_leaves_no_file(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    host.make("HalfCheetah-v5")
    assert capfd.readouterr() == ("", "")
    assert not list(tmp_path.iterdir())


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "mujoco", None)
    monkeypatch.setattr(environment, "_model", environment._model.__wrapped__)
    with pytest.raises(jaxrl.UserError, match=r"hopper needs mujoco.*'\.\[locomotion\]'"):
        jaxrl.make("hopper")
