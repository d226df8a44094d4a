import json
import shutil
import sys
from pathlib import Path

import pytest

from klaam_pipeline import InputError
from klaam_pipeline.config.load import load_recipe, make_recipe, recipe_names
from tests import miniatures
from tests.making import ROOT, run_process, write


@pytest.fixture(autouse=True)
def outside_the_clone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", recipe_names())
def test_a_name_gives_the_recipe_that_its_script_runs(name):
    in_clone = ROOT / "recipes" / name / "recipe.yaml"
    assert in_clone.samefile(ROOT / f"klaam_pipeline/recipes/{name}.yaml")
    expected = load_recipe(in_clone, ["--dataset_name=talks"])
    assert load_recipe(name, ["--dataset_name=talks"]) == expected
    assert make_recipe(name, {"dataset_name": "talks"}) == expected


def test_a_file_wins_over_a_name():
    write(Path("mgb3"), "dataset_name: mine")
    assert "mine" in load_recipe("mgb3").dataset_name


def test_a_corpus_or_a_run_with_the_recipes_name_is_not_the_recipe():
    write(Path("mgb3/recipe.yaml"), "dataset_name: mine")
    assert load_recipe("mgb3").protocol == "mgb3"


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("MGB-3", "MGB-3: is no file, and no recipe's name; did you mean 'mgb3'"),
        ("commonvoice", "did you mean 'common_voice'"),
        ("xyz", "no recipe's name; give a YAML file, or one of adi17, adi5, .*, self_training"),
        ("talks", "talks: is a folder"),
        ("mgb3.yaml", "mgb3.yaml: No such file"),
        ("runs/mgb3", "runs/mgb3: No such file"),
        ("./mgb3", "mgb3: No such file"),
    ],
)
def test_what_is_neither_a_file_nor_a_name_is_refused(written, message):
    Path("talks").mkdir()
    with pytest.raises(InputError, match=message):
        load_recipe(written)


def test_a_wheel_has_every_recipe(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    no_bytecode = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "klaam_pipeline", source / "klaam_pipeline", ignore=no_bytecode)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    built = run_process(sys.executable, "-c", build, cwd=source)
    assert built.returncode == 0, built.stderr
    (wheel,) = source.glob("dist/*.whl")
    shutil.unpack_archive(wheel, site, "zip")
    assert sorted(file.stem for file in site.glob("klaam_pipeline/recipes/*.yaml")) == recipe_names()

    miniatures.mgb3(tmp_path / "mgb3")
    flags = ["--recipe=mgb3", "--data_root=mgb3", "--cache_dir=cache", "--preprocessing_num_workers=1"]
    command = [sys.executable, "-m", "klaam_pipeline", "plan", *flags, "--json"]
    planned = run_process(*command, cwd=tmp_path, PYTHONPATH=str(site))
    assert planned.returncode == 0, planned.stderr
    assert [corpus["clips"] for corpus in json.loads(planned.stdout)["corpora"]] == [4]
