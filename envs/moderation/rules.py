"""The sanction ladder that both environments and live moderation share.

Every function takes one author's ledger and one message; batch with `jax.vmap`.
"""

import enum
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

Scalar = jax.Array | float

# Plain integers, which JAX types weakly, in order of harshness. A sanction is any but the first.
ALLOW, WARN, DELETE, TIMEOUT, BAN = range(5)
ACTIONS = ("allow", "warn", "delete", "timeout", "ban")

SANCTION_ALLOWED_FROM = 0.15
SANCTION_FORCED_FROM = 0.85
CLEAN_BELOW = 0.30
# Each clean message beyond this many in a row forgives one infraction and half a warning.
GRACE_STREAK = 5


class Forgiveness(enum.Enum):
    """What becomes of forgiven offences when the clean streak ends."""

    REVOKED = "they count again"
    LASTING = "they stay forgiven"


class Ledger(NamedTuple):
    """One user's record. `Ledger()` is a newcomer's.

    Fields are float32 scalars, which hold these small counts exactly, so that a ledger is one row
    of a table: `jnp.stack(ledger)` packs it and `Ledger(*row)` unpacks it.
    """

    warns: Scalar = 0.0
    timeouts: Scalar = 0.0
    infractions: Scalar = 0.0
    clean_streak: Scalar = 0.0
    messages: Scalar = 0.0
    score_sum: Scalar = 0.0
    last_action: Scalar = 0.0
    last_score: Scalar = 0.0

    @property
    def forgiven(self) -> jax.Array:
        return jnp.maximum(self.clean_streak - GRACE_STREAK, 0)

    @property
    def effective_infractions(self) -> jax.Array:
        return jnp.maximum(self.infractions - self.forgiven, 0)

    @property
    def effective_warns(self) -> jax.Array:
        return jnp.maximum(self.warns - 0.5 * self.forgiven, 0)


def record(ledger: Ledger, score: jax.Array, action: jax.Array, forgiveness: Forgiveness) -> Ledger:
    """The author's ledger after `action` on their message."""
    chex.assert_rank([score, action], 0)
    clean = (action == ALLOW) & (score < CLEAN_BELOW)
    warns, infractions = ledger.warns, ledger.infractions
    if forgiveness is Forgiveness.LASTING:
        # The streak is about to be lost, so what it earned moves into the stored counts.
        warns = jnp.where(clean, warns, ledger.effective_warns)
        infractions = jnp.where(clean, infractions, ledger.effective_infractions)
    return Ledger(
        warns=warns + (action == WARN),
        timeouts=ledger.timeouts + (action == TIMEOUT),
        infractions=infractions + (action != ALLOW),
        clean_streak=jnp.where(clean, ledger.clean_streak + 1, 0),
        messages=ledger.messages + 1,
        score_sum=ledger.score_sum + score,
        last_action=jnp.asarray(action, jnp.float32),
        last_score=score,
    )


def legal_actions(ledger: Ledger, score: jax.Array) -> jax.Array:
    """bool `[5]`, true where legal. Some action always is."""
    chex.assert_rank(score, 0)
    may_sanction = score >= SANCTION_ALLOWED_FROM
    may_time_out = may_sanction & (ledger.effective_infractions >= 2)
    may_ban = may_sanction & jnp.greater_equal(ledger.timeouts, 1)
    may_allow = score < SANCTION_FORCED_FROM
    return jnp.stack([may_allow, may_sanction, may_sanction, may_time_out, may_ban])


def oracle(ledger: Ledger, score: jax.Array, threshold: Scalar = CLEAN_BELOW) -> jax.Array:
    """The escalation rule's action. After a cool-down it may be a TIMEOUT that is not legal."""
    infractions = ledger.effective_infractions
    mild = jnp.where(score >= 0.80, DELETE, WARN)
    before_a_timeout = jnp.where(infractions >= 2, TIMEOUT, mild)
    after_a_timeout = jnp.where((score >= 0.70) & (ledger.timeouts >= 2), BAN, TIMEOUT)
    repeated = jnp.where(ledger.timeouts == 0, before_a_timeout, after_a_timeout)
    return jnp.where(score < threshold, ALLOW, jnp.where(infractions < 1, WARN, repeated))


def nearest_legal(action: jax.Array, mask: jax.Array) -> jax.Array:
    """The harshest legal action up to `action`, or WARN where ALLOW was asked for in vain."""
    chex.assert_shape(mask, (len(ACTIONS),))
    levels = np.arange(len(ACTIONS), dtype=np.int32)
    harshest = jnp.where(mask & (levels <= action), levels, -1).max()
    return jnp.where(harshest < 0, WARN, harshest)
