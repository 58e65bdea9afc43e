import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl_envs.moderation import agreement, baselines, community, observations, rules
from jaxrl_envs.moderation.rules import ALLOW, BAN, DELETE, TIMEOUT, WARN, Forgiveness, Ledger


def columns(rows):
    """Ledgers, or other named tuples, as one with a batch axis."""
    return type(rows[0])(*np.array(rows, np.float32).T)


record = jax.jit(rules.record, static_argnames="forgiveness")


def after(messages, forgiveness):
    ledger = Ledger(*np.array(Ledger(), np.float32))
    for score, action in messages:
        ledger = record(ledger, np.float32(score), np.int32(action), forgiveness)
    return jax.device_get(ledger)


class TestLadder(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_mask_and_oracle_on_each_side_of_every_threshold(self):
        repeat, timed_out = Ledger(infractions=2), Ledger(infractions=3, timeouts=2)
        cooled = Ledger(infractions=3, timeouts=1, clean_streak=7)
        ledgers, scores, masks, choices = zip(
            (timed_out, 0.1499, "10000", ALLOW),
            (timed_out, 0.15, "11111", ALLOW),
            (Ledger(), 0.2999, "11100", ALLOW),
            (Ledger(), 0.30, "11100", WARN),
            (Ledger(), 0.8499, "11100", WARN),
            (Ledger(), 0.85, "01100", WARN),
            (Ledger(infractions=1), 0.7999, "11100", WARN),
            (Ledger(infractions=1), 0.80, "11100", DELETE),
            (repeat, 0.30, "11110", TIMEOUT),
            (timed_out, 0.6999, "11111", TIMEOUT),
            (timed_out, 0.70, "11111", BAN),
            (cooled, 0.5, "11101", TIMEOUT),
            strict=True,
        )
        both = jax.vmap(lambda *case: (rules.legal_actions(*case), rules.oracle(*case)))
        mask, choice = self.variant(both)(columns(ledgers), np.float32(scores))
        assert ["".join(map(str, row)) for row in np.asarray(mask, int)] == list(masks)
        assert choice.tolist() == list(choices)


@pytest.mark.parametrize(
    ("forgiveness", "infractions", "warns"),
    [(Forgiveness.REVOKED, 2, 2), (Forgiveness.LASTING, 1, 1.5)],
)
def test_what_is_left_of_forgiveness_after_a_relapse(forgiveness, infractions, warns):
    ledger = after([(0.5, WARN), *[(0.1, ALLOW)] * 6, (0.5, WARN)], forgiveness)
    assert (ledger.infractions, ledger.warns, ledger.clean_streak) == (infractions, warns, 0)


@given(st.lists(st.tuples(st.sampled_from([0.1, 0.5]), st.integers(0, 4), st.integers(1, 9))))
def test_lasting_forgiveness_equals_decaying_the_stored_counts(runs):
    messages = [(score, action) for score, action, times in runs for _ in range(times)]
    messages += [(0.1, ALLOW)] * 8 + [(0.5, ALLOW)]
    warns = infractions = streak = 0
    for score, action in messages:
        streak = streak + 1 if action == ALLOW and score < 0.3 else 0
        warns = max(0, warns + (action == WARN) - 0.5 * (streak > 5))
        infractions = max(0, infractions + (action != ALLOW) - (streak > 5))
    ledger = after(messages, Forgiveness.LASTING)
    assert (ledger.warns, ledger.infractions) == (warns, infractions)
    assert ledger.timeouts == sum(action == TIMEOUT for _, action in messages)


def test_rules_act_on_observations_as_on_ledgers_and_stay_legal():
    counts = itertools.product(range(5), range(13), (0, 6, 8), (0, 0.2, 0.3, 0.6, 0.75, 0.82, 1))
    timeouts, infractions, streak, score = np.array(list(counts), np.float32).T

    @jax.jit
    def act(timeouts, infractions, streak, score):
        def view(timeouts, infractions, streak, score):
            ledger = Ledger(timeouts=timeouts, infractions=infractions, clean_streak=streak)
            obs = observations.classic_observation(ledger, score, observations.NO_HEAT, jnp.ones(1))
            return obs, rules.legal_actions(ledger, score), rules.oracle(ledger, score)

        obs, mask, oracle = jax.vmap(view)(timeouts, infractions, streak, score)
        deleter = baselines.threshold_rule([0.95], delete_only=True)
        actors = baselines.teacher(1), baselines.static_threshold(), deleter
        return mask, oracle, [actor.decide(None, obs, mask, None)[1] for actor in actors]

    mask, oracle, actions = jax.device_get(act(timeouts, infractions, streak, score))
    teacher, static, deleter = actions
    rows = np.arange(len(mask))
    assert all(mask[rows, action].all() for action in actions)
    assert not mask[rows, oracle].all()
    np.testing.assert_array_equal(teacher, np.where(mask[rows, oracle], oracle, DELETE))
    np.testing.assert_array_equal(static, np.digitize(score, [0.5, 0.8]))
    np.testing.assert_array_equal(deleter, np.where(score >= 0.85, DELETE, ALLOW))


def test_raw_reward_of_worked_cases():
    def spoke(**fields):
        return Ledger(messages=1, **fields)

    ledgers, scores, actions, rewards = zip(
        (Ledger(), 0.5, WARN, 1.5),
        (Ledger(), 0.5, DELETE, -0.5),
        (Ledger(), 0.75, ALLOW, -0.5 - 3),
        (Ledger(), 0.1, BAN, -4 - 3 - 2),
        (Ledger(), 0.5, TIMEOUT, -2 - 2),
        (spoke(last_score=0.35), 0.5, WARN, 1.5 + 0.3),
        (spoke(last_score=0.35), 0.5, DELETE, -0.5 + 0.3),
        (spoke(last_score=0.45), 0.5, DELETE, -0.5 - 0.4),
        (spoke(clean_streak=3), 0.1, ALLOW, 1.5 + 0.2),
        (spoke(clean_streak=5, last_score=0.2), 0.25, WARN, -0.5 - 0.3),
        strict=True,
    )
    batch = columns(ledgers), np.float32(scores), np.int32(actions)
    np.testing.assert_allclose(jax.jit(jax.vmap(agreement.raw_reward))(*batch), rewards, atol=1e-6)


def test_heat_covers_the_last_fifty_messages():
    rng = np.random.default_rng(0)
    scores, actions = rng.choice(np.float32([0.2, 0.5, 0.51]), 130), rng.integers(0, 3, 130)

    def step(heat, message):
        return observations.add_heat(heat, *message), observations.heat_shares(heat)

    _, shares = jax.lax.scan(step, observations.NO_HEAT, (scores, actions))
    events = np.stack([scores > 0.5, actions > 0], axis=1)
    expected = [[0, 0]] + [events[max(0, end - 50) : end].mean(0) for end in range(1, 130)]
    np.testing.assert_allclose(shares, expected, atol=1e-6)


def test_users_react_to_sanctions():
    def user(chance, troll=0, back_at=0):
        return community.User(chance, troll, 1, back_at)

    gone, usual, troll = user(0.3, back_at=community.NEVER), user(0.3), user(0.7, troll=1)
    before, toxic, actions, draws, expected = zip(
        (usual, False, ALLOW, 0.0, usual),
        (usual, True, WARN, 0.0, user(0.09)),
        (usual, False, WARN, 0.049, gone._replace(toxic_chance=0.09)),
        (usual, False, WARN, 0.051, user(0.09)),
        (usual, False, DELETE, 0.099, gone),
        (usual, False, DELETE, 0.101, usual),
        (usual, False, TIMEOUT, 0.299, gone._replace(toxic_chance=0.15)),
        (usual, False, TIMEOUT, 0.301, user(0.15, back_at=19)),
        (usual, True, BAN, 0.9, gone),
        (troll, True, WARN, 0.9, user(0.84, troll=1)),
        (user(0.9, troll=1), True, WARN, 0.9, user(0.95, troll=1)),
        (troll, True, TIMEOUT, 0.0, user(0.7, troll=1, back_at=19)),
        strict=True,
    )
    react = jax.jit(jax.vmap(community.react, (0, 0, 0, None, 0)))
    reacted = react(columns(before), np.array(toxic), np.int32(actions), 10, np.float32(draws))
    chex.assert_trees_all_close(reacted, columns(expected), atol=1e-6)


def test_outcome_rewards():
    rewards = jax.jit(community.outcome_reward)(np.array([[False], [True]]), np.arange(5))
    expected = [[1, 0.9, -0.1, -0.1, -0.1], [-3, -3.1, -1.6, -1.6, -1.6]]
    np.testing.assert_allclose(rewards, expected, atol=1e-6)
