"""Several corpora under dataset_name."""

import json

import pytest
from datasets import Dataset

from klaam_pipeline.config.load import load_recipe, make_recipe, save_recipe
from klaam_pipeline.data.in_memory import make_recipe_with_datasets
from klaam_pipeline.errors import InputError
from tests.making import recording, spelling_corpus, write


def recipe_of(flags):
    return load_recipe(None, flags.split())


def test_dataset_name_twice_trains_on_both(cli, tmp_path):
    news = spelling_corpus(tmp_path / "news", {"train": 3, "dev": 1}, seed=0)
    talks = spelling_corpus(tmp_path / "talks", {"train": 4, "dev": 1}, seed=1)
    flags = ["--dataset_name", news, "--dataset-name", talks, "--probabilities", 0.7, 0.3]
    code, printed, logged = cli("plan", "--json", *flags, "--cache_dir", tmp_path / "cache", "--max_steps=4")
    assert code == 0, logged
    corpora = json.loads(printed)["corpora"]
    assert {corpus["name"]: corpus["clips"] for corpus in corpora} == {"news": 3, "talks": 4}
    assert [corpus["planned_share"] for corpus in corpora] == pytest.approx([0.7, 0.3])


def test_flags_yaml_and_python_give_one_recipe_that_can_be_saved(tmp_path):
    recipe = recipe_of("--dataset_name /a /b --probabilities 0.7 0.3 --text_column said --data_root /")
    assert [(entry.path, entry.probability) for entry in recipe.train] == [("/a", 0.7), ("/b", 0.3)]
    assert {entry.text_column for entry in recipe.train} == {"said"}
    assert recipe.given == {"dataset_name", "probabilities", "text_column", "data_root"}
    keys = {
        "dataset_name": ["/a", "/b"],
        "probabilities": [0.7, 0.3],
        "text_column": "said",
        "data_root": "/",
    }
    assert make_recipe(None, keys) == recipe
    assert load_recipe(write(tmp_path / "mix.yaml", json.dumps(keys))) == recipe
    assert recipe.with_defaults({"max_steps": 5}).train == recipe.train
    save_recipe(recipe, tmp_path / "saved.yaml")
    assert load_recipe(tmp_path / "saved.yaml") == recipe
    assert load_recipe(tmp_path / "mix.yaml", ["--dataset_name=c"]).dataset_name == "c"


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        ("commonlanguage/train.tsv read/ahmed read/abubakr", "commonlanguage ahmed abubakr"),
        ("a/train.tsv b/train.tsv", "a b"),
        ("a/train.tsv a/dev.tsv", "a_train a_dev"),
        ("me/talks you/talks news.csv", "me_talks you_talks news"),
        ("talks.csv talks.tsv", "talks_1 talks_2"),
    ],
)
def test_names_are_distinct_and_readable(paths, names):
    assert [entry.name for entry in recipe_of(f"--dataset_name {paths}").train] == names.split()


def test_a_single_corpus_keeps_its_name():
    assert make_recipe(None, {"dataset_name": ["a/train.tsv"]}).dataset_entry().name == "train"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dataset_name a b --probabilities 1", r"--probabilities: .* 1 value\(s\) for 2 training corpora"),
        ("--dataset_name a --probabilities 0.7 0.3", r"2 value\(s\) for 1 training corpus"),
        ("--dataset_name a b --probabilities 70 30", "probabilities is 70"),
        ("--dataset_name a b ./a/", "--dataset_name: .* the same corpus twice, as a and ./a/"),
        ("--dataset_name a b --train c d", "name the training data once"),
    ],
)
def test_a_bad_list_is_refused(flags, message):
    with pytest.raises(InputError, match=message):
        recipe_of(flags)


def test_datasets_in_a_list(tmp_path):
    audio = str(recording(tmp_path / "clip.wav"))
    first, second = (Dataset.from_list([{"audio": audio, "text": text}]) for text in ("باب", "سلام"))
    keys = {"cache_dir": tmp_path / "cache"}
    recipe = make_recipe_with_datasets(keys, {"dataset_name": [first, "talks", second]})
    assert [entry.name for entry in recipe.train] == ["dataset", "talks", "dataset_3"]
    assert recipe.train[0].path.startswith(str(tmp_path / "cache"))
    with pytest.raises(InputError, match="has a dataset twice"):
        make_recipe_with_datasets(keys, {"dataset_name": [first, first]})
