"""Settings as they are written, in YAML or as flags.

Scalars stay text until their key's type is known. PyYAML's own typing reads 3e-5 as a string and `no` as
False, and lets a repeated key win.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from klaam_pipeline.errors import InputError
from klaam_pipeline.files import read_lines

MAX_RECIPE_BYTES = 2**20
MAX_DEPTH = 20
MAX_VALUES = 100_000  # aliases can multiply a small file


@dataclass(frozen=True)
class RawValue:
    value: "str | list[RawValue] | dict[str, RawValue] | None"  # None is a flag with no value
    where: str


def read_yaml(file: Path) -> dict[str, RawValue]:
    text = "\n".join(read_lines(file, MAX_RECIPE_BYTES))
    if file.suffix.lower() == ".json":
        text = text.replace("\t", " ")  # JSON is YAML, but for the tabs that may indent it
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
    settings = _convert(root, file, count(), 0).value if root else {}
    if not isinstance(settings, dict):
        raise InputError(f"{file}:1: is not a recipe; write one `key: value` a line")
    return settings


def read_flags(words: Sequence[str]) -> dict[str, RawValue]:
    """`--key value`, `--key=value`, `--key one two` and a bare `--key`. The last of a repeated flag wins."""
    flags: dict[str, list[str]] = {}
    values = None
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            values = flags[name.replace("-", "_")] = [value] if equals else []
        elif values is None:
            raise InputError(
                f"{word}: is not a flag; give a recipe as --recipe FILE, and settings as --key value"
            )
        else:
            values.append(word)
    settings = {}
    for name, values in flags.items():
        items = [RawValue(value, f"--{name}") for value in values]
        settings[name] = items[0] if len(items) == 1 else RawValue(items or None, f"--{name}")
    return settings


def read_mapping(settings: Mapping[str, Any], where: str) -> dict[str, RawValue]:
    """Return Python values as they would be written in a recipe."""
    return {str(key): _from_python(value, where) for key, value in settings.items()}


def _from_python(value: Any, where: str) -> RawValue:
    if isinstance(value, Mapping):
        return RawValue(read_mapping(value, where), where)
    if isinstance(value, list | tuple):
        return RawValue([_from_python(item, where) for item in value], where)
    return RawValue("null" if value is None else str(value), where)


def _require_shallow(text: str, file: Path) -> None:
    depth = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise InputError(f"{file}: nests deeper than {MAX_DEPTH} levels; a recipe's keys are flat")


def _convert(node: yaml.Node, file: Path, seen: Iterator[int], depth: int) -> RawValue:
    where = f"{file}:{node.start_mark.line + 1}"
    if depth > MAX_DEPTH or next(seen) > MAX_VALUES:
        raise InputError(
            f"{where}: expands past {MAX_DEPTH} levels or {MAX_VALUES:,} values; write it without aliases"
        )
    if isinstance(node, yaml.SequenceNode):
        return RawValue([_convert(item, file, seen, depth + 1) for item in node.value], where)
    if not isinstance(node, yaml.MappingNode):
        return RawValue("null" if node.tag.endswith(":null") else node.value, where)
    items: dict[str, RawValue] = {}
    for key, value in node.value:
        key_where = f"{file}:{key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode):
            raise InputError(f"{key_where}: has a list or mapping as a key; write `key: value`")
        name = key.value.replace("-", "_") if depth == 0 else key.value
        if name in items:
            raise InputError(f"{key_where}: {name} is also set at {items[name].where}; remove one")
        items[name] = RawValue(_convert(value, file, seen, depth + 1).value, key_where)
    return RawValue(items, where)
