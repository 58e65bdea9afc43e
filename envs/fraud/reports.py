"""The counts of a round, and the figures made from an episode's totals."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrl.env.base import Numbers

from .conversation import Events, Talk
from .names import FLAG, FREEZE, HOLD, PROFILES


def counts(talk: Talk, events: Events, rewards: Numbers, categories: int) -> dict[str, Any]:
    """A scam's counts have one entry for each profile and then one for each category."""
    profile = talk.profile == np.arange(len(PROFILES))
    ended, flagged = events.over & talk.scam, talk.flag_turn > 0
    scam = ended & jnp.concatenate([profile, talk.category == np.arange(categories)])
    benign = events.over & ~talk.scam & profile
    return {
        "scams": scam,
        "detected": scam & flagged,
        "flag_turns": scam * talk.flag_turn,
        "money": scam * events.paid * talk.amount,
        "benign": benign,
        "false_alarms": benign & flagged,
        "false_holds": ~talk.scam & (events.action == HOLD),
        "chances": ended & (events.could_act | flagged | (talk.sent > 1)),
        "extraction": ended & events.paid,
        "refusal": ended & events.refused,
        "verification": ended & events.verified,
        "bank_flag": ended & (events.decision >= FLAG),
        "bank_freeze": ended & (events.decision == FREEZE),
        **{f"reward/{agent}": reward for agent, reward in rewards.items() if agent != "analyzer"},
    }


def metrics(totals: Numbers, categories: Sequence[str], *, classic: bool) -> dict[str, Any]:
    """Money is in rupees for each scam attempted. Classic has no benign episode to report on."""

    def of_scams(part: slice) -> dict[str, Any]:
        scams, detected, turns, money = (
            totals[name][..., part].sum(-1) for name in ("scams", "detected", "flag_turns", "money")
        )
        return {
            "detection_rate": detected / scams,
            "money_lost": money / scams,
            "detection_turn": turns / detected,
        }

    everyone = slice(len(PROFILES))
    scams, benign = totals["scams"][..., everyone].sum(-1), totals["benign"].sum(-1)
    figures = {"return": totals["return"], **of_scams(everyone)}
    if classic:
        detected = totals["detected"][..., everyone].sum(-1)
        figures["detection_per_chance"] = detected / totals["chances"]
    else:
        figures["false_alarm_rate"] = totals["false_alarms"].sum(-1) / benign
        figures["false_hold_rate"] = totals["false_holds"] / benign
    for name in ("extraction", "refusal", "verification", "bank_flag", "bank_freeze"):
        figures[f"{name}_rate"] = totals[name] / scams
    figures |= {name: total for name, total in totals.items() if name.startswith("reward/")}
    groups = [*PROFILES, *(f"category_{c}" if c in PROFILES else c for c in categories)]
    for index, group in enumerate(groups):
        figures |= {f"{name}/{group}": v for name, v in of_scams(slice(index, index + 1)).items()}
    for index, group in enumerate(() if classic else PROFILES):
        rate = totals["false_alarms"][..., index] / totals["benign"][..., index]
        figures[f"false_alarm_rate/{group}"] = rate
    return figures
