import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests import making

if "PYTEST_XDIST_WORKER" in os.environ:  # OpenMP crawls when its threads outnumber the cores
    os.environ["OMP_NUM_THREADS"] = "1"
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
settings.load_profile("seeded")


@pytest.fixture(scope="module", autouse=True)
def _quick_garbage_collection():
    """Keep the imported libraries out of the collections that every run makes, which took half its time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def real_data():
    if "KLAAM_TEST_DATA" not in os.environ:
        pytest.skip("KLAAM_TEST_DATA is not set")
    return Path(os.environ["KLAAM_TEST_DATA"])


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return making.tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def tiny_recipe(tmp_path_factory, tiny_model):
    """Two corpora of tones that spell their text, and a model that can learn them."""
    root = tmp_path_factory.mktemp("corpora")
    making.spelling_corpus(root / "large", {"train": 41, "dev": 22}, seed=0)
    making.spelling_corpus(root / "small", {"train": 13, "dev": 5}, seed=1)
    recipe = f"""
model_name_or_path: {tiny_model}
data_root: {root}
cache_dir: {root}/cache
train:
  - {{name: large, path: large, probability: 0.7}}
  - {{name: small, path: small, probability: 0.3}}
eval:
  - {{name: large, path: large}}
  - {{name: small, path: small}}
batch_seconds: 4
max_steps: 4
preprocessing_num_workers: 1
disable_tqdm: true
"""
    return making.write(root / "recipe.yaml", recipe)


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process, and returns its exit code and what it printed."""
    from klaam_pipeline.cli import main

    def run(*words):
        code = main([str(word) for word in words])
        printed = capsys.readouterr()
        return code, printed.out, printed.err

    return run


@pytest.fixture
def loopback_hub(monkeypatch, tmp_path):
    """A Hub on loopback that this process takes for the real one. Nothing waits before it tries again."""
    from tests.hub.serving import serving_this_process

    with serving_this_process(monkeypatch, tmp_path) as hub:
        yield hub


@pytest.fixture(scope="session")
def speller(tmp_path_factory):
    return making.exact_speller(tmp_path_factory.mktemp("speller"))


@pytest.fixture(scope="session")
def finished(tiny_recipe, tmp_path_factory):
    """A run that has learnt the tones."""
    from tests.training.running import LEARNING, train

    folder = tmp_path_factory.mktemp("run")
    flags = ["--use_cpu", "--normalization=folded", "--eval_strategy=epoch", "--eval_delay=250"]
    train(tiny_recipe, folder, *LEARNING, *flags)
    return folder


@pytest.fixture
def one_step(cli, tiny_model, tmp_path):
    """Trains for a step on a corpus, into tmp_path/run, and returns what `cli` does."""

    def train(corpus, *flags):
        places = [
            f"--model={tiny_model}",
            f"--output_dir={tmp_path / 'run'}",
            f"--cache_dir={tmp_path / 'cache'}",
        ]
        size = ["--max_steps=1", "--batch_seconds=8", "--use_cpu", "--preprocessing_num_workers=1"]
        return cli("train", *([f"--dataset_name={corpus}"] if corpus else []), *places, *size, *flags)

    return train
