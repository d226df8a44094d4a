"""`cache` removes its own entries, and nothing that is in use or needed."""

import json

import pytest
from datasets import Dataset
from transformers import TrainerCallback

import klaam_pipeline as kp
from tests.making import noise, recording, small_corpus, write
from tests.training.running import SendSigterm


@pytest.fixture
def entries(cli, tmp_path):
    def entries(*flags):
        code, printed, logged = cli("cache", "--cache_dir", tmp_path / "cache", "--json", *flags)
        assert code == 0, logged
        return sorted(
            folder["name"].partition("-")[0] for folder in json.loads(printed[printed.index("[") :])
        )

    return entries


@pytest.fixture
def settings(tmp_path, tiny_model):
    places = {"model": tiny_model, "output_dir": tmp_path / "run", "cache_dir": str(tmp_path / "cache")}
    return places | {"max_steps": 2, "batch_seconds": 4, "use_cpu": True, "preprocessing_num_workers": 1}


def test_only_marked_entries_are_removed_and_no_link_is_followed(tmp_path, cli, entries):
    root = tmp_path / "cache/klaam_pipeline"
    corpus = small_corpus(tmp_path / "corpus")
    assert cli("prepare", corpus, "--output_dir", root / "mine", "--num_workers=1")[0] == 0
    assert cli("plan", "--dataset_name", root / "mine", "--cache_dir", root.parent)[0] == 0
    assert (
        cli("plan", "--dataset_name", corpus, "--cache_dir", root.parent, "--preprocessing_num_workers=1")[0]
        == 0
    )
    kept = [
        write(root / name, "work") for name in ("cli/main.py", "notes-0123456789abcdef/a", ".old.removed/a")
    ]
    kept += [write(tmp_path / "elsewhere/a", "work"), root / "mine/klaam_dataset.json"]
    (root / "layers-0123456789abcdef").symlink_to(tmp_path / "elsewhere")
    (root / ".users/layers-0123456789abcdef").mkdir()

    assert entries() == ["corpus", "corpus"]
    assert entries("--remove_all") == []
    assert all(file.exists() for file in kept)


def test_a_run_keeps_every_kind_of_entry_while_it_trains(tmp_path, entries, settings):
    left = []

    class Clean(TrainerCallback):
        def on_step_end(self, *_, **__):
            left.append(entries("--remove_all"))

    recording(tmp_path / "noises/hum.wav", noise(1, 99))
    corpus = small_corpus(tmp_path / "corpus")
    kp.train(dataset_name=str(corpus), noise_dir=str(tmp_path / "noises"), callbacks=[Clean()], **settings)
    assert left == [["corpus", "corpus", "sounds"]] * 2


def test_the_copy_of_a_dataset_stays_until_its_run_has_finished(tmp_path, entries, settings):
    import gc

    files = [str(recording(tmp_path / f"{number}.wav", noise(1, number))) for number in range(3)]
    kp.train(
        train=[Dataset.from_dict({"audio": files, "text": ["لا"] * 3})],
        callbacks=[SendSigterm(1)],
        **settings,
    )
    gc.collect()
    assert entries("--remove_all") == ["dataset"]
    assert kp.train(tmp_path / "run/recipe.yaml").finished
    gc.collect()
    assert entries("--remove_all") == []
