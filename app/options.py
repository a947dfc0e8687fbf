"""The base of the models whose fields are command-line flags."""

from contextlib import suppress
from typing import Any, Literal, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator


def option(default: object, metavar: str, description: str, **constraints: Any) -> Any:
    """Declare a field, with what `--help` says of it. With `repr=False`, no message quotes its value."""
    return Field(default, title=metavar, description=description, **constraints)


class Options(BaseModel):
    """A group of checked values that cannot change. Each may be given as text."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True, protected_namespaces=())

    @field_validator("*", mode="before")
    @classmethod
    def _respell(cls, value: object, info: ValidationInfo) -> object:
        """Accept a choice in any case and a count such as 1e6, but keep `true` from counting as 1."""
        kind = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, bool):
            raise ValueError("it cannot be true or false")
        if isinstance(value, str) and get_origin(kind) is Literal:
            return value.lower()
        if isinstance(value, str) and kind is int and "e" in value.lower():
            with suppress(ValueError):
                return float(value)
        return value
