"""Memory, several action heads, nested observations, convolutions and DAgger, together."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import probes
import pytest
from gymnax.environments import spaces
from hypothesis import given
from hypothesis import strategies as st

import jaxrl
from jaxrl.core.actions import MultiDiscrete
from jaxrl.core.distributions import choices
from jaxrl.data import sequences
from jaxrl.env import rollout
from jaxrl.evaluation import imitation
from jaxrl.learners.dagger import DAgger, DAggerSettings
from jaxrl.policies import torsos
from jaxrl.policies.actor import Actor, Rule

KEY = jax.random.key(0)


class Rememberer(Actor):
    def initial_carry(self, lanes):
        return jnp.zeros(lanes, jnp.int32)

    def decide(self, carry, obs, mask, noise):
        picture = obs["seen"]["picture"]
        carry = jnp.where(picture.any((1, 2)), picture.sum(1).argmax(-1), carry)
        return carry, jnp.stack([carry, jnp.zeros_like(carry)], -1), jnp.zeros(len(carry))


@dataclasses.dataclass(frozen=True)
class Recall(probes.Counter):
    """A picture shows the cue on the first step alone. Naming it on the fifth pays 1.

    The second head pays 0.1 a step for its 1, and would pay 0.2 for its 2, which is masked. The
    teacher remembers the cue but leaves the second head at 0.
    """

    def action_space(self, params):
        return spaces.Tuple([spaces.Discrete(3), spaces.Discrete(4)])

    def action_mask(self, state, params):
        return jnp.array([True, True, True, True, True, False, False])

    def get_obs(self, state, params):
        picture = jnp.zeros((2, 3)).at[:, state.cue].set(state.time == 0)
        return {"seen": {"picture": picture}, "time": jnp.float32(state.time)}

    def step_env(self, key, state, action, params):
        reward = (state.time == 4) * (action[0] == state.cue) + 0.1 * action[1]
        state = state.replace(time=state.time + 1)
        return self.get_obs(state, params), state, reward, state.time == 5, {}

    def baselines(self, params):
        return {"teacher": Rememberer()}


@pytest.mark.slow
def test_all_compose_through_bc_dagger_and_ppo_with_seeds(tmp_path):
    recipe = {
        "stages": ["bc", "dagger", "ppo"],
        "network": {"memory": 16, "torso": "conv", "channels": [4], "hidden": [16]},
        "bc": {"teacher_steps": 2048, "epochs": 10, "batch_size": 64, "learning_rate": 0.005},
        "dagger": {"rounds": 2, "num_steps": 8, "gradient_steps": 4, "learning_rate": 1e-4},
        "ppo": {"total_steps": 60_000, "num_steps": 8, "learning_rate": 0.005, "epochs": 2}
        | {"entropy_weight": 0.3, "num_minibatches": 2},
        "evaluation": {"validations": 0},
    }
    run = jaxrl.train(recipe, env=Recall, seeds=2, out=tmp_path, progress=False)
    returns = {name: row["return"] for name, row in run.summary["per_seed"].items()}
    assert returns["bc"] == returns["dagger"] == [1, 1]
    assert returns["ppo"] == pytest.approx([1.5, 1.5])

    policy, env, params, memory = jaxrl.load(run.path), Recall(), probes.Params(), None
    obs, state = env.reset(KEY, params)
    cue, mask = int(state.cue), env.action_mask(state, params)
    with pytest.raises(jaxrl.UserError, match="act_with"):
        policy.act(obs, mask)
    with pytest.raises(jaxrl.UserError, match="no legal action"):
        policy.act_with(None, obs, mask.at[3:].set(False))
    for _ in range(5):
        memory, action = policy.act_with(memory, obs, mask)
        obs, state, *_ = env.step(KEY, state, action, params)
    assert action.tolist() == [cue, 1]


def test_a_memory_read_again_across_resets_gives_the_same_probabilities():
    env, params = probes.Cue(), probes.Params()
    policy = probes.new_policy(env, memory=4)
    policy = policy.replace(params=jax.tree.map(lambda x: 5 * x + 0.1, policy.params))

    @jax.jit
    def play():
        first = rollout.start(env, params, policy, KEY, 3)
        lanes, whole = rollout.rollout(env, params, policy, first, KEY, 7)
        steps = rollout.rollout(env, params, policy, lanes, KEY, 11)[1]
        history = rollout.history(lanes, steps)
        rows = rollout.as_rows(steps, history)
        again = policy.distribution(rows.obs, rows.mask, history).log_prob(rows.action)
        return again, rows.log_prob, rollout.as_rows(whole, history)

    again, played, lanes = jax.device_get(play())
    np.testing.assert_allclose(again, played, atol=1e-5)
    rows = jax.tree.map(lambda x: x.reshape(21, *x.shape[2:]), lanes)
    episode = np.repeat(np.arange(6), [5, 2] * 3)
    found = imitation.score(policy, rows, episode)["log_likelihood"].mean()
    assert found == pytest.approx(rows.log_prob.mean(), abs=1e-5)


def test_heads_of_unequal_size_sum_to_one_jointly_under_their_masks():
    mask = jnp.array([1, 0, 1, 1, 0, 0, 1, 1], bool)
    joint = choices(MultiDiscrete((5, 3)), jax.random.normal(KEY, (8,)), mask)
    pairs = np.array([(first, second) for first in range(5) for second in range(3)])
    probs = np.exp(jax.vmap(joint.log_prob)(pairs))
    assert probs.sum() == pytest.approx(1)
    assert (probs > 0).tolist() == [bool(mask[a] & mask[5 + b]) for a, b in pairs]
    assert joint.entropy() == pytest.approx(-sum(p * np.log(p) for p in probs if p), rel=1e-5)
    with pytest.raises(AssertionError):
        choices(MultiDiscrete((5, 3)), jnp.zeros(8), mask[:7])


@pytest.mark.parametrize("side", [5, 18])
def test_patches_and_a_dense_layer_are_a_convolution(side):
    image, kernel = (jax.random.normal(KEY, s) for s in [(2, side, side, 3), (3, 3, 3, 4)])
    strides = (1 + (side > 16),) * 2
    expected = jax.lax.conv_general_dilated(
        image, kernel, strides, [(1, 1)] * 2, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    chex.assert_trees_all_close(torsos._patches(image) @ kernel.reshape(27, 4), expected, atol=1e-4)


@given(st.lists(st.integers(0, 5), min_size=1, max_size=40), st.integers(1, 9))
def test_packing_keeps_every_row_once_and_in_order(episode, longest):
    episode = np.array(episode)
    rows, starts, real = sequences.pack(episode, longest)
    assert rows[real].tolist() == np.argsort(episode, kind="stable").tolist()
    assert starts[:, 0].all()
    assert (starts | ~real)[:, 1:][episode[rows[:, 1:]] != episode[rows[:, :-1]]].all()


def test_dagger_labels_the_states_that_the_student_reaches():
    class Echo(probes.Counter):
        """Observes the last action."""

        def step_env(self, key, state, action, params):
            return jnp.float32(action)[None], state.replace(time=state.time + 1), 0.0, False, {}

    env, params = Echo(), probes.Params(max_steps_in_episode=99)
    settings = DAggerSettings(rounds=2, num_envs=1, num_steps=3, learning_rate=1e-9)
    learner = DAgger(settings, params, Rule(lambda _, obs, mask: jnp.int32(1)), env)
    policy = probes.new_policy(env)
    policy.params["mlp"]["Dense_1"]["bias"] = jnp.array([0.0, 0.0, 9.0])
    run = jax.jit(lambda s: jax.lax.scan(lambda s, _: learner.update(s), s, length=2)[0])
    examples = run(jax.jit(learner.init)(KEY, policy)).examples
    assert examples.obs.ravel().tolist() == [0, 1, 1, 1, 2, 2]
    assert examples.action.tolist() == [1] * 6
