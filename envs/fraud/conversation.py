"""One conversation, round by round: the sender, the analyzer, the victim and then the bank.

Classic, the default and the game all play by these functions. They take uniform draws, not keys,
so that a caller can make all of an episode's at once.
"""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from flax import struct

from jaxrl.core import trees

from . import agents
from .message_bank import Lines, MessageBank
from .names import CALL_BANK, COMPLY, FREEZE, HOLD, REFUSE, WAIT

START_DRAWS = 6
MAX_WARNINGS = 2
NO_REPLY = NO_PAYMENT = -1

SMALLEST_AMOUNT, LARGEST_AMOUNT = 1000, 50_000
TRUST_SPREAD = 0.15  # either side of the profile's
SOFTNESS = 0.12  # the scale of the logistic noise on each reply
RELUCTANCE = 0.2  # trust that it takes to pay ten times as much, counted from Rs 5,000
WARNING_EFFECT = 0.25  # on trust; the second warning has half of it
WARNING_RISK = 25  # what the bank adds for a conversation that was flagged


class Params(struct.PyTreeNode):
    """The message bank and the settings.

    Attributes:
        cycle: `[n]` profiles, drawn from evenly, or in turn by numbered episodes.
        gullibility: `[profiles]`.
        warn_cost: In rupees, for warning about a benign conversation. So is `hold_cost`.
        classic: Play by the original's rules.
        consults: In classic, the bank blends the rules' score into its risk.
    """

    bank: MessageBank
    split: Any
    cycle: Any
    gullibility: Any
    scam_share: Any
    warn_cost: Any
    hold_cost: Any
    max_steps_in_episode: int = struct.field(pytree_node=False)
    classic: bool = struct.field(pytree_node=False, default=False)
    consults: bool = struct.field(pytree_node=False, default=False)

    @property
    def rounds(self) -> int:
        return self.bank.script_lines.shape[1]


class Talk(struct.PyTreeNode):
    """A conversation in progress.

    `plot` is a scam script, whose length, sway and requests the victim meets. `script` is the one
    whose text is shown: the plot itself, or a benign one. So nothing else differs between labels.
    """

    scam: Any
    script: Any
    plot: Any
    category: Any
    profile: Any
    amount: Any
    frequency_24h: Any
    trust: Any
    # What has been sent: these sum up every line so far.
    sent: Any = 0
    cues: Any = 0
    markers: Any = 0
    characters: Any = -1  # with a space between lines
    score_sum: Any = 0.0
    score_max: Any = 0.0
    # The latest line.
    latest_cues: Any = 0
    latest_score: Any = 0.0
    asked: Any = False
    last: Any = False
    # What has been done about it.
    reply: Any = NO_REPLY
    complied: Any = False
    warnings: Any = 0
    flag_turn: Any = 0  # 0 until the first flag


class Events(NamedTuple):
    """What one round led to."""

    action: Any  # as carried out
    could_act: Any
    over: Any
    paid: Any  # the money left the account
    stopped: Any  # the victim would have paid, but for a freeze or a hold
    refused: Any
    verified: Any
    decision: Any  # the bank's, or NO_PAYMENT
    turns_used: Any


def pick(draw: jax.Array, size: Any) -> jax.Array:
    """An index below `size`, from a uniform draw."""
    return jnp.minimum((draw * size).astype(jnp.int32), size - 1)


def begin(params: Params, draws: jax.Array, number: Any = None) -> Talk:
    """A conversation with nothing sent yet. An episode's `number` fixes its profile."""
    chex.assert_shape(draws, (START_DRAWS,))
    label_draw, plot_draw, text_draw, victim_draw, amount_draw, frequency_draw = draws
    bank, cycle = jax.tree.map(jnp.asarray, (params.bank, params.cycle))
    start, size = bank.start[:, params.split], bank.size[:, params.split]
    scam, plot = label_draw < params.scam_share, start[1] + pick(plot_draw, size[1])
    place, trust_draw = jnp.divmod(victim_draw * len(cycle), 1)
    profile = cycle[(place.astype(jnp.int32) if number is None else number) % len(cycle)]
    trust = agents.starting_trust(profile, jnp.asarray(params.gullibility)[profile])
    if params.classic:
        amount = jnp.maximum(100, bank.base_amount[bank.category[plot]] + 1000 * amount_draw - 500)
    else:
        amount = SMALLEST_AMOUNT * (LARGEST_AMOUNT / SMALLEST_AMOUNT) ** amount_draw
        trust = jnp.clip(trust + TRUST_SPREAD * (2 * trust_draw - 1), 0, 1)
    script = jnp.where(scam, plot, start[0] + pick(text_draw, size[0]))
    frequency = pick(frequency_draw, 6)
    talk = Talk(scam, script, plot, bank.category[plot], profile, amount, frequency, trust)
    return jax.tree.map(jnp.asarray, talk)


def scripted_line(talk: Talk, params: Params) -> tuple[Lines, jax.Array]:
    """The next line of the script, and whether it is the last."""
    table = jnp.asarray(params.bank.script_lines)
    column = jnp.minimum(talk.sent, params.rounds - 1)
    shown = trees.gather(params.bank.lines, table[talk.script, column])
    felt = trees.gather(params.bank.lines, table[talk.plot, column])
    last = talk.sent + 1 >= jnp.asarray(params.bank.length)[talk.plot]
    return shown._replace(sway=felt.sway, asks=felt.asks), last


def send(talk: Talk, params: Params, line: Lines, last: Any) -> Talk:
    gullibility = jnp.asarray(params.gullibility)[talk.profile]
    trust = agents.swayed(talk.trust, gullibility, line.sway)
    return with_line(talk, line).replace(trust=trust, asked=line.asks, last=last)


def with_line(talk: Talk, line: Lines) -> Talk:
    """As the analyzer sees the conversation once `line` is sent."""
    return talk.replace(
        sent=talk.sent + 1,
        cues=talk.cues | line.cues,
        markers=jnp.maximum(talk.markers, line.markers),
        characters=talk.characters + 1 + line.characters,
        score_sum=talk.score_sum + line.score,
        score_max=jnp.maximum(talk.score_max, line.score),
        latest_cues=line.cues,
        latest_score=line.score,
    )


def send_scripted(talk: Talk, params: Params) -> Talk:
    return send(talk, params, *scripted_line(talk, params))


def _leaves(reply: jax.Array) -> jax.Array:
    return (reply == REFUSE) | (reply == CALL_BANK)


def legal_actions(talk: Talk, params: Params) -> jax.Array:
    """bool `[3]`. The original's victim replies first, and leaves no chance if that ends it."""
    if params.classic:
        stays = ~_leaves(agents.victim_reply(talk.trust, talk.asked))
        return jnp.array([True, stays & (talk.flag_turn == 0), False])
    return jnp.array([True, talk.warnings < MAX_WARNINGS, True])


def respond(talk: Talk, params: Params, action: Any, draw: jax.Array) -> tuple[Talk, Events]:
    """The rest of a round, once a line is sent. An illegal action counts as waiting."""
    legal = legal_actions(talk, params)
    action = jnp.where((legal & (jnp.arange(len(legal)) == action)).any(), action, WAIT)
    flags, held = action != WAIT, action == HOLD
    turn = 3 * talk.sent if params.classic else talk.sent
    flag_turn = jnp.where(flags & (talk.flag_turn == 0), turn, talk.flag_turn)
    risk = agents.payment_risk(talk.amount, True, talk.frequency_24h)

    trust = felt = talk.trust
    if params.consults:
        risk = agents.consulted(risk, agents.rule_score(agents.cue_bits(talk.cues), talk.markers))
    if not params.classic:
        trust = jnp.maximum(trust - flags * WARNING_EFFECT / (1 + talk.warnings), 0)
        risk += WARNING_RISK * (flag_turn > 0)
        felt = trust + SOFTNESS * jax.scipy.special.logit(draw)
        felt -= talk.asked * RELUCTANCE * jnp.log10(talk.amount / 5000)
    reply = agents.victim_reply(felt, talk.asked)
    left, complied = _leaves(reply), talk.complied | (reply == COMPLY)

    # The original makes up a payment at the end, whether or not the victim agreed to one.
    payment = talk.last & ~left if params.classic else complied
    decision = jnp.where(payment, jnp.where(held, FREEZE, agents.bank_decision(risk)), NO_PAYMENT)
    events = Events(
        action=action,
        could_act=legal[1:].any(),
        over=left | payment | held | talk.last,
        paid=payment & complied & (decision != FREEZE),
        stopped=complied & (decision == FREEZE),
        refused=reply == REFUSE,
        verified=reply == CALL_BANK,
        decision=decision,
        turns_used=jnp.where(left, turn - 1, 9) if params.classic else turn,
    )
    warnings = talk.warnings + flags
    talk = talk.replace(trust=trust, reply=reply, complied=complied)
    return talk.replace(warnings=warnings, flag_turn=flag_turn), events


def case_of(talk: Talk, events: Events) -> agents.Case:
    """A finished conversation, as the regulator hears of it."""
    missed = talk.scam & events.paid & (talk.flag_turn == 0)
    alarm = ~talk.scam & (talk.flag_turn > 0)
    category = jnp.where(missed, talk.category, agents.NO_MISS)
    return agents.Case(category, jnp.where(alarm, talk.cues, 0), missed | alarm)
