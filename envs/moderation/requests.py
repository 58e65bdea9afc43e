"""What a live moderator is told: a message, an outcome or a pardon."""

from collections.abc import Mapping
from typing import Annotated, Any, Self, TypeVar

import numpy as np
import pydantic
from pydantic import AliasChoices, BeforeValidator, Field

from jaxrl.core.errors import UserError

from ..text.pretrained import MAX_CHARACTERS


def _as_id(value: Any) -> Any:
    """7 and "7" are one id."""
    is_whole = isinstance(value, int | np.integer) and not isinstance(value, bool)
    return str(value) if is_whole else value


def _as_text(value: Any) -> Any:
    """Half an emoji, as a client leaves when it cuts a text short, must not hide a message."""
    is_text = isinstance(value, str)
    return value.strip()[:MAX_CHARACTERS].encode(errors="replace").decode() if is_text else value


Id = Annotated[str, Field(min_length=1, max_length=256), BeforeValidator(_as_id)]
Text = Annotated[str, BeforeValidator(_as_text)]
ThreadId = Annotated[Id | None, Field(validation_alias=AliasChoices("thread", "thread_id"))]


class Request(pydantic.BaseModel):
    """Fields that are not named here land in `model_extra`."""

    model_config = pydantic.ConfigDict(extra="allow", allow_inf_nan=False)


class Post(Request):
    user: Id = Field(validation_alias=AliasChoices("user", "user_id"))
    thread: ThreadId = None
    id: Id | None = None
    text: Text | None = None
    score: Annotated[float, Field(ge=0, le=1)] | None = None
    language: Annotated[str, Field(max_length=256)] | None = None
    slot: Annotated[int, Field(ge=0, le=2**52)] | None = None


class Outcome(Request):
    outcome: Id
    reward: Annotated[float, Field(ge=-1e30, le=1e30)] | None = None
    toxic: bool | None = None

    @pydantic.model_validator(mode="after")
    def _has_one_result(self) -> Self:
        if (self.reward is None) == (self.toxic is None):
            raise ValueError("an outcome has either 'reward' or 'toxic'")
        return self


class Pardon(Request):
    pardon: Id
    thread: ThreadId = None


Kind = TypeVar("Kind", bound=Request)


def parse(kind: type[Kind], fields: Mapping[str, Any]) -> Kind:
    try:
        return kind.model_validate(fields)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        where = "".join(f"'{name}': " for name in first["loc"][:1])
        raise UserError(f"{where}{first['msg'].removeprefix('Value error, ')}.") from None


def parse_any(fields: Any) -> Request:
    if not isinstance(fields, Mapping):
        raise UserError('Give one JSON object a line, as in {"user": "ann", "score": 0.1}.')
    kind = Outcome if "outcome" in fields else Pardon if "pardon" in fields else Post
    return parse(kind, fields)
