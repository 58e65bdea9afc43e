import jax
import numpy as np
import probes
import pytest

from jaxrl import UserError
from jaxrl.core.actions import Discrete
from jaxrl.env import episodes, rollout, tally
from jaxrl.policies.actor import Rule, Uniform

KEY, RANDOM = jax.random.key(0), Uniform(Discrete(3))


def roll(env, params, actor=RANDOM, steps=12):
    def run():
        lanes = rollout.start(env, params, actor, KEY, 2)
        return rollout.rollout(env, params, actor, lanes, KEY, steps)

    return jax.device_get(jax.jit(run)())


@pytest.mark.parametrize("small_reset", [0, rollout.SMALL_RESET])
def test_the_successor_at_a_time_limit_is_the_true_one(small_reset, monkeypatch):
    monkeypatch.setattr(rollout, "SMALL_RESET", small_reset)
    lanes, steps = roll(probes.Counter(), probes.Params())
    time = np.arange(12) % 5
    np.testing.assert_array_equal(steps.obs[:, 0, 0], time)
    np.testing.assert_array_equal(steps.next_obs[:, 0, 0], time + 1)
    np.testing.assert_array_equal(steps.truncated[:, 0], time == 4)
    assert not steps.terminated.any()
    assert lanes.state.lifetime.tolist() == [12, 12]


def test_step_keeps_the_final_mask_and_what_outlives_a_reset():
    env, params = probes.Cue(), probes.Params(max_steps_in_episode=1)
    _, state = env.reset(KEY, params)
    _, state, _, terminated, truncated, info = env.step(KEY, state, 0, params)
    assert (state.time, state.lifetime, terminated, truncated) == (0, 1, False, True)
    assert info["final_mask"].argmin() == (info["final_observation"]["cue"].argmax() + 2) % 3


def test_masks_and_true_propensities_travel_with_the_observations():
    _, steps = roll(probes.Cue(), probes.Params(), steps=100)
    for obs, mask in ((steps.obs, steps.mask), (steps.next_obs, steps.next_mask)):
        np.testing.assert_array_equal(mask.argmin(-1), (obs["cue"].argmax(-1) + 2) % 3)
    assert not steps.counts["cheat"].any()
    np.testing.assert_allclose(steps.log_prob, np.log(0.5), rtol=1e-6)


def test_the_environment_gets_the_clipped_action_and_the_record_the_raw_one():
    _, steps = roll(probes.Aim(), probes.Params(), Rule(lambda *_: jax.numpy.array([99.0])))
    assert (steps.action == 99).all() and (steps.counts["action"] == 30).all()


def test_a_tally_joins_episodes_across_rollouts():
    env, params = probes.Counter(), probes.Params(reward_scale=2.0)
    steps, running = roll(env, params)[1], tally.empty(env, params, 2)
    seen = []
    for part in (slice(0, 4), slice(4, 8), slice(8, 12)):
        running, ended = jax.jit(tally.add)(running, jax.tree.map(lambda x, p=part: x[p], steps))
        seen.append((ended["episodes"], ended["episode_totals"]["return"]))
    assert seen == [(0, 0), (2, 20), (2, 20)]
    assert running["length"].tolist() == [2, 2]


def test_episodes_are_finished_and_do_not_depend_on_how_many_are_played():
    env, params = probes.Cue(), probes.Params(ends_at=3)
    few, many = (episodes.play(env, params, RANDOM, KEY, count) for count in (5, 300))
    assert many["length"].tolist() == [3] * 300
    np.testing.assert_array_equal(few["return"], many["return"][:5])
    assert many["return"][256:].tolist() != many["return"][:44].tolist()


def test_an_empty_mask_is_reported_unless_the_episode_is_over():
    env = probes.Cue()
    episodes.play(env, probes.Params(ends_at=3, stuck_from=3), RANDOM, KEY, 5)
    with pytest.raises(UserError, match="no legal action in 5 of 5"):
        episodes.play(env, probes.Params(ends_at=3, stuck_from=2), RANDOM, KEY, 5)
