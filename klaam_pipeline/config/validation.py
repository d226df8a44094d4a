"""Check settings against their type annotations, with pydantic.

pydantic is imported when the first value that is not a default is checked, so `--help` never loads it.
"""

import math
import os
import reprlib
from collections.abc import Mapping
from dataclasses import fields
from functools import cache
from types import GenericAlias
from typing import TYPE_CHECKING, Annotated, Any, Literal, Union

from klaam_pipeline.config.constraints import Alternative, accepted_types, advice_for, alternatives
from klaam_pipeline.errors import InputError

if TYPE_CHECKING:
    from pydantic import TypeAdapter


class SettingError(InputError):
    """A bad setting. `key` names it, so that the loader can add the file and line, or the flag."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


def validate(key: str, value: Any, annotation: Any) -> Any:
    """Return `value` converted to the annotated type, or raise SettingError."""
    from pydantic import ValidationError

    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, bool) and bool not in accepted_types(annotation):  # pydantic would read True as 1
        raise bad_value(key, value, annotation)
    try:
        return _adapter(annotation).validate_python(value)
    except ValidationError as error:
        first_error = error.errors()[0]
        in_list = any(isinstance(part, int) for part in first_error["loc"])
        raise bad_value(key, first_error["input"] if in_list else value, annotation) from None


def validate_fields(settings: Any, skip: tuple[str, ...] = ()) -> None:
    """Check the fields of a frozen dataclass, and store each value in its annotated type."""
    for field in fields(settings):
        value = getattr(settings, field.name)
        if field.name not in skip and not is_default(value, field.default):
            object.__setattr__(settings, field.name, validate(field.name, value, field.type))


def is_default(value: Any, default: Any) -> bool:
    """Return whether `value` is the default, in type too: False equals 0, but is not a number."""
    return type(value) is type(default) and value == default


def bad_value(key: str, value: Any, annotation: Any) -> SettingError:
    """Return the error for a value that does not fit its setting."""
    return SettingError(f"{key} is {_show(value)}; {advice_for(annotation)}", key)


def _show(value: Any) -> str:
    if value is None:
        return "empty"
    if isinstance(value, list | tuple):
        return "a list"
    if isinstance(value, Mapping):
        return "a mapping"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.12g}"
    return reprlib.repr(value)


@cache
def _adapter(annotation: Any) -> "TypeAdapter[Any]":
    from pydantic import ConfigDict, TypeAdapter

    # A column may be named by its number.
    return TypeAdapter(_for_pydantic(annotation), config=ConfigDict(coerce_numbers_to_str=True))


def _for_pydantic(annotation: Any) -> Any:
    """Return the annotation with pydantic's constraints in place of Range and OneOf."""
    members = tuple(_constrained(alternative) for alternative in alternatives(annotation))
    return Union[members]  # noqa: UP007


def _constrained(alternative: Alternative) -> Any:
    from pydantic import Field, JsonValue

    if alternative.choices:
        return Literal[alternative.choices]
    if alternative.type is list:
        return GenericAlias(list, _for_pydantic(alternative.item))
    if alternative.type is dict:
        return dict[str, JsonValue]
    if alternative.type not in (int, float):
        return alternative.type
    bounds = alternative.range
    constraints = Field(ge=bounds.at_least, gt=bounds.above, le=bounds.at_most, lt=bounds.below)
    if alternative.type is int:
        return Annotated[int, constraints]
    return Annotated[float, constraints, Field(allow_inf_nan=bounds.at_most == math.inf)]
