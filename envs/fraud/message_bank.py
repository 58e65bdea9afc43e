"""Scripts encoded once, as the arrays that the simulation reads."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrl.core.errors import UserError

from . import agents
from .cues import Cues, find_cues
from .names import CATEGORIES
from .scripts import Conversation, Message, Script, deal

MAX_MESSAGES = 100  # in one script
MAX_CATEGORIES = 16  # of scams; rarer ones are reported together as "other"
_SPLIT_OF_HAND = np.array([0, 2, 0, 1, 0])  # 60% for training, and 20% each for the other two

# What pushes a victim is also what gives a scam away, so a scammer has to trade one for the other.
_PRESSURE = ("urgency", "impersonation", "financial_lure", "greed", "fear", "authority", "empathy")
_SWAY_PER_CUE = 0.06
_INTENT_OF_CUE = ("fear", "greed", "empathy", "authority", "urgency")  # the first one found
_BASE_AMOUNTS = dict(zip(CATEGORIES, (49_999, 2000, 999, 10_000, 1500), strict=True))


class Lines(NamedTuple):
    """What a sender says in one turn. Each field is `[M]`, or a scalar for one line."""

    cues: Any
    markers: Any
    characters: Any
    score: Any  # a text model's, for this line alone
    sway: Any  # what it adds to a victim's trust, before gullibility
    asks: Any


class MessageBank(NamedTuple):
    """Scripts are sorted by label, benign first, and then by split."""

    lines: Lines
    script_lines: Any  # [S, rounds]
    length: Any  # [S]
    category: Any  # [S], or 0 for a benign script
    start: Any  # [2, splits]: the first script of each label in each split
    size: Any  # [2, splits]
    base_amount: Any  # [categories]
    raises: Any  # [categories]: the regulator's weight for each


@dataclasses.dataclass(frozen=True)
class Library:
    """A bank, with what only the host needs."""

    bank: MessageBank
    scripts: Sequence[Script]
    split: np.ndarray  # [S]
    categories: tuple[str, ...]
    texts: Sequence[Conversation]  # of each line

    def prefix(self, script: int, rounds: int) -> Conversation:
        """What the sender has said after so many rounds."""
        lines = self.bank.script_lines[script, :rounds]
        return tuple(text for line in lines for text in self.texts[line])

    def with_scores(self, scores: np.ndarray) -> "Library":
        lines = self.bank.lines._replace(score=scores)
        return dataclasses.replace(self, bank=self.bank._replace(lines=lines))


def encode(scripts: Sequence[Script], *, classic: bool = False, seed: int = 0) -> Library:
    """Scripts, among them a scam, as a bank with no scores yet. `seed` fixes the splits."""
    for script in scripts:
        if len(script.messages) > MAX_MESSAGES:
            raise UserError(
                f"The conversation {script.id!r} has {len(script.messages):,} messages, and at "
                f"most {MAX_MESSAGES} can be played. Divide it."
            )
    split = _SPLIT_OF_HAND[deal(scripts, len(_SPLIT_OF_HAND), seed)]
    scam = np.array([script.scam for script in scripts])
    order = np.lexsort((split, scam))
    scripts, split, scam = [scripts[row] for row in order], split[order], scam[order]

    turns = [_classic_turns(s) if classic else [(m,) for m in s.messages] for s in scripts]
    length = np.array([len(own) for own in turns])
    lines = [line for own in turns for line in own]
    categories = _categories([script.category for script in scripts if script.scam])
    number = {name: index for index, name in enumerate(categories)}
    category = [number.get(script.category, len(categories) - 1) for script in scripts]
    size = np.bincount(3 * scam + split, minlength=6).reshape(2, 3)
    start = (np.cumsum(size) - size.ravel()).reshape(2, 3)
    last = np.cumsum(length) - 1
    bank = MessageBank(
        lines=_classic_lines(lines) if classic else single_lines([m for (m,) in lines], last),
        script_lines=_script_lines(scripts, split, length, int(length[scam].max()), seed),
        length=np.int32(length),
        category=np.int32(scam * category),
        start=np.int32(np.column_stack([start, start[:, 0]])),
        size=np.int32(np.column_stack([size, size.sum(1)])),
        base_amount=np.array([_BASE_AMOUNTS.get(name, 5000) for name in categories], np.float32),
        raises=np.array([agents.weight_raised_by(name) for name in categories], np.int32),
    )
    return Library(bank, scripts, split, categories, [tuple(m.text for m in x) for x in lines])


def _categories(names: list[str]) -> tuple[str, ...]:
    counts = collections.Counter(names)
    if len(counts) > MAX_CATEGORIES:
        del counts["other"]
        return (*sorted(name for name, _ in counts.most_common(MAX_CATEGORIES - 1)), "other")
    return (*(name for name in CATEGORIES if name in counts), *sorted(set(counts) - {*CATEGORIES}))


def _script_lines(
    scripts: Sequence[Script], split: np.ndarray, length: np.ndarray, rounds: int, seed: int
) -> np.ndarray:
    """`[S, rounds]`. A short script goes on with others of its label, split and category.

    Only benign ones are played that far, since they must last as long as any scam.
    """
    first, rng = np.cumsum(length) - length, np.random.default_rng(seed)
    related = collections.defaultdict(list)
    for row in rng.permutation(len(scripts)):
        related[scripts[row].scam, split[row], scripts[row].category].append(row)
    table = np.empty((len(scripts), rounds), np.int32)
    for rows in related.values():
        chain = np.concatenate([np.arange(first[row], first[row] + length[row]) for row in rows])
        offsets = np.cumsum(length[rows]) - length[rows]
        table[rows] = chain[(offsets[:, None] + np.arange(rounds)) % len(chain)]
    return table


def single_lines(messages: Sequence[Message], last: np.ndarray) -> Lines:
    """One message to a line. Unless it says otherwise, the `last` of each script asks."""
    found = find_cues([message.text for message in messages])
    guessed = np.select([found.has(name) for name in _INTENT_OF_CUE], _INTENT_OF_CUE, "")
    sway = [agents.SWAY.get(m.intent or g, 0) for m, g in zip(messages, guessed, strict=True)]
    asks = found.has("info_cue") & ~found.has("code_given")
    asks |= found.has("payment_ask") | found.has("suspicious_link")
    asks[last] = True
    return Lines(
        cues=found.packed,
        markers=found.markers,
        characters=np.array([len(message.text) for message in messages], np.int32),
        score=np.zeros(len(messages), np.float32),
        sway=np.float32(sway + _SWAY_PER_CUE * np.sum([found.has(cue) for cue in _PRESSURE], 0)),
        asks=_declared([message.asks for message in messages], asks),
    )


def _declared(given: Sequence[Any], found: np.ndarray) -> np.ndarray:
    return np.array([f if g is None else g for g, f in zip(given, found, strict=True)], found.dtype)


def _classic_turns(script: Script) -> Sequence[tuple[Message, ...]]:
    messages = tuple(message._replace(asks=None) for message in script.messages)
    return script.classic or [turn for turn in (messages[:1], messages[1:]) if turn]


def _classic_lines(lines: Sequence[tuple[Message, ...]]) -> Lines:
    """Several messages to a line, of which the victim reads only the last."""
    messages = [message for line in lines for message in line]
    found = find_cues([message.text for message in messages])
    cues = Cues(
        _declared([message.cues for message in messages], found.packed),
        _declared([message.markers for message in messages], found.markers),
    ).pooled([len(line) for line in lines])
    read = [line[-1] for line in lines]
    return Lines(
        cues=cues.packed,
        markers=cues.markers,
        characters=np.array(
            [len(" ".join(message.text for message in line)) for line in lines], np.int32
        ),
        score=np.zeros(len(lines), np.float32),
        sway=np.array([agents.SWAY.get(message.intent or "", 0) for message in read], np.float32),
        asks=_declared([m.asks for m in read], np.array([reads_as_request(m.text) for m in read])),
    )


def reads_as_request(text: str) -> bool:
    """The original victim's test, which takes "company" for a request for a PAN."""
    text = text.lower()
    return (
        any(word in text for word in ("otp", "aadhaar", "adhar", "cvv", "pin"))
        or ("pan" in text and "paytm" not in text)
        or ("upi" in text and any(word in text for word in ("send", "transfer", "pay")))
    )
