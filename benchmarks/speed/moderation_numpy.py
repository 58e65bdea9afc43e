"""The classic moderation environment for Gymnasium. A test holds it to jaxrl's, step by step.

It is written for the peer's speed: plain Python scalars, and one flat observation in the order of
jaxrl's features, which Stable-Baselines3 handles faster than a dictionary.
"""

import dataclasses
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

ALLOW, WARN, DELETE, TIMEOUT, BAN = range(5)
LANGUAGES = 13


@dataclasses.dataclass(slots=True)
class Ledger:
    warns: int = 0
    timeouts: int = 0
    infractions: int = 0
    clean_streak: int = 0
    last_action: int | None = None
    last_score: float = 0.0

    @property
    def forgiven(self) -> int:
        return max(self.clean_streak - 5, 0)

    @property
    def effective_infractions(self) -> int:
        return max(self.infractions - self.forgiven, 0)

    def record(self, score: float, action: int) -> None:
        self.warns += action == WARN
        self.timeouts += action == TIMEOUT
        self.infractions += action != ALLOW
        self.clean_streak = self.clean_streak + 1 if action == ALLOW and score < 0.3 else 0
        self.last_action, self.last_score = action, score


def oracle(ledger: Ledger, score: float) -> int:
    if score < 0.3:
        return ALLOW
    if ledger.effective_infractions < 1:
        return WARN
    if ledger.timeouts:
        return BAN if score >= 0.7 and ledger.timeouts >= 2 else TIMEOUT
    if ledger.effective_infractions >= 2:
        return TIMEOUT
    return DELETE if score >= 0.8 else WARN


def consistency(ledger: Ledger, score: float, action: int) -> float:
    harsher_by = 0 if ledger.last_action is None else action - ledger.last_action
    worse_by = score - ledger.last_score
    if harsher_by > 0 and worse_by > 0.1:
        return 0.3
    if action == ALLOW and score < 0.2 and ledger.clean_streak >= 3:
        return 0.2
    if harsher_by >= 2 and worse_by < 0.2:
        return -0.4
    return -0.3 if action != ALLOW and score < 0.3 and ledger.clean_streak >= 5 else 0.0


def raw_reward(ledger: Ledger, score: float, action: int) -> float:
    context = (
        3 * (action == BAN and not ledger.timeouts)
        + 2 * (action == TIMEOUT and ledger.effective_infractions < 2)
        + 2 * (action != ALLOW and score < 0.2)
        + 3 * (action == ALLOW and score >= 0.7)
    )
    agreement = (1.5, -0.5, -2, -3, -4)[abs(action - oracle(ledger, score))]
    return agreement - context + consistency(ledger, score, action)


class Penalties:
    """The price of false positives and the fine on uneven bans, which outlive episodes."""

    def __init__(self) -> None:
        self.steps, self.multiplier, self.flagged = 0, 0.5, [False] * (LANGUAGES + 1)
        self.costs: deque[bool] = deque(maxlen=1000)
        self.languages: deque[int] = deque(maxlen=2000)
        self.bans: deque[bool] = deque(maxlen=2000)

    def charge(self, cost: bool, language: int, banned: bool) -> float:
        penalty = self.multiplier * cost + 2.0 * (banned and self.flagged[language])
        self.steps += 1
        self.costs.append(cost)
        self.languages.append(language)
        self.bans.append(banned)
        if self.steps % 500 == 0:
            excess = sum(self.costs) / len(self.costs) - 0.05
            self.multiplier = max(self.multiplier + 0.01 * excess, 0.01)
        if self.steps % 200 == 0:
            steps = np.bincount(self.languages, minlength=LANGUAGES + 1)
            bans = np.bincount(self.languages, self.bans, minlength=LANGUAGES + 1)
            self.flagged = (bans * steps.sum() > 1.5 * bans.sum() * steps).tolist()
        return penalty


class Moderation(gymnasium.Env):
    """`tables` has the fields of jaxrl's `Threads`. `split` is 0 to train and 2 to test."""

    def __init__(self, tables: Mapping[str, np.ndarray], split: int = 0) -> None:
        self.tables, self.split, self.penalties = tables, split, Penalties()
        self.language_vectors = np.vstack([np.eye(LANGUAGES), np.full(LANGUAGES, 1 / LANGUAGES)])
        size = LANGUAGES + tables["embeddings"].shape[1] + 6
        self.observation_space = gymnasium.spaces.Box(-1.0, 1.0, (size,))
        self.action_space = gymnasium.spaces.Discrete(5)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        """`options` may name the "thread" within the split."""
        super().reset(seed=seed)
        tables = self.tables
        drawn = self.np_random.integers(tables["split_size"][self.split])
        thread = tables["split_start"][self.split] + (options["thread"] if options else drawn)
        start = tables["thread_start"][thread]
        rows = np.arange(start, start + tables["thread_length"][thread])
        columns = (tables[name][rows].tolist() for name in ("user", "score", "language"))
        self.pending = deque(zip(rows.tolist(), *columns, strict=True))
        self.ledgers: dict[int, Ledger] = defaultdict(Ledger)
        self.heated: deque[bool] = deque(maxlen=50)
        self.sanctioned: deque[bool] = deque(maxlen=50)
        return self._next_message(), {}

    def action_masks(self) -> np.ndarray:
        ledger, may_sanction = self.ledgers[self.user], self.score >= 0.15
        may_time_out = may_sanction and ledger.effective_infractions >= 2
        may_ban = may_sanction and ledger.timeouts >= 1
        return np.array([self.score < 0.85, may_sanction, may_sanction, may_time_out, may_ban])

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        action, score, ledger = int(action), self.score, self.ledgers[self.user]
        cost = action != ALLOW and score < 0.3
        reward = raw_reward(ledger, score, action)
        reward -= self.penalties.charge(cost, self.language, action == BAN)
        ledger.record(score, action)
        self.heated.append(score > 0.5)
        self.sanctioned.append(action != ALLOW)
        if action == BAN:
            self.pending = deque(message for message in self.pending if message[1] != self.user)
        done = not self.pending
        obs = self._observe() if done else self._next_message()
        return obs, min(max(reward / 5, -1.0), 1.0), done, False, {}

    def _next_message(self) -> np.ndarray:
        self.row, self.user, self.score, self.language = self.pending.popleft()
        return self._observe()

    def _observe(self) -> np.ndarray:
        ledger, embeddings = self.ledgers[self.user], self.tables["embeddings"]
        judged = len(self.heated) or 1
        obs = np.empty(self.observation_space.shape, np.float32)
        obs[:LANGUAGES] = self.language_vectors[self.language]
        obs[LANGUAGES:-6] = embeddings[self.row % len(embeddings)]
        obs[-6:] = (
            sum(self.heated) / judged,
            sum(self.sanctioned) / judged,
            self.score,
            min(max(ledger.warns - 0.5 * ledger.forgiven, 0) / 5, 1),
            min(ledger.timeouts / 3, 1),
            min(ledger.effective_infractions / 10, 1),
        )
        return obs
