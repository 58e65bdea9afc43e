import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnax.environments import environment, spaces

from jaxrl.core.actions import Discrete
from jaxrl.core.errors import UserError
from jaxrl.core.transitions import Transitions
from jaxrl.data import hooks
from jaxrl.data.log_writer import DecisionLog
from jaxrl.data.replay import Replay, check_memory, conform
from jaxrl.env import rollout
from jaxrl.env.base import Environment
from jaxrl.policies.actor import Rule, Uniform
from jaxrl.policies.exploration import EpsilonGreedy


@struct.dataclass
class Params(environment.EnvParams):
    max_steps_in_episode: int = 3


class Counter(Environment):
    """It shows the time, and forbids the action `time % 3`."""

    def reset_env(self, key, params):
        return jnp.zeros(1), environment.EnvState(time=0)

    def step_env(self, key, state, action, params):
        time = state.time + 1
        return jnp.float32(time)[None], environment.EnvState(time=time), 1.0, False, {}

    def action_mask(self, state, params):
        return jnp.arange(3) != state.time % 3

    def action_space(self, params=None):
        return spaces.Discrete(3)


ENV, PARAMS, ACTOR = Counter(), Params(), Uniform(Discrete(3))
EXAMPLE = hooks.example_step(ENV, PARAMS, ACTOR)
KEY = jax.random.key(0)


def play(hook, state, steps, key=KEY):
    lanes = rollout.start(ENV, PARAMS, ACTOR, key, 1)
    return hooks.run(ENV, PARAMS, ACTOR, lanes, key, steps, hook, state)[1:]


def numbered(numbers):
    numbers = np.float32(numbers)
    return Transitions(numbers, numbers, numbers, numbers < 0, numbers < 0, numbers)


def count_calls(agent, batches, noise):
    return agent + 1, {"reward": batches.reward.mean()}


def test_the_buffer_wraps_and_samples_only_filled_rows_uniformly():
    @jax.jit
    def fill():
        noise = Replay.noise(KEY, (6000,))
        partly = Replay.empty(numbered([0]), 5).add(numbered([1, 2, 3]))
        full = partly.add(numbered([4, 5, 6, 7]))
        return partly.sample(noise).reward, full

    drawn, full = jax.device_get(fill())
    np.testing.assert_allclose(np.bincount(drawn.astype(int)) / 6000, [0, *[1 / 3] * 3], atol=0.02)
    assert full.rows.reward.tolist() == [6, 7, 3, 4, 5]
    assert (full.size, full.cursor) == (5, 2)


def test_hooks_compose_and_keep_masks_probabilities_and_final_observations(tmp_path):
    @hooks.Hook
    def episodes(count, step, noise):
        return count + step.done.sum(), None

    hook = hooks.together(hooks.store, hooks.log, episodes)
    start = Replay.empty(EXAMPLE, 6), None, 0
    (replay, _, ended), (_, steps, _) = jax.jit(lambda: play(hook, start, 6))()
    rows = jax.device_get(replay.rows)
    assert ended == 2
    assert rows.next_obs.ravel().tolist() == [1, 2, 3, 1, 2, 3]
    assert rows.truncated.tolist() == [False, False, True] * 2
    assert not rows.terminated.any()
    assert rows.mask.argmin(axis=1).tolist() == [0, 1, 2] * 2
    assert rows.next_mask.argmin(axis=1).tolist() == [1, 2, 0] * 2
    np.testing.assert_allclose(np.exp(rows.log_prob), 0.5, rtol=1e-6)

    with DecisionLog(tmp_path / "log.jsonl", Discrete(3)) as log:
        log.write(steps)
    assert (log.rows, log.episodes) == (6, 2)


@pytest.mark.parametrize(
    ("options", "calls"),
    [({}, list(range(3, 16))), ({"frequency": 3, "burn_in": 11}, [12, 15])],
)
def test_training_follows_the_rule(options, calls):
    rule = hooks.TrainingRule(capacity=12, batch_size=4, **options)
    hook = hooks.store_and_train(rule, count_calls)
    state, (trained, metrics) = jax.jit(lambda: play(hook, rule.start(EXAMPLE, 0), 16))()
    assert np.flatnonzero(trained).tolist() == calls
    assert state.agent == len(calls)
    np.testing.assert_array_equal(metrics["reward"], trained)


def test_under_vmap_nothing_is_trained_in_vain_and_the_buffer_is_never_copied():
    ran = []

    def train(agent, batches, noise):
        jax.debug.callback(lambda: ran.append(1))
        return count_calls(agent, batches, noise)

    rule = hooks.TrainingRule(capacity=7919, batch_size=4, frequency=4)
    hook = hooks.store_and_train(rule, train)
    starts = jax.jit(jax.vmap(lambda _: rule.start(EXAMPLE, jnp.int32(0))))(np.arange(2))
    seeds = jax.jit(jax.vmap(lambda state, key: play(hook, state, 16, key)), donate_argnums=0)
    keys = jax.random.split(KEY)
    compiled = seeds.lower(starts, keys).compile()
    assert compiled(starts, keys)[0].agent.tolist() == [3, 3]
    jax.effects_barrier()
    assert len(ran) == 3
    assert not re.findall(r"7919[\],]\S* (?:copy|select)\(", compiled.as_text())


def test_sizes_that_cannot_work_are_refused():
    with pytest.raises(UserError, match=r"burn_in = 11 .* never start"):
        hooks.TrainingRule(capacity=10, batch_size=4, burn_in=11)
    with pytest.raises(UserError, match="frequency = 0"):
        hooks.TrainingRule(capacity=10, batch_size=4, frequency=0)
    with pytest.raises(UserError, match=r"Lower dqn.buffer_size to \d+ or less"):
        check_memory(EXAMPLE, 10**9, 10**4, "dqn.buffer_size")
    with pytest.raises(UserError, match="dataset has none"):
        conform(numbered([1]), EXAMPLE)


def test_epsilon_greedy_reports_the_probability_it_used():
    actor = EpsilonGreedy(Rule(lambda *_: jnp.int32(2)), 0.4, Discrete(3))
    mask = np.tile([True, False, True], (4000, 1))
    _, action, log_prob = jax.device_get(jax.jit(actor.step)(None, np.zeros(4000), mask, KEY))
    np.testing.assert_allclose(np.bincount(action) / 4000, [0.2, 0, 0.8], atol=0.02)
    np.testing.assert_allclose(np.exp(log_prob), np.where(action == 2, 0.8, 0.2), rtol=1e-6)
