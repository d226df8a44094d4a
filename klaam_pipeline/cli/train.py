"""`train`: fine-tune a model. Its flags are the recipe keys, which `config.load` reads."""

from argparse import SUPPRESS, ArgumentParser
from dataclasses import dataclass, fields
from typing import Any

from klaam_pipeline.cli.flags import (
    Command,
    CommandOptions,
    SettingField,
    by_heading,
    describe,
    flag,
    placeholder,
)
from klaam_pipeline.config.defaults import VARYING_KEYS
from klaam_pipeline.config.load import load_recipe
from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.config.recipe import RECIPE_TYPES, Recipe
from klaam_pipeline.config.settings import HEADINGS, accepted_types, schema_of
from klaam_pipeline.config.training_arguments import DeclaredArguments

# With --recipe, these are the twenty flags that most people need.
_COMMON_KEYS = (
    "dataset_name", "probabilities", "output_dir", "model_name_or_path", "task", "text_column", "where",
    "max_hours", "max_seconds", "streaming", "normalization", "lm_text", "max_steps", "num_train_epochs",
    "learning_rate", "batch_seconds", "gradient_checkpointing", "use_cpu", "overwrite_output_dir",
)  # fmt: skip
_SHORT_NAMES = {"model_name_or_path": "--model"}
_ALL_KEYS_INTRODUCTION = (
    "Each flag below is also a recipe key, and so is every other field of transformers.TrainingArguments. "
    "A switch is turned off with --no_, as in --no_freeze_feature_encoder."
)


@dataclass(frozen=True, kw_only=True)
class Options(CommandOptions):
    recipe: str | None = flag(
        None, "a YAML or JSON file of settings, or the name of a corpus recipe, such as mgb3"
    )


def run(options: Options, flags: list[str]) -> None:
    recipe = load_recipe(options.recipe, flags)  # a typo is reported before torch loads
    from klaam_pipeline.training.run import run as train

    train(recipe)


def _describe_keys(lists_all: bool) -> str:
    """Return the help for the recipe keys. This parser is only for their layout."""
    keys = [*fields(DeclaredArguments), *fields(Recipe)]
    reading = [key for key in fields(CorpusOptions) if key.name not in RECIPE_TYPES]
    if lists_all:
        parser = ArgumentParser(usage=SUPPRESS, description=_ALL_KEYS_INTRODUCTION, add_help=False)
        sections = {heading: by_heading(keys)[heading] for heading in HEADINGS}
        sections |= {
            f"with --dataset_name, {heading}": group for heading, group in by_heading(reading).items()
        }
    else:
        parser = ArgumentParser(usage=SUPPRESS, epilog="--help_all lists the other flags.", add_help=False)
        by_name = {key.name: key for key in [*keys, *reading]}
        sections = {"the usual flags, which are also recipe keys": [by_name[name] for name in _COMMON_KEYS]}
    for heading, group_keys in sections.items():
        group = parser.add_argument_group(heading)
        for key in group_keys:
            names = filter(None, [f"--{key.name}", _SHORT_NAMES.get(key.name)])
            description = (
                f"{key.metadata['help']} (default: see plan)" if key.name in VARYING_KEYS else describe(key)
            )
            group.add_argument(*names, help=description, **_value_format(key))
    return parser.format_help()


def _value_format(key: SettingField) -> dict[str, Any]:
    """Return the keywords that make argparse show a switch, a list or a single value."""
    types = accepted_types(schema_of(key.type))
    if "boolean" in types:
        return {"action": "store_true"}
    return {"metavar": placeholder(key), "nargs": "+" if "array" in types else None}


COMMAND = Command(
    run=run,
    options=Options,
    usage="(--recipe FILE | --dataset_name PATH) --output_dir DIR [options]",
    examples=[
        "--dataset_name corpora/mgb3 --output_dir runs/mgb3",
        "--dataset_name corpora/mgb2 corpora/mgb3 --probabilities 0.7 0.3 --output_dir runs/mix",
        "--task classification --dataset_name corpora/adi5 --output_dir runs/adi5",
        "--recipe recipe.yaml --learning_rate 1e-4",
    ],
    takes_recipe_keys=True,
    describe_keys=_describe_keys,
)
