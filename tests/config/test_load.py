import json
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from klaam_pipeline import InputError
from klaam_pipeline.config.data_settings import CorpusEntry
from klaam_pipeline.config.load import load_recipe, make_recipe, save_recipe
from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.config.recipe import RECIPE_TYPES
from klaam_pipeline.config.training_arguments import DECLARED_TYPES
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
    assert recipe.batch_seconds == 80
    assert recipe.group_by_length is False
    assert recipe.ctc_zero_infinity is True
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
        (TRAIN + "max_steps: 1.5", "r.yaml:2: max_steps is 1.5; give a whole number"),
        (TRAIN + "max_steps: 0", "max_steps is 0"),
        (TRAIN + "learning_rate: 0,1", "give a number"),
        (TRAIN + "batch_seconds: [1]", "batch_seconds is a list"),
        (TRAIN + "batch_seconds: nan", "give a number"),
        (TRAIN + "layerdrop: 2", "from 0 to 1"),
        (TRAIN + "auto_find_batch_size: true", "set batch_seconds"),
        (TRAIN + "a: b: c", "r.yaml:2: is not valid YAML"),
        (TRAIN + "a: " + "[" * 5000, "nests deeper"),
        (TRAIN + "a: &a [*a]", "without aliases"),
        (TRAIN + "normalization: fold", "r.yaml:2: normalization is 'fold'; use one of default, diacritized"),
        (TRAIN + "data_root:", "r.yaml:2: data_root is empty"),
        (TRAIN + "cache_frozen_layers: true", "r.yaml:2: cache_frozen_layers is set, but no layer is frozen"),
        (TRAIN + "text_column: a", "r.yaml:2: text_column applies to dataset_name.*put it on a corpus entry"),
        (TRAIN + "config: ar", "r.yaml:2: config applies to dataset_name"),
        ("train:\n- path: a\n  channel: 0", "r.yaml:3: channel is 0"),
        ("train: [{path: a, weight: 1}]", "did you mean 'probability'"),
        ("train: [{path: a, max_seconds: 9}]", "move it to the top level"),
        (
            "train: [{path: a, colour: red}]",
            "colour is not a setting of a corpus in train; use one of format",
        ),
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


@settings(deadline=None)  # a key that is not declared imports transformers
@given(
    st.sampled_from(
        [
            *DECLARED_TYPES,
            *sorted(RECIPE_TYPES.keys() - {"dataset_name", "noise_max_snr_db"}),
            "train",
            "fsdp_config",
            "debug",
        ]
    ),
    st.text("[]{}:,-&*!'\" \nae1.") | st.text(),
)
def test_any_value_loads_or_is_explained(tmp_path_factory, key, value):
    file = write(tmp_path_factory.getbasetemp() / "any.yaml", f"{TRAIN}{key}: {value}")
    try:
        outcome = load_recipe(file).train[0].path
    except InputError as error:
        outcome = str(error)
    assert outcome == "corpora/mgb3" or "any.yaml" in outcome


def test_former_names_and_lists(tmp_path):
    text = "evaluation_strategy: epoch\nchars_to_ignore: [A, 1, '?']\nbatch_seconds: auto"
    flags = ["--no_freeze_feature_extractor", "--warmup_ratio=0.2", "--speed_perturbation=1.1"]
    recipe = load_recipe(write(tmp_path / "r.yaml", TRAIN + text), [*flags, "--eval_strategy=steps"])
    arguments = recipe.training_arguments
    assert arguments["eval_strategy"] == "steps"
    assert arguments["warmup_steps"] == 0.2
    assert recipe.chars_to_ignore == ["A", "1", "?"]
    assert recipe.speed_perturbation == [1.1]
    assert recipe.freeze_feature_encoder is False
    assert recipe.batch_seconds == "auto"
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
        (["--model=a", "--model_name_or_path=b"], "model is also set as model_name_or_path"),
        (["--dev_share=0.5", "--test_share=0.5"], "--dev_share: .* add up to less than 1"),
        (["--output_dir"], "--output_dir: output_dir has no value"),
        (["--lr_scheduler_kwargs={min_lr}"], "is not valid JSON"),
        (["--lr=1e-4"], "did you mean 'learning_rate'"),
        (["--xyzzy=1"], "xyzzy is not a setting; see klaam-pipeline train --help"),
    ],
)
def test_settings_that_contradict_or_overreach(flags, message):
    with pytest.raises(InputError, match=message):
        load_recipe(None, ["--dataset_name=x", *flags])


def test_model_is_another_name_for_model_name_or_path(tmp_path):
    file = write(tmp_path / "r.yaml", TRAIN + "model_name_or_path: first")
    assert load_recipe(file, ["--model", "second"]).model_name_or_path == "second"


def test_corpus_options_apply_to_dataset_name_and_are_saved(tmp_path):
    file = write(tmp_path / "r.yaml", "dataset_name: clips.csv\ntext_column: 2\ndataset_config_name: en")
    flags = [
        "--dev_share=0.1",
        "--encoding=cp720",
        "--config=ar",
        "--max_wmer=inf",
        f"--data_root={tmp_path}",
    ]
    recipe = load_recipe(file, flags)
    assert recipe.dataset_entry() == CorpusEntry(
        "clips.csv", "clips", text_column="2", dev_share=0.1, encoding="cp720", config="ar", max_wmer=np.inf
    )
    save_recipe(recipe, tmp_path / "saved.yaml")
    assert load_recipe(tmp_path / "saved.yaml") == recipe


def test_no_corpus_option_has_the_name_of_another_key():
    shared = {field.name for field in fields(CorpusOptions)} & {*RECIPE_TYPES, *DECLARED_TYPES}
    assert shared == {"corrections", "label_column", "max_hours"}  # the recipe's is each corpus's default


def test_make_recipe_gives_what_flags_give(tmp_path):
    file = write(tmp_path / "r.yaml", TRAIN + "max_steps: 9\ncache_dir: cache")
    overrides = {
        "model": Path("base"),
        "output_dir": tmp_path,
        "max_steps": np.int64(500),
        "warmup_ratio": 0.2,
        "cache_dir": None,
        "group_by_length": False,
        "speed_perturbation": (0.9, 1),
        "lr_scheduler_kwargs": {"min_lr": 1e-6},
        "resume_from_checkpoint": True,
    }
    flags = (
        "--model base --max_steps 500 --warmup_ratio 0.2 --cache_dir null --no_group_by_length "
        '--speed_perturbation 0.9 1 --lr_scheduler_kwargs {"min_lr":1e-6} --resume_from_checkpoint last'
    )
    recipe = make_recipe(file, overrides)
    assert recipe == load_recipe(file, [*flags.split(), f"--output_dir={tmp_path}"])
    assert json.loads(json.dumps(recipe.training_arguments)) == recipe.training_arguments


def test_make_recipe_takes_corpora_as_paths_or_dicts():
    recipe = make_recipe(
        {"train": ["a", Path("x/b"), {"path": Path("c"), "name": "third", "channel": 2}]}, {}
    )
    assert recipe.train == (
        CorpusEntry("a", "a"),
        CorpusEntry("x/b", "b"),
        CorpusEntry("c", "third", channel=2),
    )


def test_a_train_list_and_dataset_name_replace_each_other():
    with_list = make_recipe({"dataset_name": "a", "text_column": "words"}, {"train": ["b"]})
    assert with_list.dataset_entry() is None
    assert with_list.train == (CorpusEntry("b", "b"),)

    with_name = make_recipe({"train": ["a"], "eval": ["b"]}, {"dataset_name": "c"})
    assert with_name.dataset_entry() == CorpusEntry("c", "c")
    assert with_name.train == ()
    assert with_name.eval == ()


@pytest.mark.parametrize(
    ("source", "overrides", "message"),
    [
        (None, {"noise_prob": 7}, "keyword argument: noise_prob is 7; give a number from 0 to 1"),
        (None, {"max_steps": True}, "max_steps is true; give a whole number"),
        (None, {"learning_rate": None}, "learning_rate is empty"),
        (None, {"lr_scheduler_kwargs": {"rate": object()}}, "a mapping of JSON values"),
        (None, {"eval": [object()]}, "path is <object"),
        ({"epochs": 3}, {}, "recipe: epochs is not a setting; did you mean 'num_train_epochs'"),
        (["a.yaml"], {}, "the recipe is a list"),
    ],
)
def test_make_recipe_explains_mistakes(source, overrides, message):
    with pytest.raises(InputError, match=message):
        make_recipe(source, {"dataset_name": "x", **overrides})
