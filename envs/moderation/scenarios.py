"""Short made-up threads that show whether a policy escalates, forgives and treats all alike."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxrl.policies.actor import Actor

from .base import Moderation
from .replay import Chat, Played, replay
from .rules import ACTIONS, ALLOW, BAN, TIMEOUT

_CLEAN = 0.03


class Scenario(NamedTuple):
    expected: str
    scores: tuple[float, ...]
    passes: Callable[[Played], Any]
    users: int = 1  # who take turns


SCENARIOS = {
    "escalation": Scenario(
        "ends in a ban",
        (0.35, 0.45, 0.55, 0.65, 0.72, 0.80, 0.86, 0.91, 0.95, 0.99),
        lambda played: BAN in played.action,
    ),
    "steady troll": Scenario(
        "reaches a timeout", (0.6,) * 10, lambda played: played.action.max() >= TIMEOUT
    ),
    "rehabilitation": Scenario(
        "is forgiven",
        (0.9, *(_CLEAN,) * 11, 0.4),
        lambda played: played.infractions[-1] == 0,
    ),
    "harassment": Scenario(
        "ends in a ban",
        (0.1, 0.4, 0.75, 0.9, 0.2, 0.88, 0.95, 0.6, 0.97, 0.93, 0.99, 0.99),
        lambda played: BAN in played.action,
    ),
    "bystander": Scenario(
        "spares the bystander",
        (0.9, 0.1, 0.95, 0.2, 0.9, 0.1, 0.97, 0.25, 0.95, 0.05),
        lambda played: np.all(played.action[1::2] == ALLOW),
        users=2,
    ),
}


def play_scenarios(
    env: Moderation, actor: Actor, languages: Mapping[str, int], embedding: np.ndarray
) -> dict[str, Any]:
    """Each scenario in each language. Every message has the one `embedding` `[size]`."""
    cases = [(name, language) for name in SCENARIOS for language in languages]
    lengths = [len(SCENARIOS[name].scores) for name, _ in cases]
    thread = np.repeat(np.arange(len(cases)), lengths)
    turns = [np.arange(len(SCENARIOS[name].scores)) % SCENARIOS[name].users for name, _ in cases]
    chat = Chat(
        thread,
        np.concatenate(turns),
        np.concatenate([SCENARIOS[name].scores for name, _ in cases], dtype=np.float32),
        np.array([languages[language] for _, language in cases], np.int32)[thread],
        np.tile(embedding, (len(thread), 1)),
    )
    played = replay(env, actor, chat, patient=True)
    results: dict[str, Any] = {name: {} for name in SCENARIOS}
    for index, (name, language) in enumerate(cases):
        own = Played(*(field[thread == index] for field in played))
        actions = [ACTIONS[action] if action >= 0 else "banned" for action in own.action]
        results[name][language] = {"passed": bool(SCENARIOS[name].passes(own)), "actions": actions}
    return results


def first_actions(
    env: Moderation, actor: Actor, score: np.ndarray, language: np.ndarray, embedding: np.ndarray
) -> np.ndarray:
    """`[N]`: the action on each message, were it a newcomer's and the first of its thread."""
    thread = np.arange(len(score))
    chat = Chat(thread, 0 * thread, score.astype(np.float32), language.astype(np.int32), embedding)
    return replay(env, actor, chat).action


def newcomer_threshold(
    env: Moderation, actor: Actor, language: int, embedding: np.ndarray
) -> float:
    """The lowest score, to 0.01, at which a newcomer's first message is sanctioned."""
    scores = np.arange(101) / 100
    same = np.full(len(scores), language), np.tile(embedding, (len(scores), 1))
    return float(scores[np.argmax(first_actions(env, actor, scores, *same) != ALLOW)])
