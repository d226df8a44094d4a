from dataclasses import fields

import pytest

from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.config.recipe import RECIPE_TYPES
from klaam_pipeline.config.suggestions import nearest_setting
from klaam_pipeline.config.training_arguments import DECLARED_TYPES

RECIPE_KEYS = [*RECIPE_TYPES, *DECLARED_TYPES, *(field.name for field in fields(CorpusOptions))]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("lr", "learning_rate"),
        ("epochs", "num_train_epochs"),
        ("batch_size", "batch_seconds"),
        ("split", "train_split_name"),
        ("max_duration_in_seconds", "max_seconds"),
        ("text_column_name", "text_column"),
        ("Learning_Rate", "learning_rate"),
        ("wieght_decay", "weight_decay"),
        ("patience", "early_stopping_patience"),
    ],
)
def test_an_alias_or_a_typo_suggests_its_setting(name, expected):
    assert nearest_setting(name, RECIPE_KEYS) == expected


@pytest.mark.parametrize("name", ["", "x", "colour", "verbose", "do_lower_case", "save_safetensors"])
def test_nothing_is_suggested_when_nothing_is_near(name):
    assert nearest_setting(name, RECIPE_KEYS) is None


def test_an_alias_suggests_only_a_setting_that_applies():
    assert nearest_setting("workers", ["num_workers", "split"]) == "num_workers"
    assert nearest_setting("workers", RECIPE_KEYS) == "dataloader_num_workers"
    assert nearest_setting("lr", ["lm", "split"]) is None
