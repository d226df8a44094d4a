"""The dev clips that a run finds for itself."""

import json
import logging

import numpy as np
import pytest
from datasets import Dataset

from klaam_pipeline import build_dataset
from klaam_pipeline.config.load import load_recipe, make_recipe, save_recipe
from klaam_pipeline.data import dev as dev_module
from klaam_pipeline.data.in_memory import make_recipe_with_datasets
from klaam_pipeline.data.load import load_data, load_evaluation, run_text
from klaam_pipeline.data.plan import make_schedule
from klaam_pipeline.data.streaming.windows import Screening
from klaam_pipeline.errors import InputError
from tests.data.streaming.shards import LAYOUTS, make_clips, write_shards
from tests.making import LETTERS, noise, read_rows, recording, sentence, write, write_rows


def write_split(folder, split="train", count=60, seconds=0.5, **columns):
    """Write clips of one recording. A column is a function of the clip's number."""
    rng = np.random.default_rng(count)
    recording(folder / f"{split}.wav", noise(count * seconds, list(f"{folder.name}{split}".encode())))
    columns = {"speaker": lambda n: f"{split}{n // 3}", "text": lambda n: sentence(rng, 2), **columns}
    rows = [
        {"id": f"{split}-{n}", "audio": f"{split}.wav", "start": n * seconds, "end": (n + 1) * seconds}
        | {name: value(n) for name, value in columns.items()}
        for n in range(count)
    ]
    write_rows(folder / f"{split}.jsonl", rows)
    return folder


def ids(corpora):
    return [clip_id for corpus in corpora for clip_id in corpus.column("id")]


@pytest.fixture
def recipe_of(tmp_path, monkeypatch, caplog):
    """Makes a recipe, under which ten seconds are enough to hold some out."""
    monkeypatch.setattr(dev_module, "MIN_SECONDS_TO_HOLD_OUT", 10)
    caplog.set_level(logging.INFO, "klaam_pipeline")
    common = {"cache_dir": tmp_path / "cache", "preprocessing_num_workers": 1}
    return lambda corpus=None, **keys: make_recipe_with_datasets(common, {"dataset_name": corpus, **keys})


@pytest.fixture
def talks(tmp_path):
    return write_split(tmp_path / "talks", dialect=lambda n: ["Najdi", "Gulf"][n // 3 % 2])


def save_run(recipe, folder):
    write(folder / "plan.json", "{}")
    write(folder / "klaam_run.json", '{"format_version": 3}')
    save_recipe(recipe, folder / "recipe.yaml")
    return folder / "recipe.yaml"


def test_a_default_run_holds_out_dev_and_scores_it(cli, tiny_model, tmp_path):
    corpus = write_split(tmp_path / "talks", count=62, seconds=5)
    run = tmp_path / "run"
    data = ["--dataset_name", corpus, "--cache_dir", tmp_path / "cache", "--preprocessing_num_workers=1"]
    code, _, logged = cli(
        "train", *data, "--model", tiny_model, "--output_dir", run, "--max_steps=1", "--batch_seconds=10"
    )
    assert code == 0, logged
    assert "talks: 6 clips (30" in logged
    assert "flatters" not in logged
    assert "eval_wer" in json.loads((run / "all_results.json").read_text())
    scored = [row["id"] for row in read_rows(run / "hypotheses.jsonl")]
    assert scored == ids(load_evaluation(load_recipe(run / "recipe.yaml")))
    assert json.loads((run / "plan.json").read_text())["corpora"][0]["clips"] == 56
    assert json.loads(cli("plan", "--json", *data)[1])["corpora"][0]["clips"] == 56


def test_under_five_minutes_all_is_trained_on(talks, tmp_path):
    train, evaluation = load_data(make_recipe(None, {"dataset_name": talks, "cache_dir": tmp_path / "cache"}))
    assert len(ids(train)) == 60
    assert evaluation == []


def test_raw_prepared_and_in_memory_corpora_hold_out_the_same_speakers(recipe_of, talks, tmp_path, caplog):
    train, evaluation = load_data(recipe_of(talks))
    assert len(ids(evaluation)) == 6
    assert sorted(ids(train) + ids(evaluation)) == sorted(f"train-{n}" for n in range(60))
    assert set(train[0].column("speaker")).isdisjoint(evaluation[0].column("speaker"))
    assert "are held out as dev, by speaker" in caplog.text
    build_dataset(talks, tmp_path / "prepared", num_workers=1)
    rows = [row | {"audio": str(talks / "train.wav")} for row in read_rows(talks / "train.jsonl")]
    for corpus in (tmp_path / "prepared", Dataset.from_list(rows[::-1])):
        assert sorted(ids(load_data(recipe_of(corpus, seed=7))[1])) == sorted(ids(evaluation))
    assert "flatters" not in caplog.text


@pytest.mark.parametrize("flags", [["--no_eval"], ["--eval", "[]"]])
def test_an_empty_eval_list_holds_nothing_out_and_is_saved(recipe_of, talks, tmp_path, flags):
    write_split(talks, "dev", 4)
    by_flag = load_recipe(None, [f"--dataset_name={talks}", f"--cache_dir={tmp_path}/cache", *flags])
    for recipe in (by_flag, recipe_of(talks, eval=[]), load_recipe(save_run(by_flag, tmp_path / "run"))):
        train, evaluation = load_data(recipe)
        assert len(ids(train)) == 60
        assert evaluation == []


def test_a_train_list_scores_own_dev_splits_and_holds_out_the_rest(recipe_of, talks, tmp_path):
    news = write_split(write_split(tmp_path / "news"), "dev", 4)
    train, evaluation = load_data(recipe_of(train=[news, talks]))
    assert {corpus.name: len(corpus.seconds) for corpus in train} == {"news": 60, "talks": 54}
    assert {corpus.name: len(corpus.seconds) for corpus in evaluation} == {"news": 4, "talks": 6}
    train, evaluation = load_data(recipe_of(train=[news, talks], auto_dev=False))
    assert len(ids(train)) == 120
    assert evaluation == []


@pytest.mark.parametrize("splits", [["dev"], ["test"], ["train", "dev"]])
def test_a_split_that_is_trained_on_is_not_scored(recipe_of, tmp_path, splits):
    for split in splits:
        write_split(tmp_path / "talks", split)
    name = "+".join(splits) if len(splits) > 1 else None
    train, evaluation = load_data(recipe_of(tmp_path / "talks", train_split_name=name))
    assert len(ids(evaluation)) == 6 * len(splits)
    assert set(ids(train)).isdisjoint(ids(evaluation))


def test_dev_without_words_gives_way_to_clips_that_have_some(recipe_of, tmp_path, caplog):
    corpus = write_split(tmp_path / "talks", text=lambda n: "سلام" if n % 3 else "؟")
    write_split(corpus, "dev", 4, text=lambda n: "؟")
    _, (dev,) = load_data(recipe_of(corpus))
    assert set(dev.targets) == {"سلام"}
    assert "its dev split has nothing to score" in caplog.text


def test_no_model_labelled_clip_is_scored(recipe_of, tmp_path):
    columns = {"teacher": lambda n: "model" if n >= 30 else None, "confidence": lambda n: 0.9}
    partly = write_split(tmp_path / "partly", **columns)
    wholly = write_split(tmp_path / "wholly", **columns | {"teacher": lambda n: "model"})
    write_split(wholly, "dev", 4, **columns | {"teacher": lambda n: "model"})
    train, (dev,) = load_data(recipe_of([partly, wholly]))
    assert dev.column("teacher") == [None] * 3
    assert len(ids(train)) == 117


def test_where_and_limits_do_what_they_say(recipe_of, talks):
    (train,), (dev,) = load_data(recipe_of(talks, where="dialect=Gulf"))
    assert (len(train.seconds), len(dev.seconds)) == (27, 3)
    assert set(train.column("dialect") + dev.column("dialect")) == {"Gulf"}
    train, evaluation = load_data(recipe_of(talks, max_train_samples=50, max_eval_samples=2))
    assert (len(ids(train)), len(ids(evaluation))) == (50, 2)
    (train,), _ = load_data(recipe_of(talks, balance_by="speaker"))
    assert len(set(train.column("speaker"))) == 20


def test_a_corpus_that_is_listed_twice_trains_on_no_dev_clip(recipe_of, talks):
    entries = [{"path": talks, "name": "all"}, {"path": talks, "name": "gulf", "where": "dialect=Gulf"}]
    train, evaluation = load_data(recipe_of(train=entries))
    assert evaluation
    assert set(ids(train)).isdisjoint(ids(evaluation))


def test_a_classifier_keeps_every_label_and_is_scored_on_no_other(recipe_of, tmp_path):
    corpus = write_split(tmp_path / "talks", dialect=lambda n: "rare" if n < 3 else f"common{n // 3 % 2}")
    (train,), (dev,) = load_data(recipe_of(corpus, task="classification"))
    assert set(train.targets) == {"rare", "common0", "common1"}
    assert set(dev.targets) == {"common0", "common1"}
    write_split(corpus, "dev", 4, dialect=lambda n: "rare" if n else "unseen")
    recipe = recipe_of(corpus, task="classification")
    _, (dev,) = load_data(recipe)
    assert dev.targets == ["rare"] * 3
    assert dev.rejected == ["dev-0"]
    assert ids(load_evaluation(recipe)) == ids([dev])


def test_evaluating_a_run_with_another_where_scores_no_training_clip(recipe_of, talks, tmp_path):
    recipe = recipe_of(talks, output_dir=tmp_path / "run")
    _, (dev,) = load_data(recipe)
    file = save_run(recipe, tmp_path / "run")
    speaker = dev.column("speaker")[0]
    assert ids(load_evaluation(make_recipe(file, {"where": f"speaker={speaker}"}))) == ids([dev])[:3]


def test_training_text_leaves_dev_out_unless_the_run_had_none(recipe_of, talks, tmp_path):
    recipe = recipe_of(talks)
    file = save_run(recipe, tmp_path / "run")
    assert run_text(file.parent)[0] == load_data(recipe)[0][0].column("text")
    assert len(run_text(file.parent)[0]) == 54
    write(file, file.read_text().replace("auto_dev: true\n", ""))
    write(file.with_name("klaam_run.json"), '{"format_version": 2}')
    assert len(run_text(file.parent)[0]) == 60
    with pytest.raises(InputError, match="nothing to evaluate on"):
        load_evaluation(load_recipe(file))


@pytest.mark.parametrize("pool_seconds", [25, 36_000])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_streamed_corpus_never_trains_on_its_dev_clips(
    recipe_of, tmp_path, monkeypatch, layout, pool_seconds
):
    from klaam_pipeline.audio import from_flac

    monkeypatch.setattr("klaam_pipeline.data.streaming.clips.POOL_SECONDS", pool_seconds)
    clips = [clip | {"speaker": f"speaker{number // 2}"} for number, clip in enumerate(make_clips(48))]
    recipe = recipe_of(write_shards(tmp_path / "shards", layout, clips), streaming=True, max_steps=30)
    (train,), (dev,) = load_data(recipe)
    assert 2 <= len(dev.seconds) <= 8
    by_id = {clip["id"]: clip for clip in clips}
    for clip in dev.clips:
        assert clip["references"] == [by_id[clip["id"]]["text"]]
        assert len(from_flac(clip["audio"]["bytes"])) == round(by_id[clip["id"]]["duration"] * 16_000)
    assert ids(load_evaluation(recipe)) == ids([dev])

    reader = train.reader()
    schedule = make_schedule(recipe, [train], 1, 20, Screening(outputs=list(LETTERS)))
    trained = {clip_id for batch in schedule for clip_id in reader.ids(batch.rows, batch.blocks)}
    assert trained == by_id.keys() - set(ids([dev]))
    assert {by_id[clip_id]["speaker"] for clip_id in trained}.isdisjoint(dev.column("speaker"))
    assert set(train.known_targets) <= {by_id[clip_id]["text"] for clip_id in trained}


def test_a_streamed_corpus_without_lengths_still_gives_max_train_samples(recipe_of, tmp_path):
    shards = write_shards(tmp_path / "shards", "webdataset", make_clips(48))
    train, evaluation = load_data(recipe_of(shards, streaming=True, max_steps=3, max_train_samples=24))
    assert len(ids(train)) == 24
    assert evaluation
    assert set(ids(train)).isdisjoint(ids(evaluation))
