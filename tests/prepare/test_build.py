import inspect
import json
import re
import shutil
import sys
from dataclasses import fields
from pathlib import Path

import datasets
import numpy as np
import pytest

import klaam_pipeline as kp
from klaam_pipeline import InputError, audio, build_dataset, interleave
from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.prepare import build, prepared_folder
from tests.making import read_rows, recording, run_process, tone, write, write_rows


@pytest.fixture
def corpus(tmp_path):
    folder = tmp_path / "talks"
    for number in range(4):
        recording(folder / f"{number}.wav", tone(10, 200 + 100 * number))
    rows = [
        {"audio": f"{number}.wav", "start": start, "end": start + 2, "text": "نَعَمْ!"}
        for number in range(4)
        for start in (1, 7)
    ]
    write_rows(folder / "rows.jsonl", rows)
    return folder


def test_plain_datasets_opens_the_folder(corpus, tmp_path):
    build_dataset(corpus, tmp_path / "out")
    shutil.rmtree(corpus)
    train = datasets.load_from_disk(str((tmp_path / "out").rename(tmp_path / "moved")))["train"]
    assert isinstance(train.features["audio"], datasets.Audio)
    row = train[2]
    stored = row.pop("audio")
    assert stored["path"] is None
    assert stored["bytes"].startswith(b"fLaC")
    assert np.allclose(audio.from_flac(stored["bytes"]), tone(10, 300)[16_000:48_000], atol=1e-4)
    assert row == {
        "id": "1_1.000_3.000",
        "corpus": "talks",
        "recording": "1",
        "speaker": "",
        "start": 1.0,
        "end": 3.0,
        "seconds": 2.0,
        "text": "نَعَمْ!",
        "references": ["نَعَمْ!"],
    }


def test_rows_do_not_depend_on_the_number_of_workers(corpus, tmp_path):
    alone = build_dataset(corpus, tmp_path / "one", num_workers=1)["train"]
    together = build_dataset(corpus, tmp_path / "three", num_workers=3)["train"]
    assert len(together.cache_files) == 4
    assert alone[:] == together[:]


def test_bad_recordings_are_named_and_cost_only_their_clips(corpus, tmp_path, cli):
    write(corpus / "0.wav", "")
    write(corpus / "1.wav", (corpus / "1.wav").read_bytes()[:160_000])
    (corpus / "2.wav").unlink()
    code, out, _ = cli("prepare", corpus, "--output-dir", tmp_path / "out")
    assert code == 0
    for text in ("0.wav", "1.wav", "2.wav", "corrupt_audio: 3", "missing_audio: 2", "hours"):
        assert text in out
    assert prepared_folder.load(tmp_path / "out")["train"]["id"][:] == [
        "1_1.000_3.000",
        "3_1.000_3.000",
        "3_7.000_9.000",
    ]
    rejected = read_rows(tmp_path / "out/rejected.jsonl")
    assert [row["line"] for row in rejected] == [1, 2, 4, 5, 6]
    assert list(rejected[0]) == ["id", "file", "line", "reason", "message", "split", "rows"]
    assert cli("prepare", corpus, "--output_dir", tmp_path / "out", "--strict")[0] == 2


def test_the_cache_is_used_until_something_changes(corpus, tmp_path):
    def first_shard(**settings):
        clips = build_dataset(corpus, cache_dir=tmp_path / "cache", num_workers=1, **settings)["train"]
        return Path(clips.cache_files[0]["filename"])

    shards = [first_shard()]
    written = shards[0].stat().st_mtime_ns
    assert first_shard(max_seconds=20) == shards[0]
    assert shards[0].stat().st_mtime_ns == written
    shards.append(first_shard(max_seconds=5))
    recording(corpus / "0.wav", tone(10, 999))
    shards.append(first_shard())
    write(corpus / "rows.jsonl", (corpus / "rows.jsonl").read_text(encoding="utf-8").replace("!", "."))
    shards.append(first_shard())
    assert len(set(shards)) == 4


def test_a_failure_leaves_the_earlier_result(corpus, tmp_path):
    build_dataset(corpus, tmp_path / "out")
    with pytest.raises(InputError, match=r"(?s)no row could be made into a clip.*too_long: 8"):
        build_dataset(corpus, tmp_path / "out", max_seconds=1)
    assert len(prepared_folder.load(tmp_path / "out")["train"]) == 8


@pytest.mark.parametrize("prepared_before", [False, True])
def test_other_peoples_files_are_never_replaced(corpus, tmp_path, prepared_before):
    if prepared_before:
        build_dataset(corpus, tmp_path / "out")
    notes = write(tmp_path / "out/notes.txt", "mine")
    build_dataset(corpus, tmp_path / "out", max_seconds=5)
    report = write(tmp_path / "out/report.html", "mine")
    with pytest.raises(InputError, match=r"report\.html: .* --overwrite"):
        build_dataset(corpus, tmp_path / "out", max_seconds=6)
    assert notes.read_text() == report.read_text() == "mine"


def test_bounds_out_of_order_are_refused(corpus, tmp_path):
    with pytest.raises(InputError, match="must be in that order"):
        build_dataset(corpus, tmp_path / "out", min_seconds=30)


def test_a_later_format_version_is_refused(corpus, tmp_path):
    build_dataset(corpus, tmp_path / "out")
    manifest = tmp_path / "out/klaam_dataset.json"
    write(manifest, json.dumps(json.loads(manifest.read_text()) | {"format_version": 2}))
    with pytest.raises(InputError, match="format version 2; upgrade"):
        prepared_folder.load(tmp_path / "out")


def test_build_dataset_has_a_keyword_for_each_corpus_option_and_passes_it_on(corpus, monkeypatch):
    def stop(**options):
        raise LookupError(options)

    keywords = {option.name: f"the {option.name}" for option in fields(CorpusOptions)}
    monkeypatch.setattr(build, "CorpusOptions", stop)
    with pytest.raises(LookupError) as caught:
        build_dataset(corpus, **keywords)
    assert caught.value.args[0] == keywords


@pytest.mark.parametrize("function", [build_dataset, interleave, kp.label, kp.build_lm, kp.push, kp.evaluate])
def test_the_docstring_describes_every_argument(function):
    for name in inspect.signature(function).parameters:
        assert re.search(rf"\b{name}(, \w+)*: ", function.__doc__)


def test_a_script_needs_no_main_guard_and_loads_no_torch(corpus, tmp_path):
    script = f"""
import sys
from klaam_pipeline import build_dataset
print(len(build_dataset({str(corpus)!r}, "out", num_workers=2)["train"]), "torch" in sys.modules)
"""
    result = run_process(sys.executable, write(tmp_path / "script.py", script), cwd=tmp_path)
    assert result.stdout == "8 False\n", result.stderr


@pytest.mark.parametrize(
    ("name", "clips"), [("mgb3", {"train": 332, "dev": 57}), ("subtitled", {"train": 160})]
)
def test_real_corpora_are_cut_without_rejections(real_data, tmp_path, name, clips):
    assert build_dataset(real_data / "commands" / name, tmp_path / "out").num_rows == clips
    assert read_rows(tmp_path / "out/rejected.jsonl") == []
