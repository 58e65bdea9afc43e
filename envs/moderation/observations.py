"""What a moderator sees of one message, the same in training, evaluation and live use."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments import spaces

from .rules import ALLOW, BAN, Ledger, Scalar

Observation = dict[str, jax.Array]

# Heat is three histories of the last 50 messages, one bit a message: whether there was one, whether
# it scored above 0.5, and whether it was sanctioned. Each history fills two words of 25 bits.
_WORD_BITS = 25
NO_HEAT = np.zeros((3, 2), np.uint32)

# The counts at which the three numbers of "user_history" reach 1.
_FULL_WARNS, _FULL_TIMEOUTS, _FULL_INFRACTIONS = 5, 3, 10
_FULL_MESSAGES, _FULL_STREAK = 20, 10


def add_heat(heat: jax.Array, score: jax.Array, action: jax.Array) -> jax.Array:
    """The heat `[3, 2]` after one more judged message."""
    newest = jnp.stack([jnp.bool_(True), score > 0.5, action != ALLOW]).astype(jnp.uint32)
    incoming = jnp.stack([newest, heat[:, 0] >> (_WORD_BITS - 1)], axis=1)
    return ((heat << 1) | incoming) & (2**_WORD_BITS - 1)


def heat_shares(heat: jax.Array) -> jax.Array:
    """`[2]`: the shares of recent messages that scored above 0.5 and that were sanctioned."""
    bits = jax.lax.population_count(heat)
    counts = (bits[:, 0] + bits[:, 1]).astype(jnp.float32)
    return counts[1:] / jnp.maximum(counts[0], 1)


def classic_observation(
    ledger: Ledger, score: jax.Array, heat: jax.Array, language: jax.Array
) -> Observation:
    """The score, the author's sanctions, the heat and `language`, a float32 vector."""
    history = [
        ledger.effective_warns / _FULL_WARNS,
        ledger.timeouts / _FULL_TIMEOUTS,
        ledger.effective_infractions / _FULL_INFRACTIONS,
    ]
    return {
        "toxicity_score": jnp.reshape(score, 1),
        "user_history": jnp.minimum(jnp.stack(history), 1),
        "server_heat": heat_shares(heat),
        "language_id": language,
    }


def reactive_observation(
    ledger: Ledger, score: jax.Array, heat: jax.Array, language: jax.Array, elapsed: Scalar
) -> Observation:
    """The classic observation, the rest of the ledger, and the share of the episode gone by."""
    conduct = [
        ledger.score_sum / jnp.maximum(ledger.messages, 1),
        ledger.messages / _FULL_MESSAGES,
        ledger.clean_streak / _FULL_STREAK,
        ledger.last_action / BAN,
        ledger.last_score,
    ]
    return {
        **classic_observation(ledger, score, heat, language),
        "user_conduct": jnp.minimum(jnp.stack(conduct), 1),
        "elapsed": jnp.reshape(elapsed, 1),
    }


def language_vector(language: jax.Array, known: int) -> jax.Array:
    """`[known]`: one-hot, or spread evenly where `language` is `known`, which means any other."""
    return jnp.where(language == known, 1 / known, jax.nn.one_hot(language, known))


def read_ledger(obs: Mapping[str, jax.Array]) -> Ledger:
    """As much of the author's ledger as the oracle needs, recovered from an observation."""
    _, timeouts, infractions = obs["user_history"]
    return Ledger(
        timeouts=jnp.round(timeouts * _FULL_TIMEOUTS),
        infractions=jnp.round(infractions * _FULL_INFRACTIONS),
    )


def unit_boxes(languages: int, **more: int) -> dict[str, spaces.Space]:
    """The spaces of `classic_observation`, and of `more` keys with the given sizes."""
    sizes = {"toxicity_score": 1, "user_history": 3, "server_heat": 2, "language_id": languages}
    return {name: spaces.Box(0.0, 1.0, (size,)) for name, size in {**sizes, **more}.items()}
