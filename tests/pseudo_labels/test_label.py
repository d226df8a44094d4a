import shutil
import sys
from pathlib import Path

import jiwer
import numpy as np
import pytest

import klaam_pipeline as kp
from klaam_pipeline import audio, build_dataset
from klaam_pipeline.inference.whisper import WhisperOutput
from klaam_pipeline.inference.whisper_decoder import WhisperTranscript
from klaam_pipeline.pseudo_labels import clips, confidence
from klaam_pipeline.pseudo_labels.hallucinations import find_hallucination
from klaam_pipeline.segment import Word
from klaam_pipeline.text import normalize
from tests.making import TALK, read_rows, recording, tiny_whisper, write, write_rows
from tests.training.running import ON_LOOPBACK, Job, stored

CORPORA = TALK.parents[2]


@pytest.fixture(scope="module")
def talk():
    return np.concatenate(list(audio.stream(TALK)))


@pytest.fixture
def archive(tmp_path, talk):
    recording(tmp_path / "archive/blood test.wav", talk[:480_000])
    recording(tmp_path / "archive/more/b.flac", talk[480_000:800_000])
    recording(tmp_path / "archive/silence.wav", np.zeros(80_000))
    return tmp_path / "archive"


@pytest.fixture
def label(cli, archive, tiny_model, tmp_path):
    return lambda *flags: cli(
        "label", archive, "--model", tiny_model, "--output_dir", tmp_path / "labels", *flags
    )


def test_an_archive_becomes_a_corpus_of_bounded_clips(label, archive, tiny_model, tiny_recipe, cli, tmp_path):
    write(archive / "broken.mp3", "no audio")
    code, printed, logged = label("--max_seconds=3", "--check_model", tiny_model)
    assert code == 0
    assert "broken.mp3: cannot be decoded" in logged
    assert "model-labelled by" in printed
    rows = read_rows(tmp_path / "labels/train.jsonl")
    assert {row["recording"] for row in rows} == {"blood test", "more/b"}
    assert sum(row["end"] - row["start"] for row in rows) > 20  # a random model has long words
    for row in rows:
        assert 0.3 <= row["end"] - row["start"] <= 3
        assert row["start"] <= row["words"][0]["start"] < row["words"][-1]["end"] <= row["end"]
        assert 0 < row["confidence"] < 1
        assert row["teacher"] == tiny_model.name
    assert "<audio" in (tmp_path / "labels/report.html").read_text()

    prepared = build_dataset(tmp_path / "labels", tmp_path / "prepared", num_workers=1)
    assert list(prepared) == ["train"]
    assert prepared["train"]["confidence"][:] == [row["confidence"] for row in rows]
    assert (
        f"model-labelled transcripts, by {tiny_model.name}"
        in cli("push", tmp_path / "prepared", "me/a", "--dry_run")[1]
    )
    evaluated = cli(
        "evaluate", tmp_path / "prepared", "--model", tiny_model, "--output_dir", tmp_path / "scores"
    )
    assert "measures agreement with that model" in evaluated[2]
    planned = cli("plan", "--dataset_name", tmp_path / "prepared", "--model", tiny_model)
    assert "is model-labelled, by" in planned[1]


def test_disagreement_is_the_check_models_cer_on_the_clip(label, archive, speller, tmp_path):
    assert label("--check_model", speller)[0] == 0
    checker = kp.Recognizer(speller, vad=False)
    rows = read_rows(tmp_path / "labels/train.jsonl")
    assert rows
    for row in rows:
        samples = np.concatenate(list(audio.stream(Path(row["audio"]))))
        heard = checker.transcribe(samples[round(row["start"] * 16_000) : round(row["end"] * 16_000)]).text
        assert row["disagreement"] == pytest.approx(jiwer.cer(normalize(row["text"]), heard), abs=0.02)


def test_label_from_python_leaves_out_what_exclude_evaluates_on(archive, tiny_model, talk, tmp_path):
    recording(tmp_path / "talks/renamed.wav", talk[480_000:800_000])
    write_rows(tmp_path / "talks/dev.jsonl", [{"audio": "renamed.wav", "start": 1, "end": 9, "text": "نعم"}])
    folders = {"output_dir": tmp_path / "labels", "cache_dir": tmp_path / "cache"}
    labels = kp.label(archive, model=tiny_model, exclude=tmp_path / "talks", **folders)
    rows = read_rows(tmp_path / "labels/train.jsonl")
    assert {row["recording"] for row in rows} == {"blood test"}
    assert labels.clips == len(rows)
    assert "talks evaluates on them: 1, such as b.flac" in labels.notes[0]


def test_a_second_run_does_only_what_is_missing(label, archive, talk, tmp_path, monkeypatch):
    def interrupt_in_the_second(self, stretch, starts_in_speech):
        if stretch.seconds == 20:
            raise KeyboardInterrupt
        return find_pieces(self, stretch, starts_in_speech)

    def results():
        return {file: file.stat().st_mtime_ns for file in tmp_path.glob("labels/.recordings/*/*.jsonl")}

    find_pieces = clips.PseudoLabeller.find_pieces
    with monkeypatch.context() as patch:
        patch.setattr(clips.PseudoLabeller, "find_pieces", interrupt_in_the_second)
        assert label()[0] == 130
    assert not list(tmp_path.glob("labels/**/*.partial"))
    assert not (tmp_path / "labels/train.jsonl").exists()
    label()
    first = results()
    recording(archive / "new.wav", talk[:160_000])
    label()
    assert len(results()) == 4
    assert results().items() > first.items()
    assert "Decoding on" not in label()[2]

    assert "another max_seconds; give another output_dir" in label("--max_seconds=5")[2]
    assert label("--max_seconds=5", "--overwrite")[0] == 0
    assert results().keys().isdisjoint(first)


def test_someones_file_is_replaced_only_with_overwrite(label, tmp_path):
    file = write(tmp_path / "labels/train.jsonl", "mine")
    assert "replace it with --overwrite" in label()[2]
    assert file.read_text() == "mine"
    assert label("--overwrite")[0] == 0
    assert read_rows(file)


def test_a_dev_set_suggests_a_threshold_and_stays_out_of_the_pile(label, archive, tmp_path):
    shutil.copy(CORPORA / "programmes/wav/synthetic_04.opus", archive / "renamed.opus")
    _, printed, _ = label("--dev", CORPORA / "programmes", "--cache_dir", tmp_path / "cache")
    assert "programmes evaluates on them: 1, such as renamed.opus" in printed
    assert "suggests where: {confidence: {min: " in printed
    assert len(stored(tmp_path / "labels/klaam_labels.json")["dev_clips"]) == 20
    assert "True CER" in (tmp_path / "labels/report.html").read_text()


def test_the_suggested_threshold_is_the_lowest_that_takes_a_quarter_off():
    dev_clips = [(0.5, 6, 10), (0.7, 5, 10), *[(0.9, 1, 10)] * 2, *[(0.95, 1, 10)] * 2]
    assert confidence.suggest_threshold(dev_clips) == 0.505


@pytest.mark.slow
def test_two_ranks_share_the_recordings(label, archive, tiny_model, tmp_path):
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--config_file=configs/multi_gpu.yaml"]
    command = [
        *launch,
        "--num_processes=2",
        "-m",
        "klaam_pipeline",
        "label",
        archive,
        f"--model={tiny_model}",
    ]
    with Job(
        [*command, "--dtype=float32", f"--output_dir={tmp_path}/two"], tmp_path / "log", ON_LOOPBACK
    ) as job:
        job.finish()
    assert job.printed.count("model-labelled by") == 1
    label("--dtype=float32")
    two, one = (read_rows(tmp_path / name / "train.jsonl") for name in ("two", "labels"))
    assert [row["id"] for row in two] == [row["id"] for row in one]


def test_a_random_whispers_text_is_rejected_with_a_reason(cli, archive, tmp_path):
    whisper = tiny_whisper(tmp_path / "whisper")
    assert cli("label", archive / "more", "--model", whisper, "--output_dir", tmp_path / "labels")[0] == 0
    assert read_rows(tmp_path / "labels/train.jsonl") == []
    reasons = {row["reason"] for row in read_rows(tmp_path / "labels/rejected.jsonl")}
    assert reasons <= {"other_language", "repeated_phrase", "impossible_rate", "no_text"}
    assert reasons


@pytest.mark.parametrize(
    ("text", "seconds", "changes", "reason"),
    [
        ("ذهب الولد إلى المدرسة صباحا", 2.5, {}, None),
        ("لا لا لا لا أريد هذا", 2, {}, None),
        ("نعم", 0.3, {}, None),
        ("قال في هذا، في هذا، في هذا اليوم", 3, {}, "repeated_phrase"),
        ("لا لا لا لا لا", 3, {}, "repeated_phrase"),
        ("وصل القطار متأخرا", 15, {}, "impossible_rate"),
        ("ذهب الولد إلى المدرسة صباحا ثم عاد إلى البيت", 0.5, {}, "impossible_rate"),
        ("ذهب الولد", 1, {"is_complete": False}, "impossible_rate"),
        ("thank you for watching", 2, {}, "other_language"),
        ("شكرا للمشاهدة", 2, {"language_probability": 0.01}, "other_language"),
        ("...", 2, {}, "no_text"),
        ("اشتركوا في القناة.", 2, {}, "stock_credit"),
        ("ترجمة نانسي قنقر", 2, {}, "stock_credit"),
        ("شكراً للمشاهدة", 2, {}, "stock_credit"),
        ("قال لهم اشتركوا في القناة", 2, {}, None),
    ],
)
def test_whispers_inventions(text, seconds, changes, reason):
    output = WhisperOutput(
        **{"text": text, "confidence": 1, "language_probability": 1, "is_complete": True} | changes
    )
    transcript = WhisperTranscript(tuple(Word(word, 0, 1) for word in text.split()), seconds, (output,))
    assert (find_hallucination(transcript, seconds) or [None])[0] == reason


def test_prepare_on_bare_audio_points_to_label(cli, tmp_path):
    recording(tmp_path / "bare/a.wav")
    assert "klaam-pipeline label" in cli("prepare", tmp_path / "bare", "--output_dir", tmp_path / "out")[2]


def test_score_warns_of_model_labelled_references(cli, tmp_path):
    labels = write_rows(tmp_path / "a.jsonl", [{"id": "a", "text": "نعم", "teacher": "m", "confidence": 0.9}])
    assert (
        "is model-labelled"
        in cli("score", "--hypothesis", write(tmp_path / "h", "a لا"), "--reference", labels)[2]
    )
