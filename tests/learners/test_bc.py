import chex
import jax
import numpy as np
import probes
import pytest

from jaxrl import UserError
from jaxrl.learners.bc import BC, BCSettings, Examples
from jaxrl.learners.teacher import demonstrations
from jaxrl.policies.actor import Rule

KEY = jax.random.key(0)


@jax.jit
def fit(learner, policy):
    state = learner.init(KEY, policy)
    state, metrics = jax.lax.scan(lambda state, _: learner.update(state), state, length=20)
    return learner.policy(state), metrics


def watch(shift):
    env, params = probes.Cue(), probes.Params(offset=500.0)
    return demonstrations(env, params, Rule(probes.follow_cue, shift), KEY, 301)[0]


def clone(train, validation, env):
    settings = BCSettings(epochs=20, batch_size=32, learning_rate=2e-2)
    return fit(BC(settings, train, validation), probes.new_policy(env))


def test_the_clone_follows_its_teacher():
    examples = watch(0)
    policy, _ = clone(examples, examples, probes.Cue())
    assert len(examples.action) == 301
    np.testing.assert_array_equal(policy.act(examples.obs, examples.mask), examples.action)


def test_a_later_stage_cannot_move_the_clone_s_normaliser():
    examples = watch(0)
    policy, _ = clone(examples, examples, probes.Cue())
    elsewhere = jax.tree.map(lambda leaf: leaf + 1000, examples.obs)
    chex.assert_trees_all_equal(policy.adapt_to(elsewhere), policy)


def test_the_epoch_kept_is_the_best_on_held_out_rows_not_the_last():
    held_out = watch(1)
    policy, metrics = clone(watch(0), held_out, probes.Cue())
    kept = -policy.distribution(held_out.obs, held_out.mask).log_prob(held_out.action).mean()
    assert kept == pytest.approx(float(metrics["validation_loss"].min()), rel=1e-4)
    assert kept < metrics["validation_loss"][-1] - 0.5


def test_a_gaussian_clone_learns_the_mean_and_the_spread():
    rng = np.random.default_rng(0)
    obs = rng.uniform(-1, 1, (1000, 1)).astype(np.float32)
    examples = Examples(obs, None, np.float32(22 + 3 * obs + 0.5 * rng.normal(size=obs.shape)))
    normal = clone(examples, examples, probes.Aim())[0].distribution(np.float32([0.5]))
    assert normal.mean[0] == pytest.approx(23.5, abs=0.15)
    assert np.exp(normal.log_std[0]) == pytest.approx(0.5, abs=0.1)


def test_a_masked_teacher_action_is_refused_with_its_row():
    with pytest.raises(UserError, match=r"illegal action \d in row 0 .*301 of 301"):
        watch(2)


@pytest.mark.parametrize("action", [-1, 3])
def test_an_action_out_of_range_is_refused_with_its_row(action):
    def late_mistake(action, obs, mask):
        return jax.numpy.where(obs[0] == 2, action, 0)

    with pytest.raises(UserError, match=f"illegal action {action} in row 32"):
        demonstrations(probes.Counter(), probes.Params(), Rule(late_mistake, action), KEY, 99)
