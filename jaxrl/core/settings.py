"""Validated settings, and the split between sizes (static) and rates (traced)."""

from collections.abc import Mapping
from typing import Annotated, Any, Self, TypeVar

import jax
import pydantic

from jaxrl.core.errors import UserError, suggest
from jaxrl.core.references import Reference

Model = TypeVar("Model", bound=pydantic.BaseModel)

_TRACED, _STATIC = object(), object()
Count = pydantic.PositiveInt
Fraction = Annotated[float, pydantic.Field(ge=0, le=1)]
Seed = Annotated[int, pydantic.Field(ge=0, le=2_000_000_000)]
Positive = pydantic.PositiveFloat
Weight = pydantic.NonNegativeFloat
# Whole numbers that set no array's shape, so that changing them compiles nothing.
Duration = Annotated[int, pydantic.Field(gt=0), _TRACED]
Delay = Annotated[int, pydantic.Field(ge=0), _TRACED]
# A fraction that does set a shape.
Share = Annotated[float, pydantic.Field(ge=0, le=1), _STATIC]


class Settings(pydantic.BaseModel):
    """A hashable table of settings that refuses unknown keys and numbers that are not finite."""

    model_config = pydantic.ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        defer_build=True,
    )

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _no_flag_for_a_number(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation in (
            int,
            float,
        ):
            raise ValueError("Give a number")
        return value


class LearnerSettings(Settings):
    """Settings that are also a pytree: rates, durations and delays are leaves, sizes are static.

    Attributes:
        learner: A user's own class to run the stage with.
    """

    learner: Reference | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)

    def _flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        traced, static = {}, {}
        for name, field in type(self).model_fields.items():
            value = getattr(self, name)
            if _TRACED in field.metadata:
                # As a float, since a count of steps can pass the int32 limit.
                traced[name] = float(value) if type(value) is int else value
            elif field.annotation is float and _STATIC not in field.metadata:
                traced[name] = value
            else:
                static[name] = value
        return list(traced.values()), (tuple(traced), tuple(static.items()))

    @classmethod
    def _unflatten(cls, structure: tuple[Any, ...], leaves: Any) -> Self:
        names, static = structure
        return cls.model_construct(**dict(zip(names, leaves, strict=True)), **dict(static))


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
