"""Reactive moderation: a fallible scorer, users who respond to sanctions, and outcome rewards."""

import dataclasses
import math
import warnings
from pathlib import Path
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import spaces
from pydantic import Field

from jaxrl.core import trees
from jaxrl.env.base import Numbers
from jaxrl.policies.actor import Actor

from . import baselines, community, dataset, generate, observations, rules, tables, tuning
from .base import NO_LANGUAGE, Message, Moderation, with_row
from .community import SLOTS, USERS, User
from .observations import Observation
from .rules import ACTIONS, ALLOW, Forgiveness, Ledger
from .tables import ScoreBank

# A group's parity is judged only if each split holds this many of its benign messages. With fewer,
# one badly scored message is more than the whole default budget.
MIN_BENIGN_MESSAGES = 40

_LEDGER_FIELDS = len(Ledger._fields)
_NOBODY = -1
_POST_DRAWS = 5


class State(struct.PyTreeNode):
    """Eight users, and the message in the current slot."""

    time: jax.Array
    users: jax.Array  # [USERS, fields], a `Ledger` and then a `User`; zeros until they post
    heat: jax.Array
    speaker: jax.Array  # the author's row, or _NOBODY in an empty slot
    author: jax.Array  # [fields], the author's fields, or zeros
    score: jax.Array  # 0 in an empty slot, where the mask then permits only ALLOW
    toxic: jax.Array


@dataclasses.dataclass(frozen=True)
class Reactive(Moderation):
    """Each of 64 slots picks one of 8 users, who posts unless muted, banned or driven away.

    Attributes:
        groups: The names of the language groups, in the order of "language_id".
        judged: The groups with enough data to be held to parity, in the order of "parity".
    """

    forgiveness = Forgiveness.LASTING
    muted_slots = community.MUTED_SLOTS
    slots = SLOTS

    groups: tuple[str, ...]
    judged: tuple[int, ...]
    wrongful_limit: float
    parity_limit: float

    @property
    def name(self) -> str:
        return "moderation"

    def observation_space(self, params: ScoreBank) -> spaces.Dict:
        return spaces.Dict(observations.unit_boxes(len(self.groups), user_conduct=5, elapsed=1))

    def reset_env(self, key: jax.Array, params: ScoreBank) -> tuple[Observation, State]:
        users = jnp.zeros((USERS, _LEDGER_FIELDS + len(User._fields)), jnp.float32)
        draws = jax.random.uniform(key, (_POST_DRAWS,))
        state = _post(jnp.int32(0), users, jnp.asarray(observations.NO_HEAT), draws, params)
        return self.get_obs(state, params), state

    def get_obs(self, state: State, params: Any = None, key: Any = None) -> Observation:
        ledger, user = _unpack(state.author)
        group = jnp.where(state.speaker == _NOBODY, NO_LANGUAGE, user.group)
        return self.observe(ledger, state.heat, Message(state.score, group, state.time))

    def observe(self, ledger: Ledger, heat: jax.Array, message: Message) -> Observation:
        language = (message.language == np.arange(len(self.groups))).astype(jnp.float32)
        elapsed = message.slot.astype(jnp.float32) / SLOTS
        return observations.reactive_observation(ledger, message.score, heat, language, elapsed)

    def action_mask(self, state: State, params: ScoreBank) -> jax.Array:
        return rules.legal_actions(_unpack(state.author)[0], state.score)

    def step_env(
        self, key: jax.Array, state: State, action: jax.Array, params: ScoreBank
    ) -> tuple[Observation, State, jax.Array, jax.Array, dict[str, Any]]:
        draws = jax.random.uniform(key, (_POST_DRAWS + 1,))
        posted = state.speaker != _NOBODY
        ledger, user = _unpack(state.author)
        ledger = rules.record(ledger, state.score, action, self.forgiveness)
        user = community.react(user, state.toxic, action, state.time, draws[-1])
        users = with_row(state.users, state.speaker, (*ledger, *user))
        heat = jnp.where(posted, observations.add_heat(state.heat, state.score, action), state.heat)

        reward = jnp.where(posted, community.outcome_reward(state.toxic, action), 0)
        benign = self._spoken(state) & ~state.toxic
        counts = {
            "benign": benign,
            "wrongful": benign & (action != ALLOW),
            "missed": state.toxic & (action == ALLOW),
            "actions": posted & (action == np.arange(len(ACTIONS))),
        }
        state = _post(state.time + 1, users, heat, draws[:-1], params)
        return self.get_obs(state, params), state, reward, state.time >= SLOTS, {"counts": counts}

    def _spoken(self, state: State) -> jax.Array:
        """bool `[groups]`: the author's group, or none in an empty slot."""
        _, user = _unpack(state.author)
        return (state.speaker != _NOBODY) & (user.group == np.arange(len(self.groups)))

    def baselines(self, params: ScoreBank) -> dict[str, Actor]:
        return {
            "teacher": baselines.teacher(len(self.groups)),
            "tuned_rule": tuning.tuned(self, params, self.judged, delete_only=False),
            "tuned_delete": tuning.tuned(self, params, self.judged, delete_only=True),
        }

    def limits(self, params: ScoreBank) -> dict[str, float]:
        parity = {"parity": self.parity_limit} if self.judged else {}
        return {"wrongful_rate": self.wrongful_limit, **parity}

    def metrics(self, totals: Numbers) -> dict[str, Any]:
        benign, wrongful, actions = totals["benign"], totals["wrongful"], totals["actions"]
        messages, overall = actions.sum(-1), wrongful.sum(-1) / benign.sum(-1)
        figures = {"return": totals["return"], "wrongful_rate": overall}
        if self.judged:
            judged = np.array(self.judged)
            figures["parity"] = wrongful[..., judged] / benign[..., judged] / overall[..., None]
        figures["miss_rate"] = totals["missed"] / (messages - benign.sum(-1))
        for group, name in enumerate(self.groups):
            figures[f"wrongful_rate/{name}"] = wrongful[..., group] / benign[..., group]
        for level, name in enumerate(ACTIONS):
            figures[f"share/{name}"] = actions[..., level] / messages
        return figures


def _unpack(row: jax.Array) -> tuple[Ledger, User]:
    return Ledger(*row[:_LEDGER_FIELDS]), User(*row[_LEDGER_FIELDS:])


def _post(
    time: jax.Array, users: jax.Array, heat: jax.Array, draws: jax.Array, params: ScoreBank
) -> State:
    """The state in slot `time`, from uniform `draws`.

    A user is drawn when they first post. Rollouts compute a reset at every step, and this way it
    costs one user and not eight.
    """
    speaker_draw, type_draw, group_draw, label_draw, score_draw = draws
    speaker = (speaker_draw * USERS).astype(jnp.int32)
    ledger, known = _unpack(users[speaker])
    newcomer = community.draw_user(type_draw, group_draw, params.group_edges)
    user = trees.select(jnp.equal(ledger.messages, 0), newcomer, known)
    posted, toxic = time >= user.back_at, label_draw < user.toxic_chance
    cell = params.split, toxic.astype(jnp.int32), user.group.astype(jnp.int32)
    size = params.size[cell]
    pick = jnp.minimum((score_draw * size).astype(jnp.int32), size - 1)
    return State(
        time=time,
        users=users,
        heat=heat,
        speaker=jnp.where(posted, speaker, _NOBODY),
        author=jnp.where(posted, jnp.stack([*ledger, *user]), 0),
        score=jnp.where(posted, params.scores[params.start[cell] + pick], 0),
        toxic=posted & toxic,
    )


def smallest_wrongful_limit(env: Reactive, params: ScoreBank) -> float:
    """The lowest wrongful rate that goes with parity, given the sanctions that the mask forces."""
    forced = params.benign_share_from(np.array([rules.SANCTION_FORCED_FROM]))[:, 0]
    worst_group = forced[list(env.judged)].max(initial=0)
    return float(max(forced @ params.group_shares(), worst_group / env.parity_limit))


def _warn_if_few(benign: int, wrongful_limit: float) -> None:
    """Episodes draw on the same messages again and again, so their intervals cannot show this."""
    margin = 1.96 * math.sqrt(wrongful_limit * (1 - wrongful_limit) / benign)
    if margin > wrongful_limit / 2:
        warnings.warn(
            f"The test split has only {benign:,} benign messages. On new ones, a wrongful rate "
            f"near the limit may differ by {margin:.3f}, which the intervals do not show.",
            stacklevel=3,
        )


def _warn_about_limits(env: Reactive, params: ScoreBank) -> None:
    if unjudged := [name for group, name in enumerate(env.groups) if group not in env.judged]:
        warnings.warn(
            f"Parity is not judged for: {', '.join(unjudged)}. A group needs "
            f"{MIN_BENIGN_MESSAGES} messages labelled benign in each split.",
            stacklevel=3,
        )
    # Checkpoints must meet the limits on validation too. The test split has no say in a setting.
    both = params, env.split(params, "validation")
    smallest = max(smallest_wrongful_limit(env, split) for split in both)
    if smallest > env.wrongful_limit:
        enough = math.ceil(smallest * 1000) / 1000
        warnings.warn(
            f"The limits cannot be met: scores from {rules.SANCTION_FORCED_FROM} up must be "
            f"sanctioned, and so many benign messages score that high that the smallest feasible "
            f"wrongful limit is {enough:g}, not {env.wrongful_limit:g}. "
            f"Use --set env.wrongful_limit={enough:g} or more, or a better scorer.",
            stacklevel=3,
        )


def make(
    *,
    data: Path | None = None,
    wrongful_limit: Annotated[float, Field(gt=0, le=1)] = 0.025,
    parity_limit: Annotated[float, Field(gt=1)] = 1.5,
) -> tuple[Reactive, ScoreBank]:
    """Chat moderation among simulated users who react, within limits on wrongful sanctions.

    Args:
        data: A labelled log written by `jaxrl moderation prepare`, whose scores are resampled by
            label and group. Without it, the scorer is simulated.
        wrongful_limit: The largest share of benign messages that may be sanctioned.
        parity_limit: The largest ratio of a group's wrongful rate to the overall one.
    """
    groups: tuple[str, ...]
    if data is None:
        bank, groups = tables.simulated_scores(), generate.GROUPS
        enough_data = np.ones(len(groups), bool)
    else:
        log = dataset.load(data, embeddings=False)
        bank, groups = tables.scores_of(log, str(data)), log.groups
        benign = tables.label_counts(log)[:, 0]
        enough_data = benign.min(0) >= MIN_BENIGN_MESSAGES
        _warn_if_few(int(benign[dataset.SPLITS.index("test")].sum()), wrongful_limit)
    judged = tuple(np.flatnonzero(enough_data).tolist())
    env = Reactive(bank, groups, judged, wrongful_limit, parity_limit)
    _warn_about_limits(env, env.default_params)
    return env, env.default_params
