"""Merging a recipe file with flags, and saving the result."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import Field, asdict, fields, replace
from pathlib import Path
from typing import Any

import yaml

from klaam_pipeline.config.parse import RawValue, read_flags, read_mapping, read_yaml
from klaam_pipeline.config.recipe import TRAINING_DEFAULTS, CorpusEntry, Recipe, default_name
from klaam_pipeline.config.training_arguments import UNSUPPORTED, other_names, trainer_keys
from klaam_pipeline.config.values import typed
from klaam_pipeline.errors import InputError, suggestion
from klaam_pipeline.files import write_text

_LISTS = ("train", "eval")
_WAVEFORM_AUGMENTATION = ("speed_perturbation", "gain_db", "noise_dir", "reverb_dir", "telephone_prob")
# Keys by the ending of their name, with the lowest and highest value of each.
_RANGES = {
    r"dropout|layerdrop|_prob|probability|align_score": (0, 1),
    r"warmup_ratio": (0, 0.999),  # 1 would be read as one step
    r"speed_perturbation": (0.5, 2),
    r"gain_db": (0, 40),
    r"snr_db": (-40, 100),
    r"seed|learning_rate|warmup_steps|dataloader_num_workers|freeze_layers|encoder_steps": (0, 2**32 - 1),
    r"accumulation_steps|batch_size|num_hidden_layers|mask_\w+_length|_samples|patience|_dim": (1, math.inf),
    r"output_hidden_size|adapter_(layers|kernel_size|stride)|average_checkpoints": (1, math.inf),
    r"num_train_epochs|batch_seconds": (1e-6, math.inf),
}


def load_recipe(file: str | os.PathLike[str] | None, flags: Sequence[str] = ()) -> Recipe:
    """Return the recipe in `file`, overridden by command-line flags."""
    if not file and flags and flags[0].lower().endswith((".json", ".yaml", ".yml")):
        file, *flags = flags  # as Hugging Face scripts take a file of arguments
    return _build(read_yaml(Path(file)) if file else {}, read_flags(flags))


def make_recipe(
    source: str | os.PathLike[str] | Mapping[str, Any] | None, overrides: Mapping[str, Any]
) -> Recipe:
    """Return the recipe in a file or a dict, overridden by Python values."""
    if isinstance(source, Mapping):
        base = read_mapping(source, "the recipe")
    else:
        base = read_yaml(Path(source)) if source else {}
    return _build(base, read_mapping(overrides, "keyword argument"))


def _build(base: dict[str, RawValue], overrides: dict[str, RawValue]) -> Recipe:
    own = {field.name: _annotation(field) for field in fields(Recipe) if field.metadata}
    known = trainer_keys() | own
    in_file = _by_own_names(base, known)
    in_flags = _by_own_names(overrides, known)
    if "dataset_name" in in_flags:
        in_file = {key: value for key, value in in_file.items() if key not in _LISTS}
    if "train" in in_flags:
        in_file.pop("dataset_name", None)
    written = in_file | in_flags
    corpora = {key: _corpora(key, written.pop(key)) for key in _LISTS if key in written}
    values = _typed_values(written, known, also_known=_LISTS)
    for key, (refused, instead) in UNSUPPORTED.items():
        if values.get(key) == refused:
            raise InputError(f"{written[key].where}: {key} cannot be {str(refused).lower()} here; {instead}")

    recipe = Recipe(
        train=corpora.get("train", ()),
        eval=corpora.get("eval", ()),
        training_arguments=TRAINING_DEFAULTS
        | {key: value for key, value in values.items() if key not in own},
        **{key: value for key, value in values.items() if key in own},
    )
    _require_consistent(recipe, written)
    return recipe


def save_recipe(recipe: Recipe, file: Path) -> None:
    """Write a recipe that gives the same run from any folder."""
    data_root = str(Path(recipe.data_root).expanduser().resolve())
    arguments = {k: v for k, v in recipe.training_arguments.items() if k != "resume_from_checkpoint"}
    recipe = replace(recipe, data_root=data_root, overwrite_output_dir=False, training_arguments=arguments)
    write_text(file, to_yaml(recipe))


def to_yaml(recipe: Recipe) -> str:
    settings = asdict(recipe)
    arguments = settings.pop("training_arguments")
    arguments.pop("hub_token", None)  # a secret, and runs get shared
    usual = asdict(CorpusEntry(""))
    for key in _LISTS:
        settings[key] = [{k: v for k, v in entry.items() if v != usual[k]} for entry in settings[key]]
    settings = {key: value for key, value in settings.items() if value not in (None, [])}
    return yaml.safe_dump(settings | arguments, allow_unicode=True, sort_keys=False)


def _by_own_names(written: dict[str, RawValue], known: dict[str, str]) -> dict[str, RawValue]:
    """With `--no_key` as false, and keys that have two names under one."""
    renamed: dict[str, RawValue] = {}
    for name, item in written.items():
        negated = other_names().get(name[3:], name[3:])
        if name.startswith("no_") and item.value is None and "bool" in known.get(negated, ""):
            renamed[negated] = RawValue("false", item.where)
            continue
        if name == "warmup_ratio":
            _typed_values({name: item}, {name: "float"})
        key = other_names().get(name, name)
        if key != name and key in written:
            raise InputError(f"{item.where}: {name} is also set as {key} at {written[key].where}; remove one")
        renamed[key] = item
    return renamed


def _require_consistent(recipe: Recipe, written: dict[str, RawValue]) -> None:
    if bool(recipe.train) == bool(recipe.dataset_name):
        raise InputError(
            "name the training data once: with --dataset_name PATH, or with a recipe's train list"
        )
    if recipe.training_arguments["max_steps"] == 0:
        raise InputError(
            f"{written['max_steps'].where}: max_steps is 0; give 1 or more, or -1 to count epochs"
        )
    if recipe.cache_frozen_layers:
        _require_cacheable(recipe, written)
    if recipe.noise_min_snr_db > recipe.noise_max_snr_db:
        raise InputError(
            f"noise_min_snr_db is {recipe.noise_min_snr_db:g}, and noise_max_snr_db only "
            f"{recipe.noise_max_snr_db:g}; raise the one or lower the other"
        )


def _require_cacheable(recipe: Recipe, written: dict[str, RawValue]) -> None:
    if not recipe.freeze_layers:
        raise InputError(
            f"{written['cache_frozen_layers'].where}: cache_frozen_layers is set, but no layer is frozen; "
            "set freeze_layers too"
        )
    for key in _WAVEFORM_AUGMENTATION:
        value = getattr(recipe, key)
        if value and value != [1.0]:
            raise InputError(
                f"{written[key].where}: {key} changes the waveform, which cache_frozen_layers encodes only "
                "once; remove one of them, and augment cached frames with mask_time_prob"
            )


def _annotation(field: Field[Any]) -> str:
    return field.type.__name__ if isinstance(field.type, type) else str(field.type)


def _typed_values(
    written: dict[str, RawValue], known: dict[str, str], also_known: Sequence[str] = ()
) -> dict[str, Any]:
    values = {}
    for key, item in written.items():
        if key not in known:
            raise InputError(
                f"{item.where}: {key} is not a setting; {suggestion(key, [*known, *also_known])}"
            )
        value = values[key] = typed(key, item, known[key])
        for number in value if isinstance(value, list) else [value]:
            _require_in_range(key, number, item.where)
    return values


def _require_in_range(key: str, value: Any, where: str) -> None:
    for endings, (low, high) in _RANGES.items():
        if re.search(f"({endings})$", key) and type(value) in (int, float) and not low <= value <= high:
            one_sided = f"of at least {low:g}" if value < low else f"of at most {high}"
            wanted = f"from {low:g} to {high:g}" if high <= 100 else one_sided
            raise InputError(f"{where}: {key} is {value:g}; give a number {wanted}")


def _corpora(key: str, written: RawValue) -> tuple[CorpusEntry, ...]:
    example = "write each corpus in the recipe as `- {name: egyptian, path: corpora/mgb3}`"
    if not isinstance(written.value, list):
        raise InputError(f"{written.where}: {key} is not a list; {example}")
    known = {field.name: _annotation(field) for field in fields(CorpusEntry)}
    if key == "eval":
        del known["probability"]
    entries: dict[str, CorpusEntry] = {}
    for item in written.value:
        values = _typed_values(item.value, known) if isinstance(item.value, dict) else {}
        if isinstance(item.value, str):
            values = {"path": item.value}
        if "path" not in values:
            raise InputError(f"{item.where}: this corpus has no path; {example}")
        try:
            entry = CorpusEntry(**values)
        except InputError as error:
            raise InputError(f"{item.where}: {error}") from None
        name = entry.name or default_name(entry.path)
        if name in entries:
            raise InputError(f"{item.where}: {key} has two corpora named {name}; give each its own name")
        if entries and (entry.probability is None) != (next(iter(entries.values())).probability is None):
            raise InputError(
                f"{item.where}: only some corpora have a probability; give one to all or to none"
            )
        entries[name] = replace(entry, name=name)
    return tuple(entries.values())
