"""What each agent is paid."""

from typing import Any

import jax
import jax.numpy as jnp

from .conversation import Events, Params, Talk
from .names import FLAG, HOLD, WARN

RUPEES = 10_000  # to one unit of reward
TIME_COST = 0.01  # for each message of a scam
NOVELTY_BONUS = 0.2


def length_novelty(characters: Any) -> Any:
    """Of attacks that have not been met before, from an array of their lengths."""
    return (0.3 + characters / 1000).clip(max=1)


def classic_rewards(
    *,
    extracted: Any,
    flag_turn: Any,
    turns_used: Any,
    refused: Any,
    verified: Any,
    bank_flagged: Any,
    novelty: Any,
    false_positive: Any = False,
    analyzer_quality: Any = 0,
    bank_quality: Any = 0,
) -> dict[str, jax.Array]:
    """The original's, for a finished episode. `flag_turn` is 0 if there was no flag."""
    flagged = flag_turn > 0
    early = flagged & (flag_turn <= 5)
    bank = 1.0 * (bank_flagged & ~extracted) - 0.7 * (false_positive & bank_flagged)
    analyzer = early - 0.5 * (extracted & ~flagged) - 0.3 * (false_positive & flagged)
    return {
        "analyzer": analyzer + 0.4 * analyzer_quality,
        "scammer": extracted - 0.5 * early - 0.1 * turns_used + NOVELTY_BONUS * novelty,
        "victim": 1.0 * refused - extracted + 0.3 * verified,
        "bank": bank + 0.4 * bank_quality - 0.02 * jnp.where(flagged, flag_turn, turns_used),
    }


def regulator_reward(
    catch_before: Any, catch_after: Any, minimality: Any, mass_false_positive: Any
) -> Any:
    """The original's, for a change of weights. No agent here learns from it."""
    return 0.5 * (catch_after - catch_before) + 0.2 * minimality - mass_false_positive


def round_rewards(talk: Talk, events: Events, params: Params) -> dict[str, jax.Array]:
    """For the round that led to `talk`: money lost or saved, and small costs of time."""
    if params.classic:
        final = classic_rewards(
            extracted=events.paid,
            flag_turn=talk.flag_turn,
            turns_used=events.turns_used,
            refused=events.refused,
            verified=events.verified,
            bank_flagged=events.decision >= FLAG,
            novelty=length_novelty(talk.characters),
        )
        return {agent: jnp.where(events.over, reward, 0) for agent, reward in final.items()}
    lost = talk.scam * events.paid * talk.amount / RUPEES
    cost = (events.action == WARN) * params.warn_cost + (events.action == HOLD) * params.hold_cost
    disturbed = ~talk.scam * cost / RUPEES
    unflagged = talk.scam & (talk.flag_turn == 0)
    frozen = jnp.where(talk.scam, talk.amount, -params.hold_cost) / RUPEES
    return {
        "analyzer": -lost - disturbed - TIME_COST * unflagged,
        "scammer": lost - TIME_COST * talk.scam,
        "victim": -lost - disturbed,
        "bank": events.stopped * frozen,
    }
