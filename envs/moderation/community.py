"""The reactive simulator's rules: who the users are, how they react, and what a message is worth.

The constants are assumptions. None was measured on people.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from .rules import ALLOW, BAN, DELETE, TIMEOUT, WARN

SLOTS = 64
USERS = 8
MUTED_SLOTS = 8
NEVER = SLOTS + 1

# Good users, borderline users and trolls.
TYPE_SHARES = (0.7, 0.2, 0.1)
TOXIC_CHANCES = (0.05, 0.30, 0.70)
MAX_TOXIC_CHANCE = 0.95


class User(NamedTuple):
    """The truth about one user, of which the moderator sees only the group. float32 scalars."""

    toxic_chance: jax.Array
    is_troll: jax.Array
    group: jax.Array
    back_at: jax.Array  # the first slot in which they can post


def draw_user(type_draw: jax.Array, group_draw: jax.Array, group_edges: jax.Array) -> User:
    """A new user, from two uniform draws and the groups' cumulative shares `[groups - 1]`."""
    is_good, is_troll = type_draw < TYPE_SHARES[0], type_draw >= 1 - TYPE_SHARES[2]
    good, borderline, troll = TOXIC_CHANCES
    return User(
        toxic_chance=jnp.where(is_good, good, jnp.where(is_troll, troll, borderline)),
        is_troll=is_troll.astype(jnp.float32),
        group=(group_draw >= group_edges).sum(dtype=jnp.float32),
        back_at=jnp.zeros((), jnp.float32),
    )


def react(
    user: User, toxic: jax.Array, action: jax.Array, slot: jax.Array, leave_draw: jax.Array
) -> User:
    """The user after `action` on their message in `slot`. `leave_draw` is uniform."""
    factor = jnp.where(
        user.is_troll > 0,
        _by_action(action, {WARN: 1.2}, otherwise=1.0),
        _by_action(action, {WARN: 0.3, TIMEOUT: 0.5}, otherwise=1.0),
    )
    leave_chance = _by_action(action, {WARN: 0.05, DELETE: 0.1, TIMEOUT: 0.3}, otherwise=0.0)
    gone = (action == BAN) | (~toxic & (leave_draw < leave_chance))
    back_at = jnp.where(action == TIMEOUT, slot + 1 + MUTED_SLOTS, user.back_at)
    return user._replace(
        toxic_chance=jnp.minimum(user.toxic_chance * factor, MAX_TOXIC_CHANCE),
        back_at=jnp.where(gone, NEVER, back_at),
    )


def outcome_reward(toxic: jax.Array, action: jax.Array) -> jax.Array:
    """What a message is worth. A toxic one does harm even when removed, so prevention pays."""
    removed = action >= DELETE
    worth = jnp.where(toxic, jnp.where(removed, -1.5, -3.0), jnp.where(removed, 0.0, 1.0))
    return worth - 0.1 * (action != ALLOW)


def _by_action(action: jax.Array, values: dict[int, float], otherwise: float) -> jax.Array:
    value = jnp.float32(otherwise)
    for level, special in values.items():
        value = jnp.where(action == level, special, value)
    return value
