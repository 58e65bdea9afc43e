"""Each penalty against a plain Python model that keeps every step."""

from collections import deque
from fractions import Fraction

import jax
import numpy as np

from jaxrl_envs.moderation import shaping
from jaxrl_envs.moderation.rules import ALLOW, BAN

# Enough to wrap the 16-bit totals.
STEPS = 70_000


def test_lagrangian_matches_a_plain_model():
    # Quiet for long enough to reach the multiplier's floor, with a costly start and end.
    chance = np.repeat([0.1, 0.0, 0.5], [5_000, 600_000, 5_000])
    costs = np.random.default_rng(0).random(len(chance)) < chance
    multiplier, recent, multipliers = 0.5, deque(maxlen=1000), []
    for step, cost in enumerate(costs.tolist(), 1):
        multipliers.append(multiplier)
        recent.append(cost)
        if step % 500 == 0:
            multiplier = max(0.01, multiplier + 0.01 * (sum(recent) / len(recent) - 0.05))

    _, penalties = jax.lax.scan(shaping.charge_cost, shaping.new_lagrangian(), costs)
    assert min(multipliers) == 0.01
    np.testing.assert_allclose(penalties, multipliers * costs, atol=1e-5)


def test_disparate_impact_matches_a_plain_model():
    rng = np.random.default_rng(0)
    languages = rng.choice(4, STEPS, p=[0.95, 0.03, 0.02, 0])
    banned = rng.random(STEPS) < np.take([0.1, 0.16, 0.12], languages)
    flagged, recent, expected = set(), deque(maxlen=2000), []
    for step, (language, ban) in enumerate(zip(languages.tolist(), banned.tolist(), strict=True)):
        expected.append(2 * (ban and language in flagged))
        recent.append((language, ban))
        if (step + 1) % 200 == 0:
            limit = Fraction(3 * sum(ban for _, ban in recent), 2 * len(recent))
            bans = {name: [ban for of, ban in recent if of == name] for name in range(4)}
            flagged = {name for name, own in bans.items() if sum(own) > limit * len(own)}

    steps = languages[:, None] == np.arange(4), np.where(banned, BAN, ALLOW)
    start = shaping.new_disparate_impact(4)
    _, penalties = jax.lax.scan(lambda state, step: shaping.charge_ban(state, *step), start, steps)
    assert 0 < np.count_nonzero(expected) < banned[languages > 0].sum()
    np.testing.assert_array_equal(penalties, expected)


def test_scaling_divides_by_five_and_clips():
    np.testing.assert_allclose(shaping.scale(np.float32([-9, -2, 1.5, 6])), [-1, -0.4, 0.3, 1])
