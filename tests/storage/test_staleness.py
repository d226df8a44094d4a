"""No cache gives a result for files that have changed, and none trusts a damaged file."""

import gzip
import json
import os
import shutil
from pathlib import Path

import pytest

from klaam_pipeline import audio, files
from klaam_pipeline.audio import archives
from klaam_pipeline.errors import InputError
from klaam_pipeline.lm import kneser_ney
from tests.making import demo_speech, noise, read_rows, recording, small_corpus, write, write_tar


def replace_keeping_date(file, rewrite):
    before = file.stat()
    rewrite()
    assert file.stat().st_size == before.st_size
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def write_shard(file, seed, text="باب"):
    wav = recording(file.parent.parent / "scratch.wav", noise(1, seed)).read_bytes()
    return write_tar(file, {f"{file.stem}.wav": wav, f"{file.stem}.txt": text.encode()})


def weights_of(run):
    return (run / "model.safetensors").read_bytes()


def test_a_replaced_shard_is_fetched_again(tmp_path, one_step):
    shard = write_shard(tmp_path / "shards/train-0.tar", seed=0)
    flags = ["--streaming", "--max_steps=3", "--overwrite_output_dir"]
    assert one_step(shard.parent, *flags)[0] == 0
    first = weights_of(tmp_path / "run")
    replace_keeping_date(shard, lambda: write_shard(shard, seed=1))
    assert one_step(shard.parent, *flags)[0] == 0
    assert weights_of(tmp_path / "run") != first


@pytest.mark.parametrize("change", [{"seed": 99}, {"seed": 2, "text": "بابا"}, None])
def test_a_streamed_run_resumes_only_on_the_same_shards(tmp_path, one_step, monkeypatch, change):
    monkeypatch.setattr("klaam_pipeline.data.streaming.opening._MAX_SAMPLE_BLOCKS", 1)
    shards = [write_shard(tmp_path / f"shards/train-{number}.tar", number) for number in range(4)]
    code, _, logged = one_step(shards[0].parent, "--streaming", "--max_seconds=2")
    assert code == 0, logged
    if change:
        write_shard(shards[2], **change)
    moved = shutil.copytree(shards[0].parent, tmp_path / "moved/shards")
    resuming = ["--max_steps=2", "--resume_from_checkpoint=last"]
    code, _, logged = one_step(moved, "--streaming", "--max_seconds=2", *resuming)
    assert code == (2 if change else 0), logged
    assert ("has other" in logged) == bool(change)


@pytest.mark.parametrize(
    ("flags", "pattern"),
    [
        (["--freeze_layers=1", "--cache_frozen_layers"], "layers-*/*.safetensors"),
        (["--streaming"], "streamed-blocks/*.block"),
        (["--noise_dir=noises", "--noise_prob=1"], "sounds-*/*.f16"),
    ],
)
def test_zeros_inside_a_cached_file_are_noticed(tmp_path, one_step, flags, pattern):
    recording(tmp_path / "noises/hum.wav", noise(1, 99))
    corpus = write_shard(tmp_path / "shards/train-0.tar", seed=0).parent
    flags = [*flags, f"--data_root={tmp_path}", "--max_steps=3", "--overwrite_output_dir"]
    assert one_step(corpus, *flags)[0] == 0
    sound = weights_of(tmp_path / "run")
    (cached,) = (tmp_path / "cache/klaam_pipeline").glob(pattern)
    content = bytearray(cached.read_bytes())
    content[1000:3000] = bytes(2000)
    cached.write_bytes(content)
    assert one_step(corpus, *flags)[0] == 0
    assert weights_of(tmp_path / "run") == sound


@pytest.fixture
def labelled(tmp_path, cli, tiny_model):
    model = shutil.copytree(tiny_model, tmp_path / "model")

    def labelled():
        code, _, logged = cli("label", tmp_path / "audio", "--model", model, "--output_dir", tmp_path / "out")
        return logged if code else read_rows(tmp_path / "out/train.jsonl")

    return labelled


def test_labels_follow_the_audio_and_the_teachers_vocabulary(tmp_path, labelled):
    file = recording(tmp_path / "audio/a.wav", demo_speech(0, 5))
    first = labelled()
    (result,) = tmp_path.glob("out/.recordings/*/*.jsonl")
    made = result.stat().st_mtime_ns
    file.chmod(0o600)
    assert labelled() == first
    assert result.stat().st_mtime_ns == made

    replace_keeping_date(file, lambda: recording(file, demo_speech(12, 5)))
    assert labelled() != first
    vocabulary = tmp_path / "model/vocab.json"
    write(vocabulary, vocabulary.read_text().replace('"A"', '"a"'))
    assert "made with another model" in labelled()


def test_a_recording_that_could_not_be_read_is_tried_again(tmp_path, labelled, monkeypatch):
    recording(tmp_path / "audio/a.wav", demo_speech(0, 5))

    def refuse(*_, **__):
        raise PermissionError(13, "Permission denied")

    def fail(*_, **__):
        raise audio.AudioError("Permission denied")
        yield

    with monkeypatch.context() as patch:  # root may read any file
        patch.setattr("klaam_pipeline.pseudo_labels.results.checksum_file", refuse)
        patch.setattr("klaam_pipeline.audio.inputs.decode_channels", fail)
        assert labelled() == []
    assert labelled()


def test_a_shard_that_expands_does_not_outgrow_the_cache(tmp_path, one_step):
    shard = write_tar(tmp_path / "shards/train.tar.gz", {"a.txt": b"a", "a.bin": bytes(5_000_000)})
    code, _, logged = one_step(shard.parent, "--streaming", "--stream_cache_gb=0.001")
    assert code == 2
    assert "train.tar.gz: expands" in logged
    assert sum(file.stat().st_size for file in (tmp_path / "cache").rglob("*") if file.is_file()) < 1_000_000


def test_a_compressed_tar_is_refused_by_its_headers(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MAX_COMPRESSED_MEMBER_BYTES", 1000)
    with pytest.raises(InputError, match=r"a\.tar\.gz: expands"):
        list(archives.list_tar(write_tar(tmp_path / "a.tar.gz", {"a.wav": bytes(1001)})))


def test_a_large_gzip_is_measured_before_it_is_held(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_UNMEASURED_BYTES", 100)
    file = write(tmp_path / "text.gz", gzip.compress(bytes(5000)))
    assert files.read_bytes(file, 5000) == bytes(5000)
    held = []
    read_start = files._read_start
    monkeypatch.setattr(files, "_read_start", lambda path, size: held.append(size) or read_start(path, size))
    with pytest.raises(InputError, match="over the limit"):
        files.read_bytes(file, 4999)
    assert held == [101]


def test_lm_counts_its_words_before_it_reads_them(tmp_path, cli, monkeypatch):
    monkeypatch.setattr(kneser_ney, "MAX_WORDS", 190)
    texts = [
        write(tmp_path / f"{name}.txt.gz", gzip.compress("نعم  لا نعم لا\n".encode() * 25)) for name in "ab"
    ]
    assert cli("lm", texts[0], "--output", tmp_path / "lm.arpa")[0] == 0
    assert (
        "b.txt.gz: brings the text to over 190 words"
        in cli("lm", *texts, "--output", tmp_path / "lm.arpa")[2]
    )


@pytest.mark.parametrize("name", ["metrics.json", "hypotheses.jsonl", "plan.json", "trainer_state.json"])
def test_deep_json_in_a_result_folder_is_damage(tmp_path, cli, one_step, name):
    assert one_step(small_corpus(tmp_path / "corpus"))[0] == 0
    run = tmp_path / "run"
    write(run / name, "[" * 100_000 + "]" * 100_000)
    for command in [("report", run), ("compare", run, run)][: 1 if name == "plan.json" else 2]:
        code, _, logged = cli(*command)
        assert code == 2
        assert f"{name}: is damaged" in logged


def test_compare_shows_the_settings_that_were_evaluated(tmp_path, cli, one_step):
    corpus = small_corpus(tmp_path / "corpus")
    for rate in (0.01, 0.001):
        assert one_step(corpus, f"--learning_rate={rate}", "--overwrite_output_dir")[0] == 0
        scores = ["--output_dir", tmp_path / str(rate), "--cache_dir", tmp_path / "cache"]
        assert cli("evaluate", corpus, "--model", tmp_path / "run", *scores)[0] == 0
    _, printed, _ = cli("compare", Path(tmp_path, "0.01"), Path(tmp_path, "0.001"), "--json")
    assert json.loads(printed)["settings"] == {"learning_rate": [0.01, 0.001]}
