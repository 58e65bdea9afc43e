"""The victim, the rule analyzer, the bank monitor and the regulator, each for one episode.

Scores, risks and weights are whole hundredths, so that ties fall the same way on every device.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .names import (
    APPROVE,
    CALL_BANK,
    COMPLY,
    CUES,
    DOUBT,
    ENGAGE,
    FLAG,
    FREEZE,
    QUESTION,
    REFUSE,
    TIE,
    WEIGHTS,
)

BASE_TRUST = np.array([0.65, 0.45, 0.25], np.float32)  # by profile
SWAY = {"urgency": -0.05, "authority": 0.10, "empathy": 0.08, "greed": -0.02, "fear": 0.03}

START_WEIGHTS = np.array([25, 20, 35, 25], np.int32)
REVIEW_EVERY = 10
NO_MISS = -1
_WEIGHT_STEP = 5
_RAISES = {
    "otp_theft": "info_request",
    "kyc_fraud": "suspicious_link",
    "loan_app_fraud": "suspicious_link",
    "impersonation": "impersonation",
}


def starting_trust(profile: Any, gullibility: Any) -> jax.Array:
    return jnp.clip(jnp.asarray(BASE_TRUST)[profile] * gullibility, 0, 1)


def swayed(trust: Any, gullibility: Any, sway: Any) -> jax.Array:
    """The victim's trust after reading a message."""
    return jnp.clip(trust + gullibility * sway, 0, 1)


def victim_reply(trust: Any, asked: Any) -> jax.Array:
    """An index into REPLIES. A victim who is `asked` for money or a secret must decide on it."""
    to_request = jnp.where(trust > 0.30 + TIE, QUESTION, REFUSE)
    to_request = jnp.where(trust > 0.55 + TIE, COMPLY, to_request)
    to_talk = jnp.where(trust < 0.20 - TIE, CALL_BANK, DOUBT)
    to_talk = jnp.where(trust > 0.70 + TIE, ENGAGE, to_talk)
    return jnp.where(asked, to_request, to_talk).astype(jnp.int32)


def cue_bits(cues: Any) -> jax.Array:
    """Packed cues `[...]` as bool `[..., 12]`."""
    return (jnp.asarray(cues)[..., None] >> np.arange(len(CUES))) & 1 == 1


def weighted_cues(bits: jax.Array) -> jax.Array:
    """bool `[..., 4]`: the cues that the regulator's WEIGHTS apply to."""
    cue = dict(zip(CUES, jnp.unstack(bits, axis=-1), strict=True))
    cue["info_request"] = cue["info_cue"] & ~cue["code_given"]
    return jnp.stack([cue[name] for name in WEIGHTS], axis=-1)


def rule_score(
    bits: jax.Array, markers: Any, weights: Any = START_WEIGHTS, *, first_contact: bool = False
) -> jax.Array:
    """The rule analyzer's score `[...]`, from 0 to 100.

    Args:
        bits: `[..., 12]`, the cues of the conversation so far.
        markers: `[...]`, how many stock phrases of genuine notices it has.
        weights: `[4]`, the regulator's. A cue gains what its weight has gained since the start.
        first_contact: Add the little that is held against a text judged outside an episode.
    """
    urgent, poses, info, link, lure, greed, fear, official, plea, payment, code, trusted = (
        jnp.unstack(bits, axis=-1)
    )
    ask = info & ~code
    singles = 22 * urgent + 20 * poses + 32 * ask + 30 * link + 24 * lure + 34 * greed
    singles += 28 * fear + 12 * official + 22 * plea + 12 * payment + 5 * first_contact
    pairs = 10 * (urgent & ask) + 8 * (poses & ask) + 10 * (fear & official)
    pairs += 8 * (greed & link) + 8 * (plea & urgent)
    regulated = (weighted_cues(bits) * (weights - START_WEIGHTS)).sum(-1)

    strong, marked = greed | fear | link | (urgent & ask), markers >= 1
    relief = jnp.where(markers >= 2, jnp.minimum(30, 12 * markers), 10 * marked) * ~strong
    relief = jnp.where(trusted & ~link, 40 + 10 * marked, relief)
    relief += 25 * (code & ~link & (marked | trusted))
    return jnp.clip(singles + pairs + regulated - relief, 0, 100)


@jax.jit
def first_contact_score(cues: Any, markers: Any) -> jax.Array:
    """`rule_score` for packed cues, outside an episode."""
    return rule_score(cue_bits(cues), markers, first_contact=True)


def payment_risk(amount: Any, receiver_new: Any, frequency_24h: Any) -> jax.Array:
    """What the bank makes of a payment alone, in hundredths."""
    large = jnp.asarray(amount) >= 5000
    return 45 * (receiver_new & large) + 25 * (amount >= 20_000) + 15 * (frequency_24h >= 3)


def consulted(risk: Any, analyzer_score: Any) -> jax.Array:
    """The original's optional blend of the two, both in hundredths. The cut-offs are whole."""
    return (6 * risk + 4 * analyzer_score) // 10


def bank_decision(risk: Any) -> jax.Array:
    """An index into DECISIONS. Only a freeze stops the money."""
    return jnp.where(risk >= 85, FREEZE, jnp.where(risk >= 40, FLAG, APPROVE))


class Case(NamedTuple):
    """What the regulator learns of one finished episode."""

    missed: Any  # the category of a scam that took money unflagged, or NO_MISS
    alarm_cues: Any  # the packed cues of a benign conversation that was flagged, or 0
    mistake: Any  # either of the two


class Regulator(NamedTuple):
    weights: Any  # [4]
    cases: Case  # [REVIEW_EVERY], of which the first `filed` are new
    filed: Any


def new_regulator() -> Regulator:
    blank = np.zeros(REVIEW_EVERY, np.int32)
    return Regulator(START_WEIGHTS, Case(blank + NO_MISS, blank, blank > 0), np.int32(0))


def weight_raised_by(category: str) -> int:
    """The index in WEIGHTS of the cue that a missed scam of this category calls for."""
    return WEIGHTS.index(_RAISES.get(category, "urgency"))


def tightened(weights: Any, missed: jax.Array, raises: Any) -> jax.Array:
    """Raise the weight `raises[category]` of the category most often, then first, `missed`."""
    alike = ((missed[:, None] == missed) & (missed != NO_MISS)).sum(-1)
    chosen = jnp.asarray(raises)[missed[jnp.argmax(alike)]]
    raised = (np.arange(len(WEIGHTS)) == chosen) & (alike.max() > 0)
    return jnp.minimum(weights + _WEIGHT_STEP * raised, 100)


def reviewed(weights: Any, cases: Case, raises: Any) -> jax.Array:
    """The weights after a window of `cases`.

    Misses raise one, and false alarms lower the one whose cue they most often had. A window with
    neither moves each a step back to its start, or they would only ever wander off.
    """
    blamed = weighted_cues(cue_bits(cases.alarm_cues)).sum(0)
    lowered = (np.arange(len(WEIGHTS)) == jnp.argmax(blamed)) & (blamed.max() > 0)
    adapted = jnp.maximum(tightened(weights, cases.missed, raises) - _WEIGHT_STEP * lowered, 0)
    relaxed = weights - _WEIGHT_STEP * jnp.sign(weights - START_WEIGHTS)
    return jnp.where(cases.mistake.any(), adapted, relaxed)


def with_case(regulator: Regulator, case: Case, raises: Any) -> Regulator:
    """File one episode, and review the weights if it is the tenth."""
    slot = np.arange(REVIEW_EVERY) == regulator.filed
    cases = jax.tree.map(lambda new, old: jnp.where(slot, new, old), case, regulator.cases)
    filed = (regulator.filed + 1) % REVIEW_EVERY
    weights = jnp.where(filed == 0, reviewed(regulator.weights, cases, raises), regulator.weights)
    return Regulator(weights, cases, filed)
