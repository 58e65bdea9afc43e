"""One step of moderation outside an environment, which live use and audits share."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl.policies.actor import Actor

from . import observations, rules
from .base import NO_LANGUAGE, Message, Moderation
from .observations import Observation
from .rules import BAN, TIMEOUT, Ledger


class Standing(NamedTuple):
    """What is remembered for `B` messages, each of a different thread.

    Attributes:
        ledger: `[B, ledger fields]`, the author's.
        heat: `[B, 3, 2]`, the thread's.
        carry: The actor's memory of the thread, or None.
    """

    ledger: Any
    heat: Any
    carry: Any


class Verdict(NamedTuple):
    """`[B, ...]`: a decision and what it was based on.

    Attributes:
        oracle: The escalation rule's choice, given the same ledger.
        silence: For how many slots the author may not post: infinitely many after a BAN.
    """

    obs: Observation
    mask: Any
    action: Any
    propensity: Any
    oracle: Any
    silence: Any


def judge(
    env: Moderation, actor: Actor, standing: Standing, message: Message, noise: Any
) -> tuple[Standing, Verdict]:
    """Observe, mask, act and record as `env` does, for messages `[B]`."""
    ledger = Ledger(*standing.ledger.T)
    obs = jax.vmap(env.observe)(ledger, standing.heat, message)
    mask = jax.vmap(rules.legal_actions)(ledger, message.score)
    carry, action, log_prob = actor.decide(standing.carry, obs, mask, noise)
    record = jax.vmap(functools.partial(rules.record, forgiveness=env.forgiveness))
    after = Standing(
        jnp.stack(record(ledger, message.score, action), axis=1),
        jax.vmap(observations.add_heat)(standing.heat, message.score, action),
        carry,
    )
    silence = jnp.where(action == BAN, jnp.inf, env.muted_slots * (action == TIMEOUT))
    oracle = jax.vmap(rules.oracle)(ledger, message.score)
    return after, Verdict(obs, mask, action, jnp.minimum(jnp.exp(log_prob), 1), oracle, silence)


def idle(env: Moderation, actor: Actor, standing: Standing, slot: jax.Array) -> Any:
    """The actor's memory after an empty slot `[B]` of the reactive environment."""
    nobody = standing._replace(ledger=jnp.zeros_like(standing.ledger))
    nothing = Message(jnp.zeros(len(slot)), jnp.full(len(slot), NO_LANGUAGE), slot)
    return judge(env, actor.greedy(), nobody, nothing, None)[0].carry
