"""Declare a setting as a field of a dataclass, and check its value with pydantic.

One field gives a setting its type, its default, its flag, its line in --help, and how a run treats it.
"""

import dataclasses
import os
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from enum import Enum, auto
from functools import cache
from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from klaam_pipeline.errors import InputError

Count = Annotated[int, Field(ge=0)]
PositiveCount = Annotated[int, Field(ge=1)]
SmallCount = Annotated[int, Field(ge=1, le=1024)]  # of processes or layers
Width = Annotated[int, Field(ge=1, le=16_384)]
NonNegative = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Probability = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]

# The headings of `train --help_all`.
DATA = "training data"
FILTERS = "clip filters and text normalisation"
MODEL = "model"
CLASSIFICATION = "classification, such as dialect identification"
OUTPUT = "output and checkpoints"
OPTIMIZER = "training length and optimiser"
BATCHING = "batching and mixing corpora"
EVALUATION = "evaluation and logging"
LANGUAGE_MODEL = "language model"
FREEZING = "freezing and LoRA"
AUGMENTATION = "augmentation"
DROPOUT = "dropout and SpecAugment (by default as in the checkpoint, except for w2v-BERT)"
ADAPTERS = "adapters"
WINDOWS = "Whisper's windows"
HARDWARE = "precision, memory and speed"
HUB = "Hugging Face Hub"
HEADINGS = (
    DATA, MODEL, OUTPUT, OPTIMIZER, BATCHING, EVALUATION, LANGUAGE_MODEL, HARDWARE, FILTERS, CLASSIFICATION,
    FREEZING, AUGMENTATION, DROPOUT, ADAPTERS, WINDOWS, HUB,
)  # fmt: skip

_CHECKS = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)  # a column may be named by its number
_TYPE_WORDS = {
    "boolean": "true or false",
    "integer": "a whole number",
    "number": "a number",
    "string": "one string",
    "array": "a list",
    "object": "a mapping of JSON values",
}
_BOUND_WORDS = {
    "minimum": "of at least",
    "exclusiveMinimum": "above",
    "maximum": "up to",
    "exclusiveMaximum": "below",
}

Schema = dict[str, Any]  # the JSON schema that pydantic makes of an annotation


class OnResume(Enum):
    """What a changed value means to a command that would resume a run."""

    IGNORED = auto()  # it changes no weight, or counts only through the clips that it selects
    CONFIRMED = auto()  # the run goes on with it, if resume_from_checkpoint is given
    REFUSED = auto()


class PathKind(Enum):
    """How a setting names a file or a folder."""

    LOCAL = auto()
    LOCAL_IF_FOUND = auto()  # or else it is a Hub id, or lies inside its corpus
    BELOW_DATA_ROOT = auto()


class SettingError(InputError):
    """A bad setting. `key` names it, so that the loader can add the file and line, or the flag."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


def setting(
    default: Any,
    help: str,
    group: str = "",
    *,
    on_resume: OnResume = OnResume.CONFIRMED,
    path: PathKind | None = None,
    in_config: bool = False,
    hashable: bool = True,
) -> Any:
    """Return a dataclass field that is also a flag.

    Args:
        default: The value when the setting is left out.
        help: Its description in --help.
        group: The heading that --help lists it under.
        on_resume: Whether a run may resume with another value.
        path: How it names files, if it does. A saved recipe then holds absolute paths.
        in_config: Whether it overrides the key of the same name in the model's configuration.
        hashable: False for a list or a mapping, which then is compared but not hashed.
    """
    metadata = {"help": help, "group": group, "on_resume": on_resume, "path": path, "in_config": in_config}
    return field(default=default, metadata=metadata, hash=hashable)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A group of settings. Each value is stored in its annotated type, and a bad one raises SettingError."""

    def __post_init__(self) -> None:
        for key in setting_fields(type(self)):
            value = getattr(self, key.name)
            if not is_default(value, key.default):
                object.__setattr__(self, key.name, validate(key.name, value, key.type))

    def with_paths(self, change: Callable[[str, PathKind], str]) -> Self:
        """Return the settings with `change` applied to each path, those of nested settings too."""

        def changed(value: Any, kind: PathKind | None) -> Any:
            if isinstance(value, Settings):
                return value.with_paths(change)
            if isinstance(value, list | tuple):
                return type(value)(changed(item, kind) for item in value)
            return change(value, kind) if value and kind else value

        values = {
            key.name: changed(getattr(self, key.name), key.metadata.get("path")) for key in fields(self)
        }
        return replace(self, **values)


def setting_fields(settings: type[Settings]) -> tuple[dataclasses.Field[Any], ...]:
    """Return the fields that `setting` declares."""
    return tuple(key for key in fields(settings) if key.metadata)


def validate(key: str, value: Any, annotation: Any) -> Any:
    """Return `value` converted to the annotated type, or raise SettingError."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, bool) and "boolean" not in accepted_types(schema_of(annotation)):
        raise _bad_value(key, value, annotation)  # pydantic would read True as 1
    try:
        return _adapter(annotation).validate_python(value)
    except ValidationError as error:
        first_error = error.errors()[0]
        in_list = any(isinstance(part, int) for part in first_error["loc"])
        raise _bad_value(key, first_error["input"] if in_list else value, annotation) from None


def is_default(value: Any, default: Any) -> bool:
    """Return whether `value` is the default, in type too: False equals 0, but is not a number."""
    return type(value) is type(default) and value == default


def schema_of(annotation: Any) -> Schema:
    return _cached_schema(annotation)


def members(schema: Schema) -> list[Schema]:
    """Return the members of a union, or else the schema itself."""
    return schema.get("anyOf", [schema])


def accepted_types(schema: Schema) -> set[str]:
    """Return the JSON types that a schema takes, such as {"number", "null"}."""
    return {member["type"] for member in members(schema)}


def advice_for(schema: Schema) -> str:
    """Return what to do about a value that a schema refuses. A Field's description replaces the advice."""
    allowed = [member for member in members(schema) if member["type"] != "null"]
    if not allowed:
        return "remove it"
    first = allowed[0]
    if "description" in first:
        return first["description"]
    if "enum" in first:
        return f"use one of {', '.join(first['enum'])}"
    if "items" in first:
        return f"{advice_for(first['items'])}, or a list of them"
    return "give " + ", or ".join(map(_describe, allowed))


def _describe(schema: Schema) -> str:
    if "const" in schema:
        return str(schema["const"])
    kind = _TYPE_WORDS[schema["type"]]
    if "minimum" in schema and "maximum" in schema:
        return f"{kind} from {schema['minimum']:.12g} to {schema['maximum']:.12g}"
    bounds = [f"{words} {schema[key]:.12g}" for key, words in _BOUND_WORDS.items() if key in schema]
    return f"{kind} {' and '.join(bounds)}".rstrip()


def _bad_value(key: str, value: Any, annotation: Any) -> SettingError:
    return SettingError(f"{key} is {_show(value)}; {advice_for(schema_of(annotation))}", key)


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
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation, config=_CHECKS)


@cache
def _cached_schema(annotation: Any) -> Schema:
    return _adapter(annotation).json_schema()
