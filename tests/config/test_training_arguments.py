from dataclasses import MISSING, fields
from typing import get_args

import pytest
from transformers import TrainingArguments
from transformers.trainer_utils import IntervalStrategy, SaveStrategy
from transformers.training_args import trainer_log_levels

from klaam_pipeline import InputError
from klaam_pipeline.config.load import load_recipe, make_recipe
from klaam_pipeline.config.settings import accepted_types, schema_of
from klaam_pipeline.config.training_arguments import (
    DECLARED_TYPES,
    NO_EFFECT,
    TRAINING_DEFAULTS,
    DeclaredArguments,
    installed_types,
    other_names,
)

REAL_FIELDS = {field.name: field for field in fields(TrainingArguments) if field.init}


def arguments_from(*flags):
    return load_recipe(None, ["--dataset_name=x", *flags]).training_arguments


def test_every_field_of_training_arguments_is_a_key():
    for name, field in REAL_FIELDS.items():
        default = field.default_factory() if field.default is MISSING else field.default
        recipe = make_recipe({"dataset_name": "x"}, {name: default})
        assert recipe.training_arguments[other_names().get(name, name)] == default


def test_declared_types_are_those_of_the_real_class():
    for name, annotation in DECLARED_TYPES.items():
        real_name = other_names().get(name, name)
        # Before its renaming, gradient_checkpointing could not be None.
        ignored = {"null"} if name.endswith("_checkpointing") else set()
        assert (
            accepted_types(schema_of(annotation)) - ignored
            == accepted_types(schema_of(installed_types()[real_name])) - ignored
        ), name


@pytest.mark.parametrize(
    ("name", "real_choices"),
    [
        ("eval_strategy", [strategy.value for strategy in IntervalStrategy]),
        ("logging_strategy", [strategy.value for strategy in IntervalStrategy]),
        ("save_strategy", [strategy.value for strategy in SaveStrategy]),
        ("log_level", trainer_log_levels),
    ],
)
def test_declared_choices_are_those_of_the_real_class(name, real_choices):
    assert set(get_args(DECLARED_TYPES[name])) == set(real_choices)


def test_help_shows_the_defaults_that_apply():
    for field in fields(DeclaredArguments):
        if field.metadata and field.default is not None:
            assert field.default == TRAINING_DEFAULTS.get(field.name, REAL_FIELDS[field.name].default), (
                field.name
            )


@pytest.mark.parametrize("flag", ["--gradient_checkpointing", "--activation_checkpointing"])
def test_checkpointing_takes_the_name_that_the_installed_release_prefers(flag):
    renamed = "activation_checkpointing" in REAL_FIELDS
    expected = "activation_checkpointing" if renamed else "gradient_checkpointing"
    arguments = arguments_from(flag, f'{flag}_kwargs={{"use_reentrant": false}}')
    assert arguments.keys() - TRAINING_DEFAULTS.keys() == {expected, f"{expected}_kwargs"}
    assert arguments[expected] is True
    assert arguments[f"{expected}_kwargs"] == {"use_reentrant": False}


def test_a_key_that_is_not_declared_gets_its_type_from_the_real_class():
    arguments = arguments_from("--no_ddp_broadcast_buffers", "--label_names=labels", "--fsdp=full_shard")
    assert arguments["ddp_broadcast_buffers"] is False
    assert arguments["label_names"] == ["labels"]
    assert arguments["fsdp"] == "full_shard"
    with pytest.raises(InputError, match="ddp_static_graph is 'maybe'; give true or false"):
        arguments_from("--ddp_static_graph=maybe")


@pytest.mark.parametrize(
    "flag",
    [
        "--adam_beta1=2",
        "--adam_beta2=1",
        "--adam_epsilon=-1",
        "--weight_decay=-1",
        "--max_grad_norm=-1",
        "--learning_rate=-1",
        "--warmup_steps=-1",
        "--max_steps=-2",
        "--num_train_epochs=0",
        "--save_steps=-1",
        "--eval_steps=-1",
        "--logging_steps=-1",
        "--save_total_limit=-1",
        "--seed=4294967296",
        "--dataloader_prefetch_factor=0",
        "--torch_empty_cache_steps=0",
        "--ddp_timeout=0",
    ],
)
def test_a_number_out_of_range_is_refused(flag):
    name, value = flag.removeprefix("--").split("=")
    with pytest.raises(InputError, match=f"^--{name}: {name} is {value}; give a"):
        arguments_from(flag)


def test_keys_without_effect_are_real_fields():
    assert NO_EFFECT.keys() <= REAL_FIELDS.keys()


def test_a_key_without_effect_gets_one_warning(caplog):
    arguments = arguments_from("--label_smoothing_factor=0.1", "--weight_decay=0.1")
    assert arguments["label_smoothing_factor"] == 0.1
    (warning,) = caplog.messages
    assert warning.startswith("--label_smoothing_factor: label_smoothing_factor has no effect")
