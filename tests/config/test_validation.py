import pickle
import sys
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import get_args

import pytest

from klaam_pipeline import InputError
from klaam_pipeline.config import options, recipe
from klaam_pipeline.config.data_settings import CorpusEntry
from klaam_pipeline.config.load import load_recipe, save_recipe
from klaam_pipeline.config.options import CorpusOptions, DecodingOptions
from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.config.settings import validate
from klaam_pipeline.config.tasks import TASK_KEYS
from klaam_pipeline.corpora.registry import FORMATS
from klaam_pipeline.sampling.mixing import MIX_UNITS
from klaam_pipeline.scoring.tasks import SCORES_BY_TASK
from klaam_pipeline.text.normalization import PROFILES
from tests.making import run_process


@pytest.mark.parametrize(
    ("settings_class", "keywords", "message"),
    [
        (Recipe, {"noise_prob": 7}, "noise_prob is 7; give a number from 0 to 1"),
        (Recipe, {"gain_db": float("nan")}, "gain_db is nan"),
        (Recipe, {"freeze_layers": False}, "freeze_layers is false; give a whole number of at least 0"),
        (Recipe, {"batch_seconds": 0}, "batch_seconds is 0; give a number above 0, or auto"),
        (Recipe, {"speed_perturbation": [1, 3]}, "speed_perturbation is 3"),
        (Recipe, {"group_by_length": "maybe"}, "give true or false"),
        (Recipe, {"protocol": "mgb9"}, "use one of mgb2, mgb3"),
        (Recipe, {"mix_by": "hours"}, "use one of clips, seconds"),
        (Recipe, {"init_head": "zero"}, "use one of checkpoint, random"),
        (Recipe, {"checkpoint_script": "latin"}, "use one of auto, buckwalter, native"),
        (Recipe, {"dtype": "half"}, "use one of auto, float32"),
        (Recipe, {"train": ["corpus"]}, "train is not a list of corpora"),
        (Recipe, {"training_arguments": {"adam_beta1": 2}}, "adam_beta1 is 2"),
        (Recipe, {"dataset_options": {"channel": 1}}, "dataset_options is not a CorpusOptions"),
        (CorpusEntry, {"path": "a", "probability": -1}, "probability is -1"),
        (CorpusEntry, {"path": None}, "path is empty"),
        (CorpusOptions, {"script": "arabic"}, "script is 'arabic'; use one of auto"),
        (CorpusOptions, {"dev_share": 10}, "dev_share is 10; give a number of at least 0 and below 1"),
        (CorpusOptions, {"max_wmer": float("nan")}, "max_wmer is nan"),
        (CorpusOptions, {"join_seconds": 0}, "join_seconds is 0"),
        (DecodingOptions, {"beam_size": 2.5}, "beam_size is 2.5; give a whole number"),
        (DecodingOptions, {"word_bonus": float("inf")}, "word_bonus is inf"),
    ],
)
def test_a_bad_value_is_refused_when_settings_are_built(settings_class, keywords, message):
    with pytest.raises(InputError, match=message) as refusal:
        settings_class(**keywords)
    assert str(pickle.loads(pickle.dumps(refusal.value))) == str(refusal.value)  # as from a worker


def test_values_are_stored_in_their_declared_types():
    entry = CorpusEntry(Path("a"), text_column=2, channel=1.0)
    built = Recipe(train=[entry], data_root=Path("corpora"), speed_perturbation=(1,))
    assert built.data_root == "corpora"
    assert built.speed_perturbation == [1.0]
    assert built.train == (CorpusEntry("a", text_column="2", channel=1),)
    assert type(entry.channel) is int
    assert pickle.loads(pickle.dumps(built)) == built
    assert asdict(built)["train"][0]["path"] == "a"


def test_replace_checks_the_new_value():
    with pytest.raises(InputError, match="layerdrop is 2"):
        replace(Recipe(), layerdrop=2)


def test_a_path_need_not_be_valid_unicode():
    assert CorpusEntry("caf\udce9").path == "caf\udce9"


@pytest.mark.parametrize("settings_class", [Recipe, CorpusOptions, DecodingOptions])
def test_every_default_fits_its_type(settings_class):
    for field in fields(settings_class):
        if field.metadata:
            assert validate(field.name, field.default, field.type) == field.default


def test_the_choices_are_those_that_the_code_implements():
    assert tuple(PROFILES) == get_args(options.Normalization)
    assert get_args(recipe.RECIPE_TYPES["mix_by"]) == MIX_UNITS
    assert set(options.FORMAT_NAMES.split(", ")) == set(FORMATS)
    assert set(get_args(options.TaskName)) == set(TASK_KEYS) == set(SCORES_BY_TASK)


def test_common_keys_import_no_torch():
    program = """
import sys
from klaam_pipeline.config.load import load_recipe

load_recipe(None, "--dataset_name x --weight_decay 0.1 --gradient_checkpointing --no_bf16".split())
assert "torch" not in sys.modules
"""
    result = run_process(sys.executable, "-c", program)
    assert result.returncode == 0, result.stderr


def test_a_saved_recipe_has_every_path_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keys = [key for key in fields(Recipe) if key.metadata.get("path") and key.name != "data_root"]
    for key in keys:
        (tmp_path / key.name).mkdir()
    save_recipe(load_recipe(None, [f"--{key.name}={key.name}" for key in keys]), tmp_path / "recipe.yaml")
    saved = load_recipe(tmp_path / "recipe.yaml")
    assert len(keys) >= 7
    for key in keys:
        assert getattr(saved, key.name) in (str(tmp_path / key.name), [str(tmp_path / key.name)])
