import functools

import chex
import gymnax
import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxrl
from jaxrl.env import registry, rollout
from jaxrl.policies.actor import Uniform

GYMNAX = [name for name in registry.gymnax_names() if not name.startswith("Probe")]
# MJX takes too long to compile for these tests, and has its own.
OURS = [name for name, entry in registry.registered().items() if "locomotion" not in entry.module]
QUICK = ["moderation", "moderation-classic", "CartPole-v1"]


def random_play(env, actor, steps):
    def play(params, key):
        lanes = rollout.start(env, params, actor, key, 4)
        return lanes, *rollout.rollout(env, params, actor, lanes, key, steps)

    return play


class TestEveryEnvironment(chex.TestCase):
    @chex.variants(with_jit=True, with_device=True)
    def test_random_play_keeps_the_contract(self):
        self.check_each(QUICK)

    @chex.variants(with_jit=True)
    @pytest.mark.slow
    def test_random_play_keeps_it_in_the_others_too(self):
        self.check_each([name for name in OURS if name not in QUICK])

    def check_each(self, names):
        for name in names:
            with self.subTest(name):
                env, params = jaxrl.make(name)
                if params.max_steps_in_episode > 80:
                    params = params.replace(max_steps_in_episode=50)
                self.check_contract(env, params)

    def check_contract(self, env, params):
        play = self.variant(compiled_play(env, Uniform(env.action_spec(params))))

        @settings(max_examples=5)
        @given(st.integers(0, 2**31 - 1))
        def check(seed):
            key = jax.random.key(seed)
            first, last, steps = jax.device_get(play(params, key))
            chex.assert_trees_all_equal(steps, jax.device_get(play(params, key))[2])
            chex.assert_trees_all_equal_shapes_and_dtypes(first, last)
            chex.assert_tree_all_finite(steps)
            assert steps.done.any()
            going_on = ~steps.done[:-1]
            for obs, successor in zip(
                *map(jax.tree.leaves, (steps.obs, steps.next_obs)), strict=True
            ):
                np.testing.assert_allclose(obs[1:][going_on], successor[:-1][going_on], atol=1e-6)
            if steps.mask is not None:
                assert np.take_along_axis(steps.mask, steps.action[..., None], -1).all()

        check()


@functools.cache
def compiled_play(env, actor):
    return jax.jit(random_play(env, actor, 80))


@pytest.mark.parametrize("name", GYMNAX)
def test_every_gymnax_environment_can_be_scanned(name):
    env, params = jaxrl.make(name)
    play = random_play(env, Uniform(env.action_spec(params)), 3)
    first, last, steps = jax.eval_shape(play, params, jax.random.key(0))
    chex.assert_trees_all_equal_shapes_and_dtypes(first, last)
    assert (steps.reward.shape, steps.reward.dtype) == ((3, 4), np.float32)


def test_an_adapted_environment_steps_as_gymnax_s_own():
    key, results = jax.random.key(1), []
    for env, params in (jaxrl.make("CartPole-v1"), gymnax.make("CartPole-v1")):
        params = params.replace(max_steps_in_episode=1)
        results.append(env.step(key, env.reset(key, params)[1], 1, params))
    chex.assert_trees_all_close(*results)


def test_options_reach_the_params_and_the_environment_is_reused():
    env, params = jaxrl.make("CartPole-v1", gravity=3)
    assert params.gravity == 3.0
    assert env is jaxrl.make("CartPole-v1")[0]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("cartpole-v1", {}, "Did you mean 'CartPole-v1'"),
        ("CartPole-v1", {"gravty": 1}, "Did you mean 'env.gravity'"),
        ("CartPole-v1", {"max_steps_in_episode": 0}, "env.max_steps_in_episode"),
        ("moderation", {"wrongful_limit": 2}, "'env.wrongful_limit' cannot be 2"),
        ("MNISTBandit-bsuite", {}, "downloads"),
        ("Hopper-v5", {}, "cannot be compiled for training"),
        ("Hoper-v5", {}, "Did you mean 'Hopper-v5'"),
        ("zzz", {}, "moderation.*gymnasium:NAME"),
    ],
)
def test_mistakes_are_named(name, options, message):
    with pytest.raises(jaxrl.UserError, match=message):
        jaxrl.make(name, **options)


def test_gymnasium_gets_the_prefixed_names_and_those_that_nobody_else_knows():
    kinds = {
        "hopper": "jax",
        "CartPole-v1": "jax",
        "gymnasium:CartPole-v1": "host",
        "Hopper-v5": "host",
    }
    assert {name: registry.kind(name) for name in kinds} == kinds
