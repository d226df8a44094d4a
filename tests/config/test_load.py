from dataclasses import fields, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from klaam_pipeline import InputError
from klaam_pipeline.config.load import load_recipe, save_recipe
from klaam_pipeline.config.recipe import CorpusEntry
from klaam_pipeline.config.training_arguments import trainer_keys
from tests.making import write

TRAIN = "train: [{path: corpora/mgb3}]\n"


def test_defaults_then_the_file_then_flags(tmp_path):
    text = "learning_rate: 3e-5\nsave_strategy: no\nbatch_seconds: 50\nbf16: yes\n"
    text += "lr_scheduler_kwargs: {min_lr: 1e-6}"
    flags = [
        "--batch-seconds=80",
        "--no_group_by_length",
        "--tf32",
        "--report_to",
        "tensorboard",
        "wandb",
        "--max_steps",
        "2e4",
    ]
    recipe = load_recipe(write(tmp_path / "r.yaml", TRAIN + text), flags)
    assert (recipe.batch_seconds, recipe.group_by_length, recipe.ctc_zero_infinity) == (80, False, True)
    assert recipe.train == (CorpusEntry("corpora/mgb3", "mgb3"),)
    expected = {
        "learning_rate": 3e-5,
        "save_strategy": "no",
        "bf16": True,
        "tf32": True,
        "lr_scheduler_kwargs": {"min_lr": 1e-6},
        "report_to": ["tensorboard", "wandb"],
        "max_steps": 20_000,
    }
    assert expected.items() <= recipe.training_arguments.items()


def test_a_saved_recipe_loads_the_same_and_holds_no_token(tmp_path):
    text = "train: [{name: مصر, path: a, probability: 1}]\neval: [{path: b, split: test}]\n"
    text += "save_strategy: no\nadam_epsilon: 1e-9"
    recipe = load_recipe(write(tmp_path / "r.yaml", text), [f"--data_root={tmp_path}"])
    secret = replace(recipe, training_arguments=recipe.training_arguments | {"hub_token": "hf_secret"})
    save_recipe(secret, tmp_path / "saved.yaml")
    assert load_recipe(tmp_path / "saved.yaml") == recipe


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TRAIN + "learning_rat: 1", r"r.yaml:2: learning_rat is not a setting; did you mean 'learning_rate'"),
        (TRAIN + "seed: 1\nseed: 2", r"r.yaml:3: seed is also set at .*r.yaml:2"),
        (TRAIN + "max_steps: 1.5", "r.yaml:2: max_steps is '1.5'; give a whole number"),
        (TRAIN + "max_steps: 0", "max_steps is 0"),
        (TRAIN + "learning_rate: 0,1", "give a number"),
        (TRAIN + "batch_seconds: [1]", "batch_seconds is a list"),
        (TRAIN + "batch_seconds: nan", "give a number"),
        (TRAIN + "layerdrop: 2", "from 0 to 1"),
        (TRAIN + "auto_find_batch_size: true", "set batch_seconds"),
        (TRAIN + "a: b: c", "r.yaml:2: is not valid YAML"),
        (TRAIN + "a: " + "[" * 5000, "nests deeper"),
        (TRAIN + "a: &a [*a]", "without aliases"),
        ("train: [{path: a, probabilty: 1}]", "did you mean 'probability'"),
        ("train: [{path: a, probability: 1}, {path: b}]", "only some corpora"),
        ("train: [{path: a}, {path: x/a}]", "two corpora named a"),
        ("train: a", "train is not a list"),
        ("train: [{name: a}]", "has no path"),
        ("- a", "is not a recipe"),
        ("", "name the training data"),
    ],
)
def test_mistakes_say_where_and_what(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_recipe(write(tmp_path / "r.yaml", text))


@given(
    st.sampled_from([*trainer_keys(), "train", "temperature"]), st.text("[]{}:,-&*!'\" \nae1.") | st.text()
)
def test_any_value_loads_or_is_explained(tmp_path_factory, key, value):
    file = write(tmp_path_factory.getbasetemp() / "any.yaml", f"{TRAIN}{key}: {value}")
    try:
        outcome = load_recipe(file).train[0].path
    except InputError as error:
        outcome = str(error)
    assert outcome == "corpora/mgb3" or "any.yaml" in outcome


def test_every_field_of_training_arguments_is_a_key():
    from transformers import TrainingArguments

    assert set(trainer_keys()) == {field.name for field in fields(TrainingArguments) if field.init}


def test_former_names_and_lists(tmp_path):
    text = "evaluation_strategy: epoch\nchars_to_ignore: [A, 1, '?']\nbatch_seconds: auto"
    flags = ["--no_freeze_feature_extractor", "--warmup_ratio=0.2", "--speed_perturbation=1.1"]
    recipe = load_recipe(write(tmp_path / "r.yaml", TRAIN + text), [*flags, "--eval_strategy=steps"])
    arguments = recipe.training_arguments
    assert (arguments["eval_strategy"], arguments["warmup_steps"]) == ("steps", 0.2)
    assert (recipe.chars_to_ignore, recipe.speed_perturbation) == (["A", "1", "?"], [1.1])
    assert (recipe.freeze_feature_encoder, recipe.batch_seconds) == (False, "auto")
    save_recipe(recipe, tmp_path / "saved.yaml")
    assert replace(load_recipe(tmp_path / "saved.yaml"), data_root=".") == recipe


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--warmup_ratio=0.1", "--warmup_steps=5"], "also set as warmup_steps"),
        (["--warmup_ratio=1"], "warmup_ratio is 1"),
        (["--speed_perturbation", "1", "9"], "speed_perturbation is 9; give a number from 0.5 to 2"),
        (["--batch_seconds=most"], "or auto"),
        (["--noise_min_snr_db=30"], "noise_max_snr_db only 20"),
    ],
)
def test_settings_that_contradict_or_overreach(flags, message):
    with pytest.raises(InputError, match=message):
        load_recipe(None, ["--dataset_name=x", *flags])
