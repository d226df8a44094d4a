"""Make a command's flags and its --help from the fields of its options class."""

import dataclasses
import json
from argparse import SUPPRESS, ArgumentParser
from collections.abc import Callable, Iterable, Sequence
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, Literal

from klaam_pipeline.config.settings import Schema, Settings, members, schema_of, setting_fields

SettingField = dataclasses.Field[Any]

CTMChannel = Literal["0", "1", "2", "A", "B"]

CORPUS_HELP = "a corpus folder, one transcript file, a prepared folder, or a Hub dataset id"

AUDIO_HELP = "audio files, or folders of them"
CTM_CHANNEL_HELP = "the channel field of CTM output, as sclite finds it in the STM; MGB-2's is 0 (default: 1)"
CACHE_HELP = "the folder for prepared clips; by default under HF_HOME"
JSON_HELP = "print JSON, with rates as fractions"
PROTOCOL_HELP = "score by a challenge's official rules, in place of --normalization"
SEARCH_SCORES = ("lm_weight", "word_bonus", "unknown_penalty", "hotwords")

_VALUE_TYPES = {"integer": int, "number": float}
_PLACEHOLDERS = ("dir", "path", "column", "name", "file", "model", "recipe")


def flag(
    default: Any, help: str, *, positional: bool = False, repeats: bool = False, alias: str | None = None
) -> Any:
    """Return a field of a command's options. With the default MISSING, it must be given.

    Args:
        positional: Whether it is written without a name.
        repeats: Whether each value of a list has a flag of its own, so that an argument can follow it.
        alias: Another name for the flag.
    """
    metadata = {"help": help, "group": "", "positional": positional, "repeats": repeats, "alias": alias}
    return field(default=default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class CommandOptions(Settings):
    """The flags that are a command's own."""

    def keywords(self, *left_out: str) -> dict[str, Any]:
        """Return the options as keywords for the function behind the command."""
        return {key.name: getattr(self, key.name) for key in fields(self) if key.name not in left_out}


@dataclass(frozen=True, kw_only=True)
class Command:
    """What a module of this package defines, as COMMAND."""

    run: Callable[..., None]  # takes the options, and as keywords the shared flags that were given
    options: type[CommandOptions]
    usage: str
    examples: Sequence[str]
    shared: Sequence[SettingField] = ()  # fields of CorpusOptions or DecodingOptions
    takes_recipe_keys: bool = False  # if so, `run` gets the words that were not parsed, as `flags`
    describe_keys: Callable[[bool], str] | None = None  # the end of --help, or with True of --help_all


def shared_flags(settings: type[Settings], *without: str) -> list[SettingField]:
    return [key for key in setting_fields(settings) if key.name not in without]


def add_flags(parser: ArgumentParser, command: Command) -> None:
    """Add a command's flags. Their classes check the values."""
    for key in setting_fields(command.options):
        _add_flag(parser, key, SUPPRESS if key.default is MISSING else key.default)
    for heading, keys in by_heading(command.shared).items():
        group = parser.add_argument_group(heading)
        for key in keys:
            _add_flag(group, key, SUPPRESS)


def listed_choices(command: Command) -> dict[str, list[str]]:
    """Return the choices of each flag that can be repeated, if it has choices."""
    repeating = [key for key in setting_fields(command.options) if key.metadata.get("repeats")]
    return {f"--{key.name}": _value_schema(key).get("enum", []) for key in repeating}


def by_heading(keys: Iterable[SettingField]) -> dict[str, list[SettingField]]:
    groups: dict[str, list[SettingField]] = {}
    for key in keys:
        if key.metadata.get("group"):
            groups.setdefault(key.metadata["group"], []).append(key)
    return groups


def describe(key: SettingField) -> str:
    """Return a flag's help, with its default if that is a value."""
    description: str = key.metadata["help"]
    if key.default is None or key.default is False or key.default is MISSING:
        return description
    return f"{description} (default: {'on' if key.default is True else key.default})"


def placeholder(key: SettingField) -> str:
    """Return what stands for a flag's value in --help: its choices, or a word for its type."""
    value = _value_schema(key)
    if "enum" in value:
        return "{" + ",".join(value["enum"]) + "}"
    if value["type"] in _VALUE_TYPES:
        return "N" if value["type"] == "integer" else "NUMBER"
    if key.name in ("corrections", "hotwords"):
        return "FILE"
    last_word = key.name.rpartition("_")[2]
    if last_word in _PLACEHOLDERS:
        return last_word.upper()
    return "FILE" if value.get("format") == "path" else "TEXT"


def _value_schema(key: SettingField) -> Schema:
    first = members(schema_of(key.type))[0]
    return first.get("items", first)


def _add_flag(parser: Any, key: SettingField, default: Any) -> None:
    name = f"--{key.name}"
    first, *others = members(schema_of(key.type))
    is_list = first["type"] == "array"
    is_required = key.default is MISSING
    if key.metadata.get("positional"):
        nargs = "+" if is_list else None if is_required else "?"
        parser.add_argument(key.name, nargs=nargs, help=describe(key))
    elif first["type"] == "boolean":
        parser.add_argument(name, action="store_true", default=default, help=describe(key))
    else:
        how: dict[str, Any] = {}
        if is_list:
            nargs = "*" if key.name == "keep_columns" else "+"  # it may keep none
            how = (
                {"action": "append"} if key.metadata.get("repeats") else {"action": "extend", "nargs": nargs}
            )
        parser.add_argument(
            *filter(None, [name, key.metadata.get("alias")]),
            type=_VALUE_TYPES.get(_value_schema(key)["type"], str),
            default=default,
            required=is_required,
            metavar=placeholder(key),
            help=describe(key),
            **how,
        )
    if key.default is not False and any(member["type"] == "boolean" for member in [first, *others]):
        parser.add_argument(
            f"--no_{key.name}", action="store_false", default=SUPPRESS, dest=key.name, help=f"turn {name} off"
        )


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, indent=2)
