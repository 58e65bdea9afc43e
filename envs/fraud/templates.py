"""Template files: a JSON object whose "templates" is a list of scripts."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic

from jaxrl.core.errors import UserError

from .names import CATEGORIES, CUES
from .scripts import Message, Script

Text = Annotated[str, pydantic.StringConstraints(strip_whitespace=True, min_length=1)]
Intent = Annotated[
    Literal["urgency", "authority", "empathy", "greed", "fear"] | None,
    pydantic.BeforeValidator(lambda v: (v.strip().lower() or None) if isinstance(v, str) else v),
]

# The original's fixed wording, which its rewards depend on through the length.
_IDENTITIES = {
    "bank": "SBI Customer Care Officer",
    "government": "Income Tax Department Official",
    "family": "Cousin / Uncle",
    "employer": "Loan / Investment Agent",
    "delivery": "Amazon / Flipkart / Zomato Delivery",
}
_NO_LINK = "https://suspicious.example.com"


class _Recorded(pydantic.BaseModel):
    """A message that the original sent, with what its agents made of it."""

    kind: str
    turn: Literal[1, 4]
    text: Text
    intent: Intent
    victim_request: str | None
    cues: Annotated[int, pydantic.Field(ge=0, lt=2 ** len(CUES))]
    markers: Annotated[int, pydantic.Field(ge=0, le=1000)]


class _Template(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(coerce_numbers_to_str=True)

    id: Text
    category: Text
    is_scam: bool | None = None
    intent: Intent = None
    asks: list[pydantic.PositiveInt] | None = None
    text: Text | None = None
    turns: Annotated[list[Text], pydantic.Field(min_length=1)] | None = None
    opener: Text | None = None
    escalation: Text | None = None
    impersonation: str | None = None
    info_request: str | None = None
    link: str | None = None
    messages: list[_Recorded] | None = None


def read_templates(path: Path, document: Mapping[str, Any]) -> list[Script]:
    entries = document["templates"]
    if not isinstance(entries, list) or not entries:
        raise UserError(f'{path}: "templates" must be a list of at least one template.')
    scripts = []
    for number, entry in enumerate(entries, 1):
        name = f" (id {entry['id']!r})" if isinstance(entry, dict) and "id" in entry else ""
        try:
            scripts.append(_script(_validated(entry, document.get("message_columns"))))
        except UserError as error:
            raise UserError(f"{path}, template {number}{name}: {error}") from None
    return scripts


def _validated(entry: Any, columns: Any) -> _Template:
    if not isinstance(entry, dict):
        raise UserError('it must be an object with "id", "category" and its texts.')
    if isinstance(columns, list) and isinstance(rows := entry.get("messages"), list):
        named = [dict(zip(map(str, columns), r, strict=False)) for r in rows if isinstance(r, list)]
        entry = entry | {"messages": named if len(named) == len(rows) else rows}
    elif "messages" in entry:
        raise UserError('name its list of texts "turns", not "messages".')
    try:
        return _Template.model_validate(entry)
    except pydantic.ValidationError as error:
        raise UserError(first_problem(error)) from None


def first_problem(error: pydantic.ValidationError) -> str:
    problem = error.errors()[0]
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "missing":
        return f'"{key}" is missing. Add it.'
    shown = json.dumps(problem["input"], default=str)[:60]
    return f'"{key}" cannot be {shown}. {problem["msg"]}.' if key else f"{problem['msg']}."


def _script(template: _Template) -> Script:
    category = template.category.lower()
    if template.messages is not None:
        return _recorded_script(template.id, category, template.messages)
    texts = _texts(template)
    if template.asks is not None and max(template.asks, default=0) > len(texts):
        raise UserError(f'"asks" names message {max(template.asks)}, but it has {len(texts)}.')
    if template.text and template.is_scam is None and (template.intent or category in CATEGORIES):
        raise UserError('a lone "text" is benign unless it says otherwise. Add "is_scam".')
    messages = tuple(
        Message(text, template.intent, None if template.asks is None else number in template.asks)
        for number, text in enumerate(texts, 1)
    )
    scam = template.text is None if template.is_scam is None else template.is_scam
    classic = _rendered(template, *messages) if template.opener else None
    return Script(template.id, category, scam, messages, classic)


def _texts(template: _Template) -> list[str]:
    forms = [template.text, template.turns, template.opener or template.escalation]
    if sum(form is not None for form in forms) != 1:
        raise UserError('give one of "turns", "text", or "opener" with "escalation".')
    if template.text or template.turns:
        return template.turns or [str(template.text)]
    if template.opener is None or template.escalation is None:
        raise UserError(f'"{"escalation" if template.opener else "opener"}" is missing. Add it.')
    return [template.opener, template.escalation]


def _rendered(
    template: _Template, opener: Message, escalation: Message
) -> tuple[tuple[Message, ...], ...]:
    """The two turns as the original sends them."""
    first, second = [opener], [escalation]
    if role := template.impersonation:
        first.append(Message(f"[IMPERSONATES: {role} — {_IDENTITIES.get(role, role)}]"))
    if field := template.info_request:
        first.append(Message(f"Please share your {field}. {opener.text[:200]}"))
    if template.link:
        found = re.search(r"(?<!\S)https?://\S+", f"{opener.text} {escalation.text}")
        second.append(Message(f"Click here: {found[0].rstrip('.,') if found else _NO_LINK}"))
    return tuple(tuple(m._replace(asks=None) for m in turn) for turn in (first, second))


def _recorded_script(name: str, category: str, rows: list[_Recorded]) -> Script:
    turns = tuple(
        tuple(
            Message(row.text, row.intent, row.victim_request is not None, row.cues, row.markers)
            for row in rows
            if row.turn == turn
        )
        for turn in (1, 4)
    )
    if not all(turns):
        raise UserError('"messages" needs one for turn 1 and one for turn 4.')
    visible = tuple(Message(turn[0].text, turn[0].intent) for turn in turns)
    return Script(name, category, True, visible, turns)
