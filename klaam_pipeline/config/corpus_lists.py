"""Build the corpora of a recipe's `train` and `eval` lists."""

import os
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from klaam_pipeline.config.data_settings import CorpusEntry, default_name
from klaam_pipeline.config.parse import RawSettings, RawValue, interpret, is_null
from klaam_pipeline.config.recipe import RECIPE_TYPES
from klaam_pipeline.config.settings import SettingError
from klaam_pipeline.config.suggestions import nearest_setting
from klaam_pipeline.errors import InputError

_ENTRY_TYPES: dict[str, Any] = {field.name: field.type for field in fields(CorpusEntry)}
_EXAMPLE = "{name: egyptian, path: corpora/mgb3}"
_GENERIC_NAMES = (
    "train", "dev", "test", "validation", "validated", "data", "manifest", "metadata", "train_manifest",
)  # fmt: skip
_MAX_NAME_PARTS = 3


def build_corpus_list(list_name: str, raw: RawValue) -> tuple[CorpusEntry, ...]:
    """Return the corpora under `train` or `eval`, each with a name that no other in the list has."""
    if is_null(raw) or raw.value == "[]":  # a flag's value is text
        return ()
    if not isinstance(raw.value, list):
        raise InputError(f"{raw.where}: {list_name} is not a list; write it as [{_EXAMPLE}]")
    entries: list[CorpusEntry] = []
    for item in raw.value:
        entry = _build_entry(list_name, item)
        if any(entry.name == earlier.name for earlier in entries):
            raise InputError(
                f"{item.where}: {list_name} has two corpora named {entry.name}; give each its own name"
            )
        if entries and (entry.probability is None) != (entries[0].probability is None):
            raise InputError(
                f"{item.where}: only some corpora have a probability; give one to all or to none"
            )
        entries.append(entry)
    return tuple(entries)


def corpora_of_paths(paths: Sequence[str], template: CorpusEntry, data_root: str) -> tuple[CorpusEntry, ...]:
    """Return the corpora of a `dataset_name` that lists several, each with the options of `template`."""
    root = Path(data_root).expanduser()
    seen: dict[str, str] = {}
    for path in paths:
        location = os.path.realpath(root / Path(path).expanduser())
        if location in seen:
            raise SettingError(
                f"dataset_name has the same corpus twice, as {seen[location]} and {path}; remove one, and "
                "weight it with probabilities",
                "dataset_name",
            )
        seen[location] = path
    names = _distinct_names([Path(os.path.abspath(root / Path(path).expanduser())) for path in paths])  # noqa: PTH100
    return tuple(replace(template, path=path, name=name) for path, name in zip(paths, names, strict=True))


def _distinct_names(paths: Sequence[Path]) -> list[str]:
    """Name each corpus by the shortest end of its path that tells it from the others."""
    options = [_possible_names(path) for path in paths]
    names: list[str] = []
    for number, own in enumerate(options):
        taken = {name for other in options if other is not own for name in other}.union(names)
        free = (name for name in own if name not in taken)
        names.append(next(free, f"{own[0]}_{number + 1}"))
    return names


def _possible_names(path: Path) -> list[str]:
    """Return longer and longer ends of a path. A name such as train.tsv says less than its folder's."""
    parts = [*path.parent.parts[1:], path.name if path.is_dir() else path.stem]
    endings = [parts[:-1], parts] if parts[-1].lower() in _GENERIC_NAMES and parts[:-1] else [parts]
    lengths = range(1, _MAX_NAME_PARTS + 1)
    return ["_".join(ending[-length - extra :]) for length in lengths for extra, ending in enumerate(endings)]


def _build_entry(list_name: str, item: RawValue) -> CorpusEntry:
    """Return the corpus that a mapping describes, or that a path alone names."""
    settings: RawSettings = item.value if isinstance(item.value, dict) else {"path": item}
    known_types = dict(_ENTRY_TYPES)
    if list_name == "eval":
        del known_types["probability"]
        del known_types["balance_by"]
    values = {}
    for key, raw in settings.items():
        if key not in known_types:
            advice = _advice_for_unknown_key(key, list(known_types))
            raise InputError(f"{raw.where}: {key} is not a setting of a corpus in {list_name}; {advice}")
        values[key] = interpret(key, raw, known_types[key])
    if "path" not in values:
        raise InputError(f"{item.where}: this corpus has no path; write it as {_EXAMPLE}")
    try:
        entry = CorpusEntry(**values)
    except SettingError as error:
        raise InputError(f"{settings.get(error.key, item).where}: {error}") from None
    return replace(entry, name=entry.name or default_name(entry.path))


def _advice_for_unknown_key(key: str, known: list[str]) -> str:
    if key in RECIPE_TYPES and not key.startswith("dataset_"):
        return "move it to the top level of the recipe, where it applies to every corpus"
    nearest = nearest_setting(key, known)
    if nearest:
        return f"did you mean {nearest!r}?"
    return f"use one of {', '.join(known)}"
