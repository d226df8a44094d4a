import gzip
import json
import logging
import subprocess
import sys
import time
from collections import Counter
from itertools import count, cycle, islice

import numpy as np
import psutil
import pytest
import torch
from transformers import TrainerCallback

from klaam_pipeline import InputError, audio, build_dataset
from klaam_pipeline.errors import HubUnreachableError
from klaam_pipeline.hub import dataset_upload
from tests.data.streaming.shards import LAYOUTS, encoded, make_clips, publish, write_shards
from tests.hub.server import TOKEN
from tests.making import ROOT, read_rows, spelling_corpus, tone, write
from tests.training.running import (
    ON_LOOPBACK,
    Job,
    SendSigterm,
    launcher,
    run_recipe,
    stored,
    trainer_for,
    weights,
)

CLIPS = make_clips(96)
CORPUS_BYTES = sum(len(clip["audio"]) for clip in CLIPS)
SMALL_CACHE = f"--stream_cache_gb={0.7 * CORPUS_BYTES / 1e9}"


@pytest.fixture
def flags(tiny_model, tmp_path):
    def for_corpus(corpus, *more, cache="cache"):
        model = [f"--model_name_or_path={tiny_model}", "--use_cpu", "--batch_seconds=4", "--disable_tqdm"]
        return [*model, f"--dataset_name={corpus}", f"--cache_dir={tmp_path / cache}", "--streaming", *more]

    return for_corpus


def load(trainer, batches=None):
    """Return the id, the text and the length of each clip of each batch."""
    loader = trainer.get_train_dataloader()
    tokens = {number: token for token, number in trainer.task.collate.vocabulary.items()}
    loaded = []
    for batch in islice(loader, batches):
        contents = batch["contents"]
        texts = [
            "".join(tokens[label] for label in labels[:length].tolist()).replace("|", " ")
            for labels, length in zip(batch["labels"], contents.tokens, strict=False)
        ]
        loaded.append(list(zip(contents.ids, texts, contents.seconds, strict=True)))
    return loaded


def first_pass(batches, clips):
    return [clip for batch in batches for clip in batch][:clips]


def assert_same_weights(first, second):
    for name, tensor in weights(first).items():
        assert torch.equal(tensor, weights(second)[name]), name


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("on_hub", [False, True])
def test_a_pass_has_each_clip_once_with_its_own_audio(layout, on_hub, flags, loopback_hub, tmp_path):
    corpus = write_shards(tmp_path / "shards", layout, CLIPS)
    if on_hub:
        publish(loopback_hub, corpus)
    trainer = trainer_for(
        None, tmp_path / "run", *flags("them/clips" if on_hub else corpus, "--max_steps=60", SMALL_CACHE)
    )
    batches = load(trainer)
    assert sorted(first_pass(batches, 96)) == [(clip["id"], clip["text"], clip["duration"]) for clip in CLIPS]
    assert all(len(batch) * max(clip[2] for clip in batch) <= 4 for batch in batches)
    kept = sum(file.stat().st_size for file in (tmp_path / "cache").rglob("*.block"))
    assert 0 < kept <= 0.7 * CORPUS_BYTES
    assert not list((tmp_path / "cache").rglob("klaam_dataset.json"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_resumed_run_has_the_same_bits(layout, flags, tmp_path):
    corpus = write_shards(tmp_path / "shards", layout, CLIPS)
    settings = ["--max_steps=36", SMALL_CACHE, "--speed_perturbation", "0.9", "1.1"]
    run_recipe(None, tmp_path / "straight", *flags(corpus, *settings))
    for attempt in count():
        resumed = flags(
            corpus, *settings, f"--dataloader_num_workers={attempt % 2 * 2}", cache=f"cache{attempt}"
        )
        if run_recipe(None, tmp_path / "resumed", *resumed, callbacks=[SendSigterm(7, 33)]).finished:
            break
    assert attempt == 2
    assert_same_weights(tmp_path / "straight", tmp_path / "resumed")


def test_pushed_shards_are_planned_without_their_audio(loopback_hub, flags, cli, monkeypatch, tmp_path):
    monkeypatch.setattr(dataset_upload, "SHARD_BYTES", 4_000_000)
    corpus = spelling_corpus(tmp_path / "tones", {"train": 400, "dev": 3}, seed=0)
    clips = build_dataset(corpus, tmp_path / "clips", num_workers=1)["train"]
    assert cli("push", tmp_path / "clips", "me/clips")[0] == 0
    printed = cli("plan", "--json", *flags("me/clips"))[1]
    assert json.loads(printed)["corpora"][0]["clips"] == 400
    size = sum(map(len, loopback_hub.repos["dataset", "me/clips"].files.values()))
    assert loopback_hub.bytes_sent < 0.1 * size

    one_pass = flags("me/clips", "--num_train_epochs=1", "--join_share=0", "--no_eval")
    batches = load(trainer_for(None, tmp_path / "run", *one_pass))
    expected = [
        (clip["id"], clip["text"], len(audio.from_flac(clip["audio"]["bytes"])) / 16_000) for clip in clips
    ]
    assert sorted(first_pass(batches, None)) == sorted(expected)
    assert loopback_hub.bytes_sent < 1.1 * size


@pytest.mark.parametrize("layout", LAYOUTS)
def test_where_and_mixing_with_a_prepared_corpus(layout, tiny_recipe, tmp_path):
    corpus = write_shards(tmp_path / "shards", layout, CLIPS)
    streamed = f"path: {corpus}, streaming: true, where: {{dialect: Gulf}}"
    recipe = write(
        tmp_path / "recipe.yaml", tiny_recipe.read_text().replace("path: small, p", f"{streamed}, p")
    )
    unscored = ["--max_steps=120", "--no_eval"]  # some of these clips are the recipe's dev clips
    trainer = trainer_for(recipe, tmp_path / "run", *unscored, f"--cache_dir={tmp_path}")
    ids = [clip[0] for clip in first_pass(load(trainer), None)]
    gulf = [id for id in ids if id.startswith("clip")]
    assert len(gulf) / len(ids) == pytest.approx(0.3, abs=0.02)
    assert sorted(gulf[:32]) == sorted(gulf[32:64]) == [clip["id"] for clip in CLIPS[2::3]]
    assert gulf[:32] != gulf[32:64]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_classifier_streams_and_its_loader_resumes(layout, flags, tmp_path):
    corpus = write_shards(tmp_path / "shards", layout, CLIPS)
    settings = flags(corpus, "--task=classification", "--max_steps=30", "--crop_seconds=0.8", SMALL_CACHE)
    settings += ["--balance_by=dialect", "--stream_cache_gb=1"] if layout == "parquet" else []
    settings = [flag for flag in settings if flag != SMALL_CACHE or layout != "parquet"]
    trainer = trainer_for(None, tmp_path / "run", *settings)
    batches = list(trainer.get_train_dataloader())
    for batch in batches:
        ids = batch["contents"].ids
        labels = [trainer.model.config.id2label[label] for label in batch["labels"].tolist()]
        assert labels == [CLIPS[int(id[-3:])]["dialect"] for id in ids]
        assert len(set(labels)) > 1
        assert batch["contents"].seconds.max() <= 0.8

    assert not run_recipe(None, tmp_path / "resumed", *settings, callbacks=[SendSigterm(23)]).finished
    resumed = list(trainer_for(None, tmp_path / "resumed", *settings).get_train_dataloader())
    assert len(resumed) == 7
    for expected, batch in zip(batches[23:], resumed, strict=True):
        assert batch["contents"].ids == expected["contents"].ids
        assert torch.equal(batch["features"], expected["features"])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_bad_rows_are_counted_and_named(layout, flags, tmp_path, caplog):
    clips = [dict(clip) for clip in CLIPS[:24]]
    clips[1]["text"] = ""
    clips[2]["audio"] = b"not audio"
    clips[3] |= {"audio": encoded(np.zeros(32_000)), "duration": 2.0}
    clips[4] |= {"audio": encoded(tone(25)), "duration": 25.0}
    corpus = write_shards(tmp_path / "shards", layout, clips)
    with caplog.at_level(logging.WARNING, "klaam_pipeline"):
        run = run_recipe(None, tmp_path / "run", *flags(corpus, "--max_steps=20"))
    rejected = read_rows(tmp_path / "run/rejected.jsonl")
    reasons = {row["id"]: row["reason"] for row in rejected + read_rows(tmp_path / "run/left_out.jsonl")}
    expected = {"clip001": "no_text", "clip002": "corrupt_audio", "clip003": "silent", "clip004": "too_long"}
    assert reasons == expected
    assert run.metrics["train_rejected_rows"] == len(rejected) == len({row["id"] for row in rejected})
    assert "digital silence" in caplog.text


def test_a_wrong_or_missing_duration_does_not_overfill_a_batch(flags, tmp_path):
    clips = [CLIPS[0] | {"audio": encoded(tone(9))}, CLIPS[1] | {"duration": None}, *CLIPS[2:8]]
    run_recipe(
        None, tmp_path / "run", *flags(write_shards(tmp_path / "shards", "parquet", clips), "--max_steps=6")
    )
    rejected = read_rows(tmp_path / "run/rejected.jsonl")
    assert {row["id"]: row["reason"] for row in rejected} == {"clip000": "bad_times", "clip001": "bad_times"}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_truncated_shard_costs_only_its_own_rows(layout, flags, tmp_path):
    corpus = write_shards(tmp_path / "shards", layout, CLIPS[:24])
    shard = sorted(corpus.glob("train/*"))[1]
    shard.write_bytes(shard.read_bytes()[:100_000])
    run = run_recipe(None, tmp_path / "run", *flags(corpus, "--max_steps=16"))
    rejected = read_rows(tmp_path / "run/rejected.jsonl")
    assert 1 <= run.metrics["train_rejected_rows"] <= 8
    assert all(row["message"].startswith(f"train/{shard.name}") for row in rejected)


def test_compressed_tars(flags, tmp_path):
    corpus = write_shards(tmp_path / "shards", "webdataset", CLIPS[:16])
    for tar in list(corpus.glob("train/*.tar")):
        tar.with_suffix(".tar.gz").write_bytes(gzip.compress(tar.read_bytes()))
        tar.unlink()
    batches = load(trainer_for(None, tmp_path / "run", *flags(corpus, "--max_steps=12")))
    assert sorted(clip[0] for clip in first_pass(batches, 16)) == [clip["id"] for clip in CLIPS[:16]]


def test_the_vocabulary_of_shards_without_lengths(flags, monkeypatch, tmp_path):
    monkeypatch.setattr("klaam_pipeline.data.streaming.opening._SAMPLE_CLIPS", 1)
    clips = [*CLIPS[:23], CLIPS[23] | {"text": "ظ"}]
    for name, layout, more in [
        ("column", "parquet_without_lengths", []),
        ("sample", "webdataset", []),
        ("file", "webdataset", [f"--vocabulary_file={write(tmp_path / 'letters.txt', 'ظ')}"]),
    ]:
        corpus = write_shards(tmp_path / f"{name}-shards", layout, clips)
        run_recipe(None, tmp_path / name, *flags(corpus, "--max_steps=16", "--batch_seconds=20", *more))
        reasons = [row["reason"] for row in read_rows(tmp_path / name / "rejected.jsonl")]
        assert ("ظ" in stored(tmp_path / name / "vocab.json")) == (name != "sample")
        assert reasons == (["not_in_vocabulary"] if name == "sample" else [])


@pytest.mark.parametrize(
    ("layout", "more", "message"),
    [
        ("parquet_without_lengths", ["--max_steps=2", "--balance_by=dialect"], "list it once for each value"),
        ("parquet_without_lengths", ["--max_steps=2", "--where=dialect=Nejdi"], "Najdi"),
        ("parquet", ["--dev_share=0.1"], "dev_share does not work with streaming"),
        ("nemo", ["--stream_cache_gb=0.0001"], "raise stream_cache_gb to"),
        ("parquet", ["--train_split_name=test"], "has no test split"),
        ("parquet", ["--cache_frozen_layers", "--freeze_layers=1"], "remove one of them"),
    ],
)
def test_what_streaming_cannot_do_is_refused(layout, more, message, flags, cli, tmp_path):
    code, _, logged = cli("plan", *flags(write_shards(tmp_path / "shards", layout, CLIPS[:16]), *more))
    assert code == 2
    assert message in logged


def test_an_empty_vocabulary_file_is_refused(flags, tmp_path):
    settings = flags(write_shards(tmp_path / "shards", "parquet", CLIPS[:8]))
    with pytest.raises(InputError, match="lists no characters or labels"):
        trainer_for(None, tmp_path / "run", *settings, f"--vocabulary_file={write(tmp_path / 'a.txt', ' ')}")


def test_a_corpus_without_shards_is_refused(flags, cli, tmp_path):
    assert (
        "has no Parquet or tar shards"
        in cli("plan", *flags(spelling_corpus(tmp_path / "a", {"train": 2}, 0)))[2]
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_max_hours_streams_a_sample_and_fetches_no_more(layout, flags, loopback_hub, tmp_path):
    publish(loopback_hub, write_shards(tmp_path / "shards", layout, CLIPS))
    trainer = trainer_for(
        None, tmp_path / "run", *flags("them/clips", "--max_steps=40", f"--max_hours={20 / 3600}")
    )
    seconds = sum({id: seconds for id, _, seconds in first_pass(load(trainer), None)}.values())
    assert 15 < seconds < 32
    assert sum(file.stat().st_size for file in tmp_path.rglob("*.block")) < 0.4 * CORPUS_BYTES
    assert len({name for name in loopback_hub.downloads if name.endswith(".tar")}) <= 4
    if layout.startswith("parquet"):
        assert len(list(tmp_path.glob("cache/*/*-index-*/*.arrow"))) < 10  # of 24 row groups


def test_passing_failures_are_retried_and_an_outage_saves_the_run(loopback_hub, flags, tmp_path):
    hub = loopback_hub
    publish(hub, write_shards(tmp_path / "shards", "parquet", CLIPS))
    settings = ["--max_steps=30", SMALL_CACHE]
    tries = Counter()

    def fail_now_and_then(_method, path):
        tries[path] += 1
        faults = [None, (429, {"Retry-After": 7}), None, "drop", None, (503, {}), *[None] * 5]
        return faults[tries[path] % len(faults)] if path.endswith(".parquet") else None

    hub.fault = fail_now_and_then
    run_recipe(None, tmp_path / "straight", *flags("them/clips", *settings))
    assert 7 in hub.waits

    class Outage(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            hub.is_down = True

    hub.fault = lambda *_: None
    hub.waits.clear()
    with pytest.raises(HubUnreachableError, match=r"503.*The run is saved at step \d+") as caught:
        run_recipe(
            None, tmp_path / "resumed", *flags("them/clips", *settings, cache="other"), callbacks=[Outage()]
        )
    assert 600 < sum(hub.waits) < 700
    (checkpoint,) = (tmp_path / "resumed").glob("checkpoint-*")
    assert f"step {checkpoint.name.partition('-')[2]}," in str(caught.value)
    hub.is_down = False
    run_recipe(None, tmp_path / "resumed", *flags("them/clips", *settings, cache="other"))
    assert_same_weights(tmp_path / "straight", tmp_path / "resumed")


def test_a_shard_that_changes_under_a_run_stops_it(flags, tmp_path):
    corpus = write_shards(tmp_path / "shards", "parquet", CLIPS)
    trainer = trainer_for(None, tmp_path / "run", *flags(corpus))
    write_shards(corpus, "parquet", CLIPS[::-1])
    with pytest.raises(InputError, match="has changed since the run started"):
        load(trainer)


@pytest.mark.skipif(sys.platform != "linux", reason="gloo is told to use Linux's loopback")
@pytest.mark.parametrize("layout", ["parquet", "webdataset"])
@pytest.mark.slow
def test_two_ranks_fetch_each_byte_once(layout, loopback_hub, flags, tmp_path):
    clips = [*CLIPS[:95], CLIPS[95] | {"audio": b"not audio"}]
    publish(loopback_hub, write_shards(tmp_path / "shards", layout, clips))
    settings = flags("them/clips", "--max_steps=24", "--dataloader_num_workers=2", "--layerdrop=0")
    home = {"HF_ENDPOINT": loopback_hub.url, "HF_TOKEN": TOKEN, "HF_HOME": str(tmp_path / "home")}
    command = [*launcher(2), *settings, f"--output_dir={tmp_path}/two"]
    with Job(command, tmp_path / "log", ON_LOOPBACK | home | {"HF_HUB_OFFLINE": "0"}) as job:
        job.finish()
    size = sum(map(len, loopback_hub.repos["dataset", "them/clips"].files.values()))
    footers = 12 * 2**16 + 24 * 2**15  # shards this small are mostly read along with their light columns
    assert CORPUS_BYTES * 0.95 < loopback_hub.bytes_sent < size + footers
    assert [row["id"] for row in read_rows(tmp_path / "two/rejected.jsonl")] == ["clip095"]
    one = run_recipe(None, tmp_path / "one", *settings, "--gradient_accumulation_steps=2")
    two = stored(tmp_path / "two/all_results.json")
    assert two["train_audio_hours"] == pytest.approx(one.metrics["train_audio_hours"])
    assert two["train_loss"] == pytest.approx(one.metrics["train_loss"], rel=1e-3)


FETCHING = """
import sys, time
from tests.training.running import trainer_for
batches = iter(trainer_for(None, *sys.argv[1:]).get_train_dataloader().sampler)
next(batches)
time.sleep(60)
"""


@pytest.mark.slow
def test_blocks_are_fetched_ahead_by_a_process_that_ends_with_a_killed_trainer(flags, tmp_path):
    settings = flags(write_shards(tmp_path / "shards", "parquet", CLIPS))
    with subprocess.Popen([sys.executable, "-c", FETCHING, tmp_path / "run", *settings], cwd=ROOT) as trainer:
        while len(list(tmp_path.rglob("*.block"))) < 24:
            assert trainer.poll() is None
            time.sleep(0.1)
        children = psutil.Process(trainer.pid).children()
        trainer.kill()
    assert children
    assert not psutil.wait_procs(children, timeout=30)[1]


@pytest.mark.parametrize("layout", ["parquet", "webdataset"])
def test_a_damaged_cache_is_fetched_again(layout, flags, tmp_path):
    settings = flags(write_shards(tmp_path / "shards", layout, CLIPS[:32]), "--max_steps=16")
    expected = load(trainer_for(None, tmp_path / "first", *settings))
    files = [file for suffix in ("block", "arrow", "footer") for file in tmp_path.rglob(f"*.{suffix}")]
    for file, size in zip(files, cycle([0, 3, 200, -9])):
        file.write_bytes(file.read_bytes()[:size])
    assert load(trainer_for(None, tmp_path / "second", *settings)) == expected


def test_streamed_clips_are_joined_in_pairs_and_each_is_still_heard_once(flags, tmp_path):
    corpus = write_shards(tmp_path / "shards", "parquet", CLIPS)
    batches = load(
        trainer_for(None, tmp_path / "run", *flags(corpus, "--num_train_epochs=1", "--join_share=0.2"))
    )
    examples = first_pass(batches, None)
    assert len(examples) < len(CLIPS)
    assert sorted(word for _, text, _ in examples for word in text.split()) == sorted(
        word for clip in CLIPS for word in clip["text"].split()
    )
    assert sum(seconds for *_, seconds in examples) == pytest.approx(sum(clip["duration"] for clip in CLIPS))
