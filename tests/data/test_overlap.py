"""What is held out stays held out: in training, scoring, language models and labelling."""

import csv
import io
import shutil

import numpy as np
import pytest
import soundfile
import soxr
from datasets import Dataset

import klaam_pipeline as kp
from klaam_pipeline import audio
from klaam_pipeline.config.load import load_recipe
from klaam_pipeline.data.load import load_data, run_text
from klaam_pipeline.prepare.prepared_folder import FINGERPRINTS_NAME
from klaam_pipeline.training.lm_text import LMText
from tests.data.streaming.shards import make_clips, write_shards
from tests.making import (
    TALK,
    demo_speech,
    encode,
    noise,
    read_rows,
    recording,
    small_corpus,
    write,
    write_rows,
)
from tests.training.running import stored

with (TALK.parents[3] / "talks.csv").open(encoding="utf-8") as table:
    SENTENCES = list(csv.DictReader(table))[:4]
LONG_TEXT = "سافر الولد إلى المدرسة أمس"


def sentence(number):
    start, end = (float(SENTENCES[number][column]) for column in ("start", "end"))
    return demo_speech(start, end - start)


def add_rows(file, *rows):
    write_rows(file, [*read_rows(file), *rows])


def trained_ids(tmp_path, *corpora):
    flags = ["--dataset_name", *map(str, corpora), f"--cache_dir={tmp_path}", "--preprocessing_num_workers=1"]
    train, _ = load_data(load_recipe(None, flags))
    return [id for corpus in train for id in corpus.column("id")]


def test_copies_of_dev_and_test_are_left_out_listed_and_counted(tmp_path, cli, one_step):
    corpus = small_corpus(tmp_path / "corpus", train=["باب", "سلم"], dev=["مال", "سال"], test=["لم"])
    for name, original in {"rerun": "dev0", "repeat": "test0"}.items():
        shutil.copyfile(corpus / f"{original}.wav", corpus / f"{name}.wav")
        add_rows(corpus / "train.jsonl", {"audio": f"{name}.wav", "text": "بلا"})
    assert one_step(corpus)[0] == 0
    run = tmp_path / "run"
    assert {row["id"] for row in read_rows(run / "left_out.jsonl")} == {"rerun", "repeat"}
    assert stored(run / "plan.json")["corpora"][0]["clips"] == 2
    assert len(read_rows(run / "hypotheses.jsonl")) == 2
    assert stored(run / "all_results.json")["overlapping_clips"] == 2
    assert "overlap dev or test audio: 2" in (run / "report.html").read_text()
    assert "overlap dev or test audio: 2" in cli("push", run, "me/model", "--dry_run")[1]


def test_only_the_clips_that_share_a_span_are_left_out(tmp_path):
    recording(tmp_path / "corpus/episode.wav", noise(10, 0))
    recording(tmp_path / "corpus/other/episode.wav", noise(10, 1))
    spans = {"before": (0, 3), "into": (2.5, 4), "inside": (3.5, 4.5), "barely": (4.8, 7), "after": (5, 8)}
    rows = [
        {"id": id, "audio": "episode.wav", "start": start, "end": end, "text": id}
        for id, (start, end) in spans.items()
    ]
    namesake = {"id": "namesake", "audio": "other/episode.wav", "start": 3, "end": 5, "text": "لا"}
    write_rows(tmp_path / "corpus/train.jsonl", [*rows, namesake])
    write_rows(tmp_path / "corpus/dev.jsonl", [{"audio": "episode.wav", "start": 3, "end": 5, "text": "نعم"}])
    assert sorted(trained_ids(tmp_path, tmp_path / "corpus")) == ["after", "before", "namesake"]


@pytest.mark.parametrize(
    ("suffix", "codec", "rate"),
    [("mp3", "libmp3lame", 44_100), ("m4a", "aac", 22_050), ("wav", "pcm_mulaw", 8_000)],
)
def test_a_reencoded_copy_in_another_corpus_is_found_and_another_reading_is_not(
    tmp_path, suffix, codec, rate
):
    news, archive = small_corpus(tmp_path / "news"), tmp_path / "archive"
    recording(news / "heard.wav", sentence(0))
    add_rows(news / "dev.jsonl", {"audio": "heard.wav", "text": LONG_TEXT})
    recording(archive / "reading.wav", soxr.resample(sentence(0), 16_000, 17_500))  # a deeper voice
    encode(archive / f"copy.{suffix}", 0.5 * soxr.resample(sentence(0)[700:], 16_000, rate), rate, codec)
    rows = [
        {"audio": "reading.wav", "text": LONG_TEXT},
        {"audio": f"copy.{suffix}", "text": "سافر ولد الى المدرسة أمس."},
    ]
    write_rows(archive / "train.jsonl", rows)
    assert trained_ids(tmp_path, news, archive)[4:] == ["reading"]


def test_a_folder_without_fingerprints_gets_them_in_the_cache(tmp_path):
    corpus = small_corpus(tmp_path / "corpus")
    shutil.copyfile(corpus / "dev0.wav", corpus / "train0.wav")
    kp.build_dataset(corpus, tmp_path / "prepared", num_workers=1)
    for file in (tmp_path / "prepared").glob(f"*/{FINGERPRINTS_NAME}"):
        file.unlink()
    assert trained_ids(tmp_path, tmp_path / "prepared") == ["train1", "train2", "train3"]
    assert len(list(tmp_path.glob(f"klaam_pipeline/*/{FINGERPRINTS_NAME}"))) == 2


def test_a_corpus_that_is_all_dev_leaves_the_mix_and_alone_is_refused(tmp_path, one_step):
    corpus = small_corpus(tmp_path / "corpus")
    rerun = write_rows(
        tmp_path / "rerun/train.jsonl", [{"audio": str(corpus / "dev0.wav"), "text": "مال"}]
    ).parent
    assert one_step(corpus, "--dataset_name", rerun, "--probabilities", "0.5", "0.5")[0] == 0
    assert [part["name"] for part in stored(tmp_path / "run/plan.json")["corpora"]] == ["corpus"]
    shutil.copyfile(corpus / "dev.jsonl", corpus / "train.jsonl")
    assert "every clip is also in dev" in one_step(corpus, "--overwrite_output_dir")[2]


def write_parquet(file, clips, **columns):
    def as_wav(samples):
        buffer = io.BytesIO()
        soundfile.write(buffer, samples, 16_000, format="WAV")
        return {"bytes": buffer.getvalue(), "path": None}

    file.parent.mkdir(parents=True, exist_ok=True)
    cells = {"audio": list(map(as_wav, clips)), "text": ["باب"] * len(clips), "duration": [1.0] * len(clips)}
    Dataset.from_dict(cells | columns).to_parquet(file)
    return file.parent


def test_a_stream_is_checked_as_it_loads(tmp_path, cli, one_step):
    write_parquet(tmp_path / "shards/dev.parquet", [noise(1, 0)])
    shards = write_parquet(tmp_path / "shards/train.parquet", [noise(1, seed) for seed in range(3)])
    assert one_step(shards, "--streaming", "--max_steps=3")[0] == 0
    assert [row["id"] for row in read_rows(tmp_path / "run/left_out.jsonl")] == ["train_1"]
    scoring = ["--model", tmp_path / "run", "--output_dir", tmp_path / "scores", "--cache_dir", tmp_path]
    assert "trained on all 3" in cli("evaluate", shards, "--split=train", *scoring)[2]


def test_a_language_model_learns_no_dev_text_from_a_stream(tmp_path, one_step):
    clips = make_clips(6)
    write_shards(write_shards(tmp_path / "shards", "parquet", clips), "parquet", clips[:2], split="dev")
    assert one_step(tmp_path / "shards", "--streaming")[0] == 0
    recipe = load_recipe(tmp_path / "run/recipe.yaml")
    expected = [clip["text"] for clip in clips[2:]]
    assert run_text(tmp_path / "run")[0] == expected
    assert list(LMText(recipe).sentences(*load_data(recipe))) == expected


def test_evaluate_leaves_out_what_the_model_trained_on(tmp_path, one_step, tiny_model):
    corpus = small_corpus(tmp_path / "corpus", train=["باب", "سلم", "بل", "لا", "مال", "سال", "لم", "سم"])
    assert one_step(corpus, "--dev_share=0.25")[0] == 0
    run = tmp_path / "run"
    settings = {"cache_dir": tmp_path / "cache", "output_dir": tmp_path / "scores"}
    copy = shutil.copytree(corpus, tmp_path / "copy")
    shutil.rmtree(corpus)
    for model in (run, run / "checkpoint-1"):
        metrics = kp.evaluate(copy, model=model, **settings)
        assert metrics["trained_clips_left_out"] == 6
        scored, held_out = (
            {row["id"] for row in read_rows(folder / "hypotheses.jsonl")}
            for folder in (tmp_path / "scores", run)
        )
        assert scored == held_out
    assert kp.evaluate(copy, model=run, include_trained=True, **settings)["trained_clips_scored"] == 6
    assert "flatter" in (tmp_path / "scores/report.html").read_text()
    assert kp.evaluate(copy, model=tiny_model, **settings)["utterances"] == 8
    other = small_corpus(tmp_path / "other/corpus", seed=1, train=["باب", "سلم"])
    assert kp.evaluate(other, model=run, **settings)["utterances"] == 2


@pytest.mark.parametrize("is_prepared", [False, True])
def test_lm_learns_no_held_out_text(tmp_path, cli, is_prepared):
    corpus = small_corpus(tmp_path / "corpus", train=["باب", "نعم"], dev=["مال", LONG_TEXT, "نعم"])
    add_rows(corpus / "train.jsonl", {"audio": "dev0.wav", "text": "مال"})
    news = write(tmp_path / "news.txt", f"قيل {LONG_TEXT} صباحا\n")
    if is_prepared:
        kp.build_dataset(corpus, corpus := tmp_path / "prepared", num_workers=1)
    assert cli("lm", corpus, news, "--output", tmp_path / "lm.arpa")[0] == 0
    words = set((tmp_path / "lm.arpa").read_text().split())
    assert {"باب", "نعم", "قيل", "صباحا"} <= words
    assert not {"مال", "المدرسة"} & words


@pytest.mark.parametrize("is_prepared", [False, True])
def test_label_leaves_out_a_copy_of_a_dev_recording(tmp_path, cli, tiny_model, is_prepared):
    corpus = small_corpus(tmp_path / "corpus", train=["باب"])
    recording(corpus / "ep.wav", demo_speech(0, 9))
    write_rows(corpus / "dev.jsonl", [{"audio": "ep.wav", "start": 4.03, "end": 7.1, "text": "نعم"}])
    recording(tmp_path / "pile/new.wav", demo_speech(12, 9))
    recording(tmp_path / "pile/rerun.ogg", demo_speech(0, 9))
    encode(tmp_path / "pile/delayed.aac", demo_speech(0, 9), 16_000, "aac")
    recording(tmp_path / "pile/early.wav", demo_speech(0.54, 9))
    if is_prepared:
        kp.build_dataset(corpus, corpus := tmp_path / "prepared", num_workers=1)
    flags = [
        "--model",
        tiny_model,
        "--exclude",
        corpus,
        "--output_dir",
        tmp_path / "out",
        "--cache_dir",
        tmp_path,
    ]
    assert cli("label", tmp_path / "pile", *flags)[0] == 0
    assert {row["recording"] for row in read_rows(tmp_path / "out/train.jsonl")} == {"new"}


def test_validated_and_other_are_not_train(tmp_path, one_step):
    for seed, split in enumerate(["validated", "invalidated", "other"]):
        write_parquet(tmp_path / f"ar/{split}-00000-of-00001.parquet", [noise(1, seed)] * (seed + 2))
    assert len(kp.build_dataset(tmp_path / "ar", cache_dir=tmp_path, num_workers=1)["train"]) == 2
    write_parquet(tmp_path / "ar/train-00000-of-00001.parquet", [noise(1, 9)])
    assert len(kp.build_dataset(tmp_path / "ar", cache_dir=tmp_path, num_workers=1)["train"]) == 1
    assert one_step(tmp_path / "ar", "--streaming")[0] == 0
    assert stored(tmp_path / "run/plan.json")["corpora"][0]["clips"] == 1


@pytest.mark.parametrize(
    ("column", "options"), [("video_id", {}), ("episode", {"recording_column": "episode"})]
)
def test_dev_share_never_divides_a_video(tmp_path, column, options):
    videos = {column: [f"v{number % 3}" for number in range(12)]}
    corpus = write_parquet(tmp_path / "data/train.parquet", [noise(1, seed) for seed in range(12)], **videos)
    clips = kp.build_dataset(corpus, cache_dir=tmp_path, num_workers=1, dev_share=0.3, **options)
    assert set(clips["train"][column]).isdisjoint(clips["dev"][column])
    assert len(audio.from_flac(clips["dev"][0]["audio"]["bytes"])) == 16_000


def test_a_split_of_single_clips_is_not_said_to_be_by_recording(tmp_path, cli):
    corpus = small_corpus(tmp_path / "corpus", train=["باب"] * 4)
    _, printed, _ = cli(
        "prepare", corpus, "--output_dir", tmp_path / "out", "--dev_share=0.25", "--num_workers=1"
    )
    assert "Set apart clip by clip" in printed


def test_other_takes_of_a_word_are_no_overlap(real_data, tmp_path):
    """One speaker says each word three times, and some takes have nearly the same peaks."""
    words = (real_data / "commands/words.ctm").read_text(encoding="utf-8").splitlines()[:120]
    rows = []
    for name, _, start, seconds, text, *_ in map(str.split, words):
        (file,) = real_data.glob(f"commands/mgb3/**/{name}.flac")
        rows.append({"audio": str(file), "start": float(start), "duration": float(seconds), "text": text})
    write_rows(tmp_path / "words/train.jsonl", rows[:40])
    write_rows(tmp_path / "words/dev.jsonl", rows[40:])
    assert len(trained_ids(tmp_path, tmp_path / "words")) == 40


@pytest.mark.parametrize("text", ["نعم جدا", "سافر الولد إلى المدرسة"])
def test_a_clip_that_holds_a_dev_clip_is_left_out(tmp_path, text):
    corpus = small_corpus(tmp_path / "corpus", train=["باب"], dev=["مال"])
    recording(corpus / "short.wav", sentence(0))
    recording(corpus / "long.wav", np.concatenate([sentence(2), sentence(1), sentence(0)]))
    add_rows(corpus / "dev.jsonl", {"audio": "short.wav", "text": text})
    add_rows(corpus / "train.jsonl", {"audio": "long.wav", "text": f"ثم عاد أخوه مساء و {text}"})
    assert trained_ids(tmp_path, corpus) == ["train0"]


def test_numbered_clips_of_two_splits_are_not_one_recording(real_data, tmp_path):
    lines = (real_data / "commands/words.ctm").read_text(encoding="utf-8").splitlines()
    words = [line.split() for line in lines[:110]]
    (file,) = real_data.glob(f"commands/mgb3/**/{words[0][0]}.flac")
    samples, _ = soundfile.read(file)
    for split, own in {"train": words[:55], "dev": words[55:]}.items():
        for number, (_, _, start, seconds, text, *_) in enumerate(own):
            clip = samples[round(16_000 * float(start)) :][: round(16_000 * float(seconds))]
            recording(tmp_path / f"words/{split}/{number}.wav", clip)
            write(tmp_path / f"words/{split}/{number}.txt", text)
    assert len(trained_ids(tmp_path, tmp_path / "words")) == 55
