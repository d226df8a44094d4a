"""Starting again on the same corpus, sampling it, and tidying the cache."""

import gc
import json
import os
import shutil

import pytest

from klaam_pipeline import build_dataset
from klaam_pipeline.config.load import load_recipe
from klaam_pipeline.data.load import load_data
from klaam_pipeline.prepare import corpus
from klaam_pipeline.storage.cache import users_of
from tests.making import recording, spelling_corpus, tone, write, write_rows


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Load a corpus, and return its training texts and how often its transcripts were read."""
    reads = []
    read = corpus.read
    monkeypatch.setattr(corpus, "read", lambda *args, **keys: reads.append(1) or read(*args, **keys))

    def load(location, *flags):
        reads.clear()
        settings = [f"--dataset_name={location}", f"--cache_dir={tmp_path}", "--preprocessing_num_workers=1"]
        (train,), _ = load_data(load_recipe(None, [*settings, *flags]))
        return sorted(train.targets), len(reads)

    return load


@pytest.mark.parametrize("given", ["a", "a/train.jsonl"])
def test_a_second_start_reads_no_transcripts_until_something_changes(given, start, tmp_path):
    rows = [{"audio": "one.wav", "text": "نعم"}, {"audio": str(tmp_path / "far/two.wav"), "text": "لا"}]
    recording(tmp_path / "a/one.wav", tone(1))
    manifest = write_rows(tmp_path / "a/train.jsonl", rows)
    location = tmp_path / given
    assert start(location) == (["نعم"], 1)
    assert start(location) == (["نعم"], 0)

    recording(tmp_path / "far/two.wav", tone(2))  # audio that was missing turns up, outside the corpus
    assert start(location) == (["لا", "نعم"], 1)
    assert start(location, "--max_seconds=1.5") == (["نعم"], 1)
    recording(tmp_path / "far/two.wav", tone(30))
    assert start(location) == (["نعم"], 1)

    dates = manifest.stat()
    write_rows(manifest, [rows[0] | {"text": "عمل"}, rows[1]])
    os.utime(manifest, ns=(dates.st_atime_ns, dates.st_mtime_ns))
    assert start(location) == (["عمل"], 1)

    for shard in tmp_path.glob("klaam_pipeline/*/train/*.arrow"):
        shard.unlink()
    assert start(location) == (["عمل"], 1)
    assert start(location) == (["عمل"], 0)


def test_a_changed_metadata_file_is_read_again(start, tmp_path):
    for name in "ab":
        recording(tmp_path / f"talks/{name}.wav", tone(1))
    write(tmp_path / "talks/rows.csv", "id,audio,text\na,a.wav,نعم\nb,b.wav,لا")
    flags = [f"--metadata_file={tmp_path}/more.csv", "--where=dialect=Gulf"]
    for cells, expected in [("a,Gulf\nb,Najdi", "نعم"), ("a,Najdi\nb,Gulf", "لا")]:
        write(tmp_path / "more.csv", f"id,dialect\n{cells}")
        assert start(tmp_path / "talks", *flags) == ([expected], 1)


def test_max_hours_takes_the_same_recordings_wherever_the_corpus_lies(start, tmp_path):
    for number in range(12):
        recording(tmp_path / f"talks/{number}.wav", tone(2))
    write_rows(
        tmp_path / "talks/train.jsonl", [{"audio": f"{n}.wav", "text": "ب" * (n + 1)} for n in range(12)]
    )
    shutil.copytree(tmp_path / "talks", tmp_path / "moved")
    build_dataset(tmp_path / "talks", tmp_path / "prepared", num_workers=1)
    sample, _ = start(tmp_path / "talks", f"--max_hours={7 / 3600}")
    assert len(sample) == 4
    assert sample != ["ب" * n for n in range(1, 5)]
    assert start(tmp_path / "moved", f"--max_hours={7 / 3600}")[0] == sample
    assert len(start(tmp_path / "prepared", f"--max_hours={7 / 3600}")[0]) == 4


def test_cache_lists_folders_and_removes_none_that_is_in_use(cli, start, tmp_path):
    for name in ("old", "busy", "recent"):
        start(spelling_corpus(tmp_path / name, {"train": 3}, seed=0))
    gc.collect()
    in_use = build_dataset(tmp_path / "busy", cache_dir=tmp_path, split="train")

    def listed(*flags):
        folders = json.loads(cli("cache", "--cache_dir", tmp_path, "--json", *flags)[1])
        return {folder["name"].partition("-")[0]: folder for folder in folders}

    folders = listed()
    old = tmp_path / "klaam_pipeline" / folders["old"]["name"]
    assert folders["old"]["bytes"] == sum(file.stat().st_size for file in old.rglob("*") if file.is_file())
    assert folders["old"]["source"] == str(tmp_path / "old")
    assert "in use" in cli("cache", "--cache_dir", tmp_path)[1]
    for part in (old, users_of(old)):
        os.utime(part, (0, 0))
    assert listed("--unused_days=30").keys() == {"busy", "recent"}
    for name, message in [(folders["busy"]["name"], "is in use"), ("../old", "has no folder")]:
        code, _, logged = cli("cache", "--cache_dir", tmp_path, "--remove", name)
        assert code == 2
        assert message in logged
    assert listed("--remove_all").keys() == {"busy"}
    del in_use
    gc.collect()
    assert not listed("--remove", folders["busy"]["name"])
    assert len(start(tmp_path / "old")[0]) == 3
