"""Validated settings, and the split between sizes (static) and rates (traced)."""

from collections.abc import Mapping
from typing import Any, TypeVar

import pydantic

from jaxrl.core.errors import UserError, suggest

Model = TypeVar("Model", bound=pydantic.BaseModel)


class Settings(pydantic.BaseModel):
    """A hashable table of settings that refuses unknown keys and numbers that are not finite."""

    model_config = pydantic.ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        defer_build=True,
    )


def validate(model: type[Model], values: Mapping[str, Any], table: str = "") -> Model:
    """Build `model`, or raise a UserError naming the first wrong key as `table.key`."""
    prefix = f"{table}." if table else ""
    if model.model_config.get("extra") == "forbid":
        for key in values:
            if key not in model.model_fields:
                known = [prefix + name for name in model.model_fields]
                raise UserError(f"Unknown key '{prefix}{key}'. {suggest(prefix + key, known)}")
    try:
        return model.model_validate(values)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        message = problem["msg"].removeprefix("Value error, ")
        if not problem["loc"]:
            raise UserError(f"[{table}]: {message}" if table else message) from None
        key = f"{prefix}{problem['loc'][0]}"
        if problem["type"] == "missing":
            raise UserError(f"'{key}' is required. Give it with --set {key}=VALUE.") from None
        raise UserError(f"'{key}' cannot be {problem['input']!r}. {message}.") from None
