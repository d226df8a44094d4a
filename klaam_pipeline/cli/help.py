"""The layout of --help, and the flags that come from the fields of a settings class."""

from argparse import SUPPRESS, Action, ArgumentParser, Namespace
from collections.abc import Iterable, Sequence
from dataclasses import Field, fields
from typing import Any, NoReturn

from klaam_pipeline.config import help_groups
from klaam_pipeline.config.constraints import Alternative, accepted_types, alternatives
from klaam_pipeline.config.defaults import VARYING_KEYS
from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.config.recipe import RECIPE_TYPES, Recipe
from klaam_pipeline.config.training_arguments import DeclaredArguments
from klaam_pipeline.errors import InputError

PROGRAM = "klaam-pipeline"

_RECIPE_KEYS_INTRODUCTION = (
    "Each flag below is also a recipe key, and so is every other field of transformers.TrainingArguments. "
    "A switch is turned off with --no_, as in --no_freeze_feature_encoder."
)
_SHORT_NAMES = {"model_name_or_path": "--model"}


class Parser(ArgumentParser):
    """A parser whose help starts with examples, and which raises InputError instead of exiting."""

    def __init__(self, *, examples: Sequence[str], lists_recipe_keys: bool = False, **keywords: Any) -> None:
        super().__init__(**keywords)
        self._examples = examples
        self._lists_recipe_keys = lists_recipe_keys

    def format_help(self) -> str:
        heading = "example:" if len(self._examples) == 1 else "examples:"
        example_lines = "".join(f"  {PROGRAM} {example}\n" for example in self._examples)
        sections = [f"{heading}\n{example_lines}", super().format_help()]
        if self._lists_recipe_keys:
            sections.append(_format_recipe_keys())
        return "\n".join(sections)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see {self.prog} --help")


class PrintVersion(Action):
    """Prints the installed version. argparse's own action would look it up before every command."""

    def __call__(self, parser: ArgumentParser, namespace: Namespace, *_: Any, **__: Any) -> NoReturn:
        from importlib.metadata import PackageNotFoundError, version

        try:
            print(f"{PROGRAM} {version(PROGRAM)}")
        except PackageNotFoundError:
            print(f"{PROGRAM} (running from a source folder, not installed)")
        parser.exit()


def add_setting_flags(parser: ArgumentParser, settings: Iterable[Field[Any]]) -> None:
    """Add a flag for each field, under the field's heading. The settings class checks the values."""
    for heading, group_fields in _by_heading(settings).items():
        group = parser.add_argument_group(heading)
        for field in group_fields:
            flag = f"--{field.name}"
            value_type = _first_type(field).type
            if value_type is list:
                group.add_argument(flag, nargs="*", metavar="NAME", help=field.metadata["help"])
                continue
            description = field.metadata["help"]
            if value_type is bool:
                group.add_argument(flag, action="store_true", default=field.default, help=description)
                group.add_argument(
                    f"--no_{field.name}",
                    action="store_false",
                    default=field.default,
                    dest=field.name,
                    help=f"turn {flag} off",
                )
                continue
            if field.default is not None:
                description += " (default: %(default)s)"  # a command may change it
            group.add_argument(
                flag, type=value_type, default=field.default, metavar=_placeholder(field), help=description
            )


def _format_recipe_keys() -> str:
    """Return the help for the recipe keys. The parser is only for layout: config.load reads these flags."""
    parser = ArgumentParser(usage=SUPPRESS, description=_RECIPE_KEYS_INTRODUCTION, add_help=False)
    recipe_keys = _by_heading([*fields(DeclaredArguments), *fields(Recipe)])
    sections = {heading: recipe_keys[heading] for heading in help_groups.IN_ORDER}
    reading = [field for field in fields(CorpusOptions) if field.name not in RECIPE_TYPES]
    for heading, group_fields in _by_heading(reading).items():
        sections[f"with --dataset_name, {heading}"] = group_fields
    for heading, group_fields in sections.items():
        group = parser.add_argument_group(heading)
        for field in group_fields:
            flags = [f"--{field.name}"]
            if field.name in _SHORT_NAMES:
                flags.append(_SHORT_NAMES[field.name])
            group.add_argument(*flags, help=_describe(field), **_value_format(field))
    return parser.format_help()


def _by_heading(settings: Iterable[Field[Any]]) -> dict[str, list[Field[Any]]]:
    groups: dict[str, list[Field[Any]]] = {}
    for field in settings:
        if "group" in field.metadata:
            groups.setdefault(field.metadata["group"], []).append(field)
    return groups


def _describe(field: Field[Any]) -> str:
    description: str = field.metadata["help"]
    if field.name in VARYING_KEYS:
        return f"{description} (default: see plan)"
    if field.default is None or field.default is False:
        return description
    default = "on" if field.default is True else field.default
    return f"{description} (default: {default})"


def _value_format(field: Field[Any]) -> dict[str, Any]:
    """Return the keywords that make argparse show a switch, a list or a single value."""
    types = accepted_types(field.type)
    if bool in types:
        return {"action": "store_true"}
    return {"metavar": _placeholder(field), "nargs": "+" if list in types else None}


def _first_type(field: Field[Any]) -> Alternative:
    annotation: Any = field.type
    return alternatives(annotation)[0]


def _placeholder(field: Field[Any]) -> str:
    """Return what stands for the flag's value in --help: its choices, or a word for its type."""
    alternative = _first_type(field)
    if alternative.type is list:
        alternative = alternatives(alternative.item)[0]
    if alternative.choices:
        return "{" + ",".join(alternative.choices) + "}"
    if alternative.type is int:
        return "N"
    if alternative.type is float:
        return "NUMBER"
    last_word = field.name.rpartition("_")[2]
    return last_word.upper() if last_word in ("dir", "path", "column", "name", "file") else "TEXT"
