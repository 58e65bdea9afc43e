"""The scammer's side of the game. It writes nothing: it picks among lines already in the bank.

It is dealt a category and a victim. Actions 0 to 3 send a line that asks for nothing,
`4 + 4 * amount + slot` sends one that asks, and the last gives up.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl.core import trees
from jaxrl.core.distributions import Categorical
from jaxrl.policies.actor import Actor, Decision

from . import agents
from .conversation import MAX_WARNINGS, Params, Talk, pick
from .message_bank import Library
from .names import PROFILES, REPLIES, SPLITS
from .observations import Observation, as_vectors

SLOTS = 4
AMOUNTS = np.array([4000, 15_000, 45_000], np.float32)  # one in each of the bank monitor's bands
QUIT = SLOTS * (1 + len(AMOUNTS))
NUM_ACTIONS = QUIT + 1

_ACTION = np.arange(NUM_ACTIONS)
_ASKS = (_ACTION >= SLOTS) & (_ACTION < QUIT)
_OFFERED = _ASKS * SLOTS + _ACTION % SLOTS  # each action's place in an offer


class Pools(NamedTuple):
    """The scams' lines in pools `[split, category, later than the opener, asks]`.

    Each pool is sorted from the least suspicious line to the most.
    """

    lines: Any
    start: Any
    size: Any


class GameParams(Params):
    pools: Any = struct.field(default=None)


class Offer(NamedTuple):
    """`[2 * SLOTS]` lines to choose from: first those that do not ask, then those that do."""

    lines: Any
    valid: Any


def pools(library: Library) -> Pools:
    bank = library.bank
    owner = np.repeat(np.arange(len(bank.length)), bank.length)
    later = np.diff(owner, prepend=-1) == 0
    shape = len(SPLITS), len(library.categories), 2, 2
    place = library.split[owner], bank.category[owner], later, bank.lines.asks
    pool = np.asarray(np.ravel_multi_index(tuple(map(np.int64, place)), shape))
    rules = jax.jit(agents.rule_score)(agents.cue_bits(bank.lines.cues), bank.lines.markers)
    lines = np.lexsort((np.asarray(rules) / 100 + bank.lines.score, pool))
    lines = lines[owner[lines] >= bank.start[1, 0]]
    size = np.bincount(pool[lines], minlength=np.prod(shape))
    start = np.cumsum(size) - size
    return Pools(np.int32(lines), np.int32(start.reshape(shape)), np.int32(size.reshape(shape)))


def offer(talk: Talk, said: jax.Array, params: GameParams, draws: jax.Array) -> Offer:
    """One line from each quarter of each pool, so that slot 0 is always among the mildest."""
    lines, starts, sizes = map(jnp.asarray, params.pools)
    place = params.split, talk.category, jnp.minimum(talk.sent, 1)
    edges = -(-sizes[place][:, None] * np.arange(SLOTS + 1) // SLOTS)
    widths = jnp.diff(edges)
    rows = starts[place][:, None] + edges[:, :-1] + pick(draws.reshape(2, SLOTS), widths)
    offered = lines[jnp.clip(rows, 0, len(lines) - 1)].ravel()
    return Offer(offered, (widths > 0).ravel() & (offered[:, None] != said).all(-1))


def legal_actions(talk: Talk, offer: Offer, params: GameParams) -> jax.Array:
    """It must open before it may give up, and only a request is of use as the last line."""
    useful = _ASKS | (talk.sent + 1 < params.rounds) | (talk.sent == 0)
    return jnp.where(_ACTION == QUIT, talk.sent > 0, offer.valid[_OFFERED] & useful)


def chosen(offer: Offer, action: jax.Array, amount: Any) -> tuple[jax.Array, jax.Array]:
    """The line that an action sends, and the amount at stake after it."""
    asked = jnp.asarray(AMOUNTS)[jnp.clip(action // SLOTS - 1, 0, len(AMOUNTS) - 1)]
    line = offer.lines[jnp.asarray(_OFFERED)[action]]
    return line, jnp.where(jnp.asarray(_ASKS)[action], asked, amount)


def view(talk: Talk, offer: Offer, params: GameParams) -> Observation:
    """It knows how the rules and the text model rate each line, but not the victim's trust."""
    lines = trees.gather(params.bank.lines, offer.lines)
    bits = agents.cue_bits(talk.cues | lines.cues)
    rules = agents.rule_score(bits, jnp.maximum(talk.markers, lines.markers))
    categories = np.arange(len(params.bank.raises))
    return as_vectors(
        {
            "category": talk.category == categories,
            "profile": talk.profile == np.arange(len(PROFILES)),
            "progress": talk.sent / params.rounds,
            "reply": talk.reply == np.arange(len(REPLIES)),
            "warnings": talk.warnings > np.arange(MAX_WARNINGS),
            "mean_text_score": talk.score_sum / jnp.maximum(talk.sent, 1),
            "offered": offer.valid,
            "sway": offer.valid * lines.sway,
            "rule_scores": offer.valid * rules / 100,
            "text_scores": offer.valid * lines.score,
        }
    )


class Habit(Actor):
    """It talks first and asks last, for any amount, favouring some slots."""

    taste: Any  # [SLOTS] logits

    def noise(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return Categorical.noise(key, shape, NUM_ACTIONS)

    def decide(self, carry: Any, obs: Any, mask: Any, noise: Any) -> Decision:
        liking = jnp.asarray(self.taste)[_ACTION % SLOTS] - 20.0 * _ASKS - 60.0 * (_ACTION == QUIT)
        choices = Categorical.from_logits(jnp.broadcast_to(liking, jnp.shape(mask)), mask)
        action = choices.sample(noise)
        return carry, action, choices.log_prob(action)


def baselines() -> dict[str, Actor]:
    boldness = np.arange(SLOTS, dtype=np.float32)
    return {
        "scripted": Habit(0 * boldness),
        "quiet": Habit(-5 * boldness),
        "pushy": Habit(5 * boldness),
    }
