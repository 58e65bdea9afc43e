"""Rules to compare a policy with. They act on the observation and the mask alone."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.policies.actor import Rule

from . import observations
from .board import CORNER, JAN_STARTS, NUMBERS
from .lookahead import LEVELS, LONE, gains
from .plays import ACTIONS, GO, SOURCES, by_action

# Values are whole 36ths of a point, the unit of `exposure`, so that ties break alike everywhere.
POINT = 36
# What each of a jan's 12 places is worth while it can be filled: small, big and return jan.
PLACE_VALUES = np.array([POINT // 2, 2 * POINT, 2 * POINT], np.int32)
CORNER_VALUE = 2 * POINT

_IN_JAN = (NUMBERS - JAN_STARTS[:, None]) // 6 == 0
_LEVEL = np.arange(LEVELS)[:, None]
_HIGH, _LOW = np.divmod(np.arange(GO, dtype=np.int32), len(SOURCES))
# Plays are listed by the field of their rear step, and then by the other's.
_REAR_FIRST = np.minimum(_HIGH, _LOW) * len(SOURCES) + np.maximum(_HIGH, _LOW)


def _choose_first(params: Any, obs: jax.Array, mask: jax.Array) -> jax.Array:
    """Go whenever that is allowed, and otherwise play the rearmost checkers."""
    return jnp.where(mask[GO], GO, jnp.argmin(jnp.where(mask[:GO], _REAR_FIRST, GO)))


def checker_values(obs: jax.Array) -> jax.Array:
    """int32 `[4, 24]`: what `greedy` gives for the nth checker on each field."""
    fillable = observations.part(obs, "own_jans")[0] > 0
    place = jnp.where(_IN_JAN & fillable[:, None], PLACE_VALUES[:, None], 0).sum(axis=0)
    place += jnp.where(NUMBERS == CORNER, CORNER_VALUE, 0)
    exposure = observations.part(obs, "exposure") * observations.EXPOSURE_UNIT
    risk = jnp.round(exposure).astype(jnp.int32)
    return jnp.where(_LEVEL < 2, place, 0) - LONE * risk


def _choose_greedily(params: Any, obs: jax.Array, mask: jax.Array) -> jax.Array:
    """Always hold, and make the play that leads to the best board."""
    gain = gains(checker_values(obs), observations.own_counts(obs), observations.dice_of(obs))
    holds = mask & (np.arange(ACTIONS) != GO)
    return jnp.argmax(jnp.where(holds, by_action(gain, gain[0, 0]), jnp.iinfo(jnp.int32).min))


FIRST = Rule(_choose_first)
GREEDY = Rule(_choose_greedily)
