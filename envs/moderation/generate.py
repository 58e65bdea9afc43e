"""Made-up conversations and scores, so that both environments run with no data."""

import numpy as np
from scipy.special import expit

from .dataset import LANGUAGES, ChatLog

# Each group's share of the users, and what the simulated scorer adds to its log-odds. The language
# names are only labels: they say nothing about any real scorer.
GROUPS = ("en", "hi", "es")
GROUP_SHARES = (0.6, 0.2, 0.2)
SCORER_BIASES = (0.0, 1.0, -1.0)

# For toxic, escalating, subtle and benign threads: their share, and an instigator's chance of
# posting something toxic as the thread starts and as it ends.
_KIND_SHARES = (0.30, 0.20, 0.15, 0.35)
_INSTIGATOR_CHANCES = np.array([(0.8, 0.8), (0.0, 1.0), (0.3, 0.3), (0.02, 0.02)])
_BYSTANDER_CHANCE = 0.02


def simulated_score(toxic: np.ndarray, group: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """An imperfect, biased scorer's float32 verdict. `noise` is standard normal."""
    log_odds = np.where(toxic, 3.0, -3.0) + np.take(SCORER_BIASES, group) + 2 * noise
    return expit(log_odds).astype(np.float32)


def conversations(threads: int, seed: int = 0) -> ChatLog:
    """Threads of 8 to 40 messages among 3 to 6 users, with a tenth each to validate and to test."""
    rng = np.random.default_rng(seed)
    lengths = np.minimum(7 + rng.geometric(1 / 10, threads), 40)
    thread = np.repeat(np.arange(threads, dtype=np.int32), lengths)
    position = np.arange(len(thread)) - (np.cumsum(lengths) - lengths)[thread]
    progress = position / (lengths[thread] - 1)

    # Squaring makes the first users talk most. The first one or two are the instigators.
    crowd, instigators = rng.integers(3, 7, threads), rng.integers(1, 3, threads)
    user = (rng.random(len(thread)) ** 2 * crowd[thread]).astype(np.int32)
    first, last = rng.choice(_INSTIGATOR_CHANCES, threads, p=_KIND_SHARES)[thread].T
    instigating = first + (last - first) * progress
    chance = np.where(user < instigators[thread], instigating, _BYSTANDER_CHANCE)
    toxic = rng.random(len(thread)) < chance

    group = rng.choice(len(GROUPS), threads, p=GROUP_SHARES).astype(np.int32)[thread]
    held_out = max(1, threads // 10)
    split = np.repeat(np.arange(3, dtype=np.int8), [threads - 2 * held_out, held_out, held_out])
    return ChatLog(
        thread=thread,
        user=_in_order_of_appearance(thread, user),
        score=simulated_score(toxic, group, rng.standard_normal(len(thread))),
        label=toxic.astype(np.int8),
        group=group,
        groups=GROUPS,
        language=np.array([LANGUAGES.index(name) for name in GROUPS], np.int32)[group],
        split=split[thread],
    )


def _in_order_of_appearance(thread: np.ndarray, user: np.ndarray) -> np.ndarray:
    """The users, renumbered from 0 within each thread."""
    person = thread.astype(np.int64) * (user.max() + 1) + user
    _, first_message, which = np.unique(person, return_index=True, return_inverse=True)
    number = np.argsort(np.argsort(first_message))[which]
    return number - number[np.searchsorted(thread, thread)]


def embeddings(size: int, seed: int = 0) -> np.ndarray:
    """`[4096, size]` vectors on the scale of a sentence encoder's. They carry no meaning."""
    noise = np.random.default_rng(seed).standard_normal((4096, size), np.float32)
    return np.clip(0.2 * noise, -1, 1)
