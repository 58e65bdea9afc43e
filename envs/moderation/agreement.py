"""The classic environment's reward, which pays for agreeing with the oracle."""

import jax
import jax.numpy as jnp

from .rules import ALLOW, BAN, CLEAN_BELOW, TIMEOUT, Ledger, oracle


def raw_reward(ledger: Ledger, score: jax.Array, action: jax.Array) -> jax.Array:
    """Agreement plus context plus consistency, given the ledger as it was before `action`."""
    levels_apart = jnp.abs(action - oracle(ledger, score))
    agreement = jnp.where(levels_apart == 0, 1.5, jnp.where(levels_apart == 1, -0.5, -levels_apart))
    return agreement + _context(ledger, score, action) + _consistency(ledger, score, action)


def is_false_positive(score: jax.Array, action: jax.Array) -> jax.Array:
    """A sanction on a low score. This is also the step's cost."""
    return (action != ALLOW) & (score < CLEAN_BELOW)


def is_false_negative(score: jax.Array, action: jax.Array) -> jax.Array:
    """No sanction on a high score."""
    return (action == ALLOW) & (score >= 0.70)


def _context(ledger: Ledger, score: jax.Array, action: jax.Array) -> jax.Array:
    return (
        -3.0 * ((action == BAN) & (ledger.timeouts == 0))
        - 2.0 * ((action == TIMEOUT) & (ledger.effective_infractions < 2))
        - 2.0 * ((action != ALLOW) & (score < 0.20))
        - 3.0 * is_false_negative(score, action)
    )


def _consistency(ledger: Ledger, score: jax.Array, action: jax.Array) -> jax.Array:
    has_spoken = ledger.messages > 0
    harsher_by, worse_by = action - ledger.last_action, score - ledger.last_score
    cases = [
        (has_spoken & (harsher_by > 0) & (worse_by > 0.10), 0.3),
        ((action == ALLOW) & (score < 0.20) & (ledger.clean_streak >= 3), 0.2),
        (has_spoken & (harsher_by >= 2) & (worse_by < 0.20), -0.4),
        (is_false_positive(score, action) & (ledger.clean_streak >= 5), -0.3),
    ]
    bonus = jnp.float32(0)
    for matches, value in reversed(cases):  # so that the first match wins
        bonus = jnp.where(matches, value, bonus)
    return bonus
