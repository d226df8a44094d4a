"""Merge a recipe file with flags or keywords into a Recipe, and save a Recipe as YAML."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml

from klaam_pipeline.config.corpus_lists import build_corpus_list, corpora_of_paths
from klaam_pipeline.config.data_settings import CORPUS_LISTS, CorpusEntry
from klaam_pipeline.config.options import CorpusOptions, TaskName
from klaam_pipeline.config.parse import (
    NO_VALUE,
    RawSettings,
    RawValue,
    interpret,
    is_null,
    read_flags,
    read_mapping,
    read_yaml,
)
from klaam_pipeline.config.recipe import RECIPE_TYPES, Recipe
from klaam_pipeline.config.settings import (
    BelowOne,
    PathKind,
    SettingError,
    accepted_types,
    schema_of,
    validate,
)
from klaam_pipeline.config.suggestions import nearest_setting
from klaam_pipeline.config.tasks import TASK_KEYS
from klaam_pipeline.config.training_arguments import (
    DECLARED_TYPES,
    NO_EFFECT,
    TRAINING_DEFAULTS,
    argument_type,
    installed_types,
    other_names,
)
from klaam_pipeline.errors import InputError
from klaam_pipeline.run_layout import RECIPE_NAME, RECORD_NAME, RESULTS_NAME
from klaam_pipeline.storage.outputs import write_text

logger = logging.getLogger(__name__)

_CORPUS_OPTION_TYPES: dict[str, Any] = {
    field.name: field.type for field in fields(CorpusOptions) if field.name not in RECIPE_TYPES
}
_DATASET_KEYS = ("dataset_name", "dataset_config_name", *_CORPUS_OPTION_TYPES)
_FOLDER = Path(__file__).parents[1] / "recipes"


def load_recipe(file: str | os.PathLike[str] | None, flags: Sequence[str] = ()) -> Recipe:
    """Return the recipe in `file`, overridden by command-line flags."""
    if (
        not file
        and flags
        and not flags[0].startswith("--")
        and flags[0].lower().endswith((".json", ".yaml", ".yml"))
    ):
        file, *flags = flags  # as Hugging Face scripts take a file of arguments
    base = _read_recipe(find_recipe(file)) if file else {}
    return _merge(base, read_flags(flags))


def make_recipe(
    source: str | os.PathLike[str] | Mapping[str, Any] | None, overrides: Mapping[str, Any]
) -> Recipe:
    """Return the recipe in a file or a dict, overridden by Python values.

    Args:
        source: A recipe file, a dict of the same keys, or None.
        overrides: Values that win over the source's. They have the aliases and checks of flags. An item of
            `train` or `eval` is a dict or a path. A `train` list replaces the source's `dataset_name`, and a
            `dataset_name`, which is a path or a list of paths, replaces its lists.

    Raises:
        InputError: A key is unknown, a value is not valid, or the training data is not named exactly once.
    """
    if source is None:
        base = {}
    elif isinstance(source, Mapping):
        base = read_mapping(source, "recipe")
    elif isinstance(source, str | os.PathLike):
        base = _read_recipe(find_recipe(source))
    else:
        raise InputError(f"the recipe is a {type(source).__name__}; give a file's path or a dict of settings")
    return _merge(base, read_mapping(overrides, "keyword argument"))


def _read_recipe(file: Path) -> RawSettings:
    """Return a file's settings. A run saves auto_dev, unless its release had none and held nothing out."""
    settings = read_yaml(file)
    if file.name == RECIPE_NAME and any(
        file.with_name(name).is_file() for name in (RECORD_NAME, RESULTS_NAME)
    ):
        settings.setdefault("auto_dev", RawValue(False, str(file)))
    return settings


def save_recipe(recipe: Recipe, file: Path) -> None:
    """Write a recipe that gives the same run from any folder."""
    arguments = dict(recipe.training_arguments)
    arguments.pop("resume_from_checkpoint", None)
    if arguments.get("output_dir"):
        arguments["output_dir"] = _absolute(arguments["output_dir"])

    def made_absolute(path: str, kind: PathKind) -> str:
        if kind is PathKind.BELOW_DATA_ROOT and recipe.data_root != ".":
            return path  # it moves with data_root
        return _absolute(path) if kind is PathKind.LOCAL else absolute_if_local(path)

    saved = replace(recipe, overwrite=False, overwrite_output_dir=False, training_arguments=arguments)
    write_text(file, to_yaml(saved.with_paths(made_absolute)))


def absolute_if_local(location: str) -> str:
    """Return the absolute path of a file or a folder, and a Hub id as it is."""
    return _absolute(location) if Path(location).expanduser().exists() else location


def _absolute(path: str) -> str:
    return os.path.abspath(Path(path).expanduser())  # noqa: PTH100, since resolve() would rename a link


def to_yaml(recipe: Recipe) -> str:
    """Return the text of a recipe file that loads as `recipe`, but without its Hub token."""
    settings: dict[str, Any] = {}
    for list_name in CORPUS_LISTS:
        settings[list_name] = [_changed_fields(entry) for entry in getattr(recipe, list_name)]
    for key in RECIPE_TYPES:
        settings[key] = getattr(recipe, key)
    settings = {key: value for key, value in settings.items() if value not in (None, [])}
    if recipe.declines_eval:
        settings["eval"] = []
    if recipe.dataset_name:
        settings |= _changed_fields(recipe.dataset_options)
    settings |= recipe.training_arguments
    settings.pop("hub_token", None)  # a secret, and runs get shared
    return yaml.safe_dump(settings, allow_unicode=True, sort_keys=False)


def _changed_fields(options: CorpusOptions) -> dict[str, Any]:
    values = asdict(options)
    return {
        field.name: values[field.name] for field in fields(options) if values[field.name] != field.default
    }


def _merge(base: RawSettings, overrides: RawSettings) -> Recipe:
    """Return the recipe in which `overrides` win over `base`."""
    base = _without_replaced_data(base, overrides)
    settings = _resolve_aliases(base) | _resolve_aliases(overrides)
    if "eval" in settings and is_null(settings["eval"]):  # as if left out, unlike an empty list
        del settings["eval"]
    if flag := settings.pop("overwrite_cache", None):  # klaam's
        logger.warning("%s: has no effect here: clips are cut again whenever a corpus changes", flag.where)
    try:
        recipe = _build(settings)
    except SettingError as error:
        if error.key not in settings:
            raise
        raise InputError(f"{settings[error.key].where}: {error}") from None
    if bool(recipe.train) == bool(recipe.dataset_name):
        raise InputError(
            "name the training data once: with --dataset_name PATH, or with the train list of a --recipe FILE"
        )
    if "dataset_name" not in settings or is_null(settings["dataset_name"]):
        _refuse_corpus_options(base | overrides)
    for key, raw in settings.items():
        if reason := _why_no_effect(key, recipe):
            logger.warning("%s: %s has no effect here: %s", raw.where, key, reason)
    return recipe


def _why_no_effect(key: str, recipe: Recipe) -> str | None:
    has_default_value = key in RECIPE_TYPES and getattr(recipe, key) == getattr(Recipe, key)
    return None if has_default_value else (NO_EFFECT | recipe.task_keys.without_effect).get(key)


def _without_replaced_data(base: RawSettings, overrides: RawSettings) -> RawSettings:
    """Return `base` without its training data, if `overrides` name the data in the other way."""
    replaced: list[str] = []
    if "dataset_name" in overrides and not is_null(overrides["dataset_name"]):
        replaced += ["train", "probabilities"]
        if "eval" in base and base["eval"].value != []:  # an empty list is not about the old corpora
            replaced.append("eval")
    if "train" in overrides and not is_null(overrides["train"]):
        replaced += [*_DATASET_KEYS, "probabilities"]
    return {key: raw for key, raw in base.items() if key not in replaced}


def _resolve_aliases(settings: RawSettings) -> RawSettings:
    """Return the settings under their main names, with `--no_key` as a `key` that is false."""
    aliases = other_names()
    resolved: RawSettings = {}
    for name, raw in settings.items():
        if name == "no_eval" and raw.value in (NO_VALUE, True):
            resolved["eval"] = RawValue([], raw.where)
            continue
        if name.startswith("no_") and raw.value is NO_VALUE:
            negated = name.removeprefix("no_")
            negated = aliases.get(negated, negated)
            if "boolean" in accepted_types(schema_of(_type_of(negated))):
                resolved[negated] = RawValue(False, raw.where)
                continue
        key = aliases.get(name, name)
        if key != name and key in settings:
            raise InputError(f"{raw.where}: {name} is also set as {key} at {settings[key].where}; remove one")
        if name == "warmup_ratio":
            _require_ratio(name, raw)
        if key == "resume_from_checkpoint" and isinstance(raw.value, bool):  # as Trainer.train takes it
            raw = RawValue("last" if raw.value else None, raw.where)
        resolved[key] = raw
    return resolved


def _require_ratio(name: str, raw: RawValue) -> None:
    """Refuse a ratio of 1 or more, which warmup_steps would read as a number of steps."""
    try:
        validate(name, interpret(name, raw, BelowOne), BelowOne)
    except SettingError as error:
        raise InputError(f"{raw.where}: {error}") from None


def _build(settings: RawSettings) -> Recipe:
    """Sort the settings into the parts of a Recipe, which checks them."""
    recipe_fields: dict[str, Any] = {}
    corpus_options: dict[str, Any] = {}
    training_arguments = dict(TRAINING_DEFAULTS)
    paths: list[str] = []
    for key, raw in settings.items():
        if key == "dataset_name" and isinstance(raw.value, list):
            paths = [validate(key, interpret(key, item, str), str) for item in raw.value]
            recipe_fields[key] = paths[0] if paths else None
            continue
        if key in CORPUS_LISTS:
            recipe_fields[key] = build_corpus_list(key, raw)
            continue
        annotation = _type_of(key)
        if annotation is None:
            raise InputError(f"{raw.where}: {key} is not a setting; {_advice_for_unknown_key(key)}")
        value = interpret(key, raw, annotation)
        if key in RECIPE_TYPES:
            recipe_fields[key] = value
        elif key in _CORPUS_OPTION_TYPES:
            corpus_options[key] = value
        else:
            training_arguments[key] = value
    if "learning_rate" not in settings:
        task = validate("task", recipe_fields.get("task", Recipe.task), TaskName)
        training_arguments["learning_rate"] = TASK_KEYS[task].learning_rate
    if len(paths) > 1 and not recipe_fields.get("train"):
        config = recipe_fields.pop("dataset_config_name", None)
        template = CorpusEntry(path="", **{**corpus_options, "config": config})
        data_root = validate("data_root", recipe_fields.get("data_root", "."), str)
        recipe_fields |= {"train": corpora_of_paths(paths, template, data_root), "dataset_name": None}
        corpus_options = {}
    return Recipe(
        training_arguments=training_arguments,
        dataset_options=CorpusOptions(**corpus_options),
        given=frozenset(settings),
        **recipe_fields,
    )


def _type_of(key: str) -> Any | None:
    """Return the annotation of a top-level key, or None if there is no such key."""
    return RECIPE_TYPES.get(key) or _CORPUS_OPTION_TYPES.get(key) or argument_type(key)


def _advice_for_unknown_key(key: str) -> str:
    known = [*CORPUS_LISTS, *RECIPE_TYPES, *_CORPUS_OPTION_TYPES, *(DECLARED_TYPES | installed_types())]
    nearest = nearest_setting(key, known)
    if nearest:
        return f"did you mean {nearest!r}?"
    return "see klaam-pipeline train --help for the settings"


def _refuse_corpus_options(settings: RawSettings) -> None:
    """Refuse top-level options for reading a corpus, when there is no dataset_name to apply them to."""
    for key, raw in settings.items():
        if key in _CORPUS_OPTION_TYPES and not is_null(raw):
            raise InputError(
                f"{raw.where}: {key} applies to dataset_name, which is not set; put it on a corpus entry in "
                f"the train or eval list, as in {{path: corpora/mgb3, {key}: ...}}"
            )


def recipe_names() -> list[str]:
    """Return the names of the recipes that come with the package."""
    return sorted(file.stem for file in _FOLDER.glob("*.yaml"))


def find_recipe(recipe: str | os.PathLike[str]) -> Path:
    """Return the file that `--recipe` names.

    A file in the working directory wins over a packaged recipe of the same name. A folder does not, since
    corpora and runs are often named after their recipe.
    """
    written = os.fspath(recipe)
    path = Path(written).expanduser()
    is_bare_name = written == path.stem
    if not is_bare_name or path.is_file():
        return path
    names = recipe_names()
    if written in names:
        return _FOLDER / f"{written}.yaml"
    found = "is a folder, and not a recipe's name" if path.is_dir() else "is no file, and no recipe's name"
    advice = f"give a YAML file, or one of {', '.join(names)}"
    if nearest := get_close_matches(written.lower().replace("-", ""), names, n=1):
        advice = f"did you mean {nearest[0]!r}? Or {advice}"
    raise InputError(f"{written}: {found}; {advice}")
