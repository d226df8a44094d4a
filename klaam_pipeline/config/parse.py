"""Read settings from YAML, flags or Python values, and remember where each was written.

Scalars stay text until their key's type is known, because PyYAML would read 3e-5 as a string and `no` as
False. It would also let a repeated key win.
"""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from klaam_pipeline.config.settings import Schema, accepted_types, advice_for, members, schema_of
from klaam_pipeline.errors import InputError
from klaam_pipeline.files import read_lines

MAX_RECIPE_BYTES = 2**20
MAX_DEPTH = 20
MAX_VALUES = 100_000  # YAML aliases can multiply a small file
NO_VALUE = object()  # the value of a flag that stands alone, such as --use_cpu
_REPEATABLE_FLAGS = ("where", "dataset_name")
# Their values are compared with a corpus's text, in which 1.10 is not 1.1.
_TEXT_MAPPINGS = ("where", "replacements")


@dataclass(frozen=True)
class RawValue:
    """A setting's value before it is given its type."""

    value: Any  # text, None, NO_VALUE, a Python scalar, or a list or dict of RawValue
    where: str  # for messages: "recipe.yaml:3", "--seed" or "keyword argument"


RawSettings = dict[str, RawValue]


def read_yaml(file: Path) -> RawSettings:
    """Return the settings in a YAML or JSON file."""
    text = "\n".join(read_lines(file, MAX_RECIPE_BYTES))
    if file.suffix.lower() == ".json":
        text = text.replace("\t", " ")  # JSON is YAML, except that tabs may indent it
    try:
        _require_shallow(text, file)
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{file}:{mark.line + 1}" if mark else file
        problem = getattr(error, "problem", None) or "it holds a control character"
        raise InputError(
            f"{where}: is not valid YAML ({problem}); check the indentation and quotes"
        ) from None
    if root is None:
        return {}
    settings = _from_node(root, file, node_counter=count(), depth=0).value
    if not isinstance(settings, dict):
        raise InputError(f"{file}:1: is not a recipe; write one `key: value` on each line")
    return settings


def read_flags(words: Sequence[str]) -> RawSettings:
    """Return the settings in `--key value`, `--key=value`, `--key one two` and a bare `--key`.

    The last of a repeated flag wins, but the values of `--where` and `--dataset_name` add up.
    """
    values_by_name: dict[str, list[str]] = {}
    current_values = None
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            name = name.replace("-", "_")
            current_values = values_by_name.get(name, []) if name in _REPEATABLE_FLAGS else []
            if equals:
                current_values.append(value)
            values_by_name[name] = current_values
        elif current_values is None:
            raise InputError(
                f"{word}: is not a flag; give a recipe as --recipe FILE, and settings as --key value"
            )
        else:
            current_values.append(word)
    return {name: _from_flag(f"--{name}", values) for name, values in values_by_name.items()}


def read_mapping(settings: Mapping[str, Any], where: str) -> RawSettings:
    """Return the settings in a dict of Python values. Messages about them begin with `where`."""
    return {str(key): _from_python(value, where, depth=1) for key, value in settings.items()}


def _from_flag(flag: str, values: list[str]) -> RawValue:
    if not values:
        return RawValue(NO_VALUE, flag)
    if len(values) == 1:
        return RawValue(values[0], flag)
    return RawValue([RawValue(value, flag) for value in values], flag)


def _from_python(value: Any, where: str, depth: int) -> RawValue:
    if depth > MAX_DEPTH:
        raise InputError(f"{where}: nests deeper than {MAX_DEPTH} levels; a recipe's keys are flat")
    if isinstance(value, Mapping):
        items = {str(key): _from_python(item, where, depth + 1) for key, item in value.items()}
        return RawValue(items, where)
    if isinstance(value, list | tuple):
        return RawValue([_from_python(item, where, depth + 1) for item in value], where)
    if isinstance(value, os.PathLike):
        return RawValue(os.fspath(value), where)
    if hasattr(value, "tolist"):  # a NumPy or torch number or array
        return _from_python(value.tolist(), where, depth + 1)
    return RawValue(value, where)


def _require_shallow(text: str, file: Path) -> None:
    """Refuse deep nesting before PyYAML's recursive composer overflows the stack."""
    depth = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > MAX_DEPTH:
            raise InputError(f"{file}: nests deeper than {MAX_DEPTH} levels; a recipe's keys are flat")


def _from_node(node: yaml.Node, file: Path, node_counter: Iterator[int], depth: int) -> RawValue:
    where = f"{file}:{node.start_mark.line + 1}"
    if depth > MAX_DEPTH or next(node_counter) > MAX_VALUES:
        raise InputError(
            f"{where}: expands past {MAX_DEPTH} levels or {MAX_VALUES:,} values; write it without aliases"
        )
    if isinstance(node, yaml.ScalarNode):
        return RawValue(None if node.tag.endswith(":null") else node.value, where)
    if isinstance(node, yaml.SequenceNode):
        return RawValue([_from_node(item, file, node_counter, depth + 1) for item in node.value], where)
    items: RawSettings = {}
    for key_node, value_node in node.value:
        key_where = f"{file}:{key_node.start_mark.line + 1}"
        if not isinstance(key_node, yaml.ScalarNode):
            raise InputError(f"{key_where}: has a list or mapping as a key; write `key: value`")
        key = key_node.value.replace("-", "_") if depth == 0 else key_node.value
        if key in items:
            raise InputError(f"{key_where}: {key} is also set at {items[key].where}; remove one")
        value = _from_node(value_node, file, node_counter, depth + 1).value
        items[key] = RawValue(value, key_where)
    return RawValue(items, where)


def is_null(raw: RawValue) -> bool:
    """Return whether the value unsets its key."""
    return raw.value is None or (isinstance(raw.value, str) and raw.value in ("null", "None"))


def interpret(key: str, raw: RawValue, annotation: Any) -> Any:
    """Return the Python value that `raw` stands for, in a setting of the annotated type.

    This covers the conventions that pydantic lacks: a bare flag is true, `null` is None, 2e4 is a whole
    number, and one value stands for a list of one. It checks neither types nor ranges.
    """
    return _interpret(key, raw, schema_of(annotation))


def _interpret(key: str, raw: RawValue, schema: Schema) -> Any:
    types = accepted_types(schema)
    if raw.value is NO_VALUE:
        if "boolean" not in types:
            raise InputError(f"{raw.where}: {key} has no value; {advice_for(schema)}")
        return True
    if is_null(raw):
        return None
    if "array" in types and (isinstance(raw.value, list) or "string" not in types):
        item_schema = next(member["items"] for member in members(schema) if "items" in member)
        items = raw.value if isinstance(raw.value, list) else [raw]
        return [_interpret(key, item, item_schema) for item in items]
    if not isinstance(raw.value, str):
        return _as_json_value(raw, keeps_text=key in _TEXT_MAPPINGS)
    if "object" in types and raw.value.startswith("{"):
        return _parse_json(key, raw)
    return _parse_scalar(raw.value, types)


def _parse_scalar(text: str, types: set[str]) -> Any:
    if "boolean" in types and text.lower() in ("true", "false"):
        return text.lower() == "true"
    if types & {"integer", "number"}:
        with suppress(ValueError):
            return int(text)
        with suppress(ValueError):
            return float(text.replace(".inf", "inf"))  # YAML's way to write infinity
    return text


def _parse_json(key: str, raw: RawValue) -> Any:
    try:
        return json.loads(raw.value)
    except (ValueError, RecursionError):
        raise InputError(f'{raw.where}: {key} is not valid JSON; write it as {{"name": 0.1}}') from None


def _as_json_value(raw: RawValue, keeps_text: bool) -> Any:
    """Return a value whose items have no declared types, with numbers and booleans read as in JSON."""
    if isinstance(raw.value, list):
        return [_as_json_value(item, keeps_text) for item in raw.value]
    if isinstance(raw.value, dict):
        return {key: _as_json_value(item, keeps_text) for key, item in raw.value.items()}
    if isinstance(raw.value, str) and not keeps_text:
        with suppress(ValueError, RecursionError):
            return json.loads(raw.value.lower())
    return raw.value
