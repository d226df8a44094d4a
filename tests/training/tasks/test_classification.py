import json
import shutil
import signal

import numpy as np
import pytest
import torch
import transformers

import klaam_pipeline as kp
from klaam_pipeline import audio
from tests import making
from tests.making import read_rows, recording, tone, write
from tests.training.fake_gpu import train_on_fake_gpu
from tests.training.running import Job, SendSigterm, launcher, logs, run_recipe, stored, trainer_for, weights

PITCHES = {"high": 3100, "low": 400, "وسط": 1300}
EVERYTHING = ["--mask_time_prob=0.2", "--hidden_dropout=0.1", "--speed_perturbation", "0.9", "1.1"]
EVERYTHING += ["--balance_by=dialect", "--max_steps=8", "--save_steps=1", "--use_cpu"]
CACHED = ["--freeze_layers=1", "--cache_frozen_layers"]


def sound(label, seconds, rng):
    return tone(seconds, PITCHES[label]) + rng.normal(0, 0.05, round(seconds * 16_000)).astype(np.float32)


@pytest.fixture(scope="module")
def recipe(tmp_path_factory, tiny_model):
    """A folder for each pitch, with clips both shorter and longer than a crop."""
    root = tmp_path_factory.mktemp("pitches")
    rng = np.random.default_rng(0)
    for split, count in {"train": 8, "dev": 3}.items():
        for label in PITCHES:
            for number in range(count):
                recording(
                    root / f"pitches/{split}/{label}/{number}.wav",
                    sound(label, 0.4 + 0.9 * (number % 4), rng),
                )
    settings = (
        f"task: classification\nmodel: {tiny_model}\ndataset_name: {root}/pitches\ncache_dir: {root}/cache\n"
    )
    settings += "crop_seconds: 1\nbatch_seconds: 6\nmax_steps: 3\npreprocessing_num_workers: 1\n"
    return write(root / "recipe.yaml", settings)


@pytest.fixture(scope="module")
def learnt(recipe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    flags = ["--max_steps=40", "--learning_rate=3e-3", "--eval_strategy=steps", "--eval_steps=10"]
    run_recipe(
        recipe, folder, *flags, "--average_checkpoints=2", "--load_best_model_at_end", "--group_by=dialect"
    )
    return folder


def test_it_learns_and_ranks_by_accuracy(learnt):
    results = stored(learnt / "all_results.json")
    assert results["eval_accuracy"] == results["eval_dialect/وسط_accuracy"] == 1
    assert results["average_accuracy"] == 1
    assert stored(learnt / "trainer_state.json")["best_metric"] == 1
    assert stored(learnt / "metrics.json")["confusion"] == (3 * np.eye(3)).tolist()
    assert stored(learnt / "plan.json")["single_label_share"] == 0
    assert 0 < logs(learnt)[-1]["error_rate"] < 0.5


def test_compare_gives_the_accuracy_of_classifiers(learnt, recipe, cli, tmp_path):
    untrained = run_recipe(recipe, tmp_path / "untrained", "--max_steps=1", "--learning_rate=0")
    code, printed, logged = cli("compare", untrained.output_dir, learnt, "--group_by=length", "--json")
    assert code == 0, logged
    results = json.loads(printed)
    before, after = results["groups"]["all"]["accuracy"]
    assert before["rate"] == untrained.metrics["eval_accuracy"] < 1
    assert after["rate"] == 1
    assert after["difference"] == pytest.approx(1 - before["rate"])
    assert after["interval"][0] > 0
    assert results["groups"]["length/under 5 s"]["utterances"] == 9


def make_model(folder, encoder):
    if encoder == "omniasr":
        if not hasattr(transformers, "OmniASRForCTC"):
            pytest.skip("needs a newer transformers")
        return making.tiny_omniasr(folder)
    return making.tiny_whisper(folder) if encoder == "whisper" else making.tiny_model(folder, encoder)


@pytest.mark.parametrize(
    ("encoder", "flags"),
    [
        *((encoder, []) for encoder in ("wav2vec2", "mms", "hubert", "wavlm", "w2v-bert-strided", "omniasr")),
        (
            "whisper",
            ["--mask_time_prob=0.2", "--hidden_dropout=0.1", "--layerdrop=0.3", "--gradient_checkpointing"],
        ),
        ("whisper", [*CACHED, "--eval_strategy=steps", "--eval_steps=3"]),
        ("xls-r", [*CACHED, "--eval_strategy=steps", "--eval_steps=3"]),
    ],
)
def test_training_classify_and_the_pipeline_agree(recipe, tmp_path, encoder, flags):
    model = make_model(tmp_path / "model", encoder)
    run = run_recipe(recipe, tmp_path / "run", f"--model={model}", "--learning_rate=1e-2", *flags)
    classifier = kp.Classifier(run.output_dir, dtype="float32")
    files = dict(classifier.classify_all(recipe.with_name("pitches") / "dev"))
    pipeline = transformers.pipeline("audio-classification", str(run.output_dir), device="cpu")
    for first, clip in zip(run.first_validation.predictions, run.latest_validation.predictions, strict=True):
        file = recipe.with_name("pitches") / f"{clip.id}.wav"
        assert files[file].probabilities == pytest.approx(clip.probabilities, abs=1e-3)
        assert first.probabilities == pytest.approx(clip.probabilities, abs=5e-3)  # from any cached frames
        if clip.seconds <= 1:  # it was padded in its batch, and is not here
            scores = {
                row["label"]: row["score"] for row in pipeline(np.concatenate(list(audio.stream(file))))
            }
            assert scores == pytest.approx(clip.probabilities, abs=1e-3)
    assert np.std([clip.probabilities["low"] for clip in run.latest_validation.predictions]) > 3e-3


def test_omniasrs_encoder_computes_the_same_as_a_wav2vec2(recipe, tmp_path):
    folder = make_model(tmp_path / "model", "omniasr")
    converted = trainer_for(recipe, tmp_path / "run", f"--model={folder}", "--no_fast_path").model.eval()
    original = transformers.AutoModelForCTC.from_pretrained(folder).base_model.audio_tower
    samples = torch.randn(1, 8000)
    expected = original(samples[:, None]).last_hidden_state
    torch.testing.assert_close(converted.base_model(samples).last_hidden_state, expected, atol=1e-4, rtol=0)


def test_a_crop_is_random_and_follows_the_batchs_number(recipe, tmp_path):
    from klaam_pipeline.sampling.schedule import PlannedBatch

    batches = trainer_for(recipe, tmp_path).train_dataset
    crops = [batches[PlannedBatch(number, np.array([3]), np.ones(1))]["features"] for number in (0, 1, 0)]
    assert crops[0].shape == (1, 16_000)
    assert torch.equal(crops[0], crops[2])
    assert not torch.equal(crops[0], crops[1])


def test_a_run_stopped_at_every_step_has_the_same_bits(recipe, tmp_path):
    run_recipe(recipe, tmp_path / "unbroken", *EVERYTHING)
    for step in range(1, 8):
        assert run_recipe(recipe, tmp_path / "run", *EVERYTHING, callbacks=[SendSigterm(step)]).step == step
    run_recipe(recipe, tmp_path / "run", *EVERYTHING)
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "unbroken"), atol=0, rtol=0)
    with pytest.raises(kp.InputError, match="crop_seconds was 1 and is 2"):
        run_recipe(recipe, tmp_path / "run", *EVERYTHING, "--crop_seconds=2")


@pytest.mark.slow
def test_two_ranks_that_are_killed_resume_to_the_same_bits(recipe, tmp_path):
    command = [*launcher(2)[:-1], "run_classifier.py", f"--recipe={recipe}", *EVERYTHING, "--max_steps=30"]
    command += ["--save_total_limit=0"]
    with Job([*command, f"--output_dir={tmp_path}/run"], tmp_path / "log") as job:
        job.wait_until((tmp_path / "run/checkpoint-3").exists)
        job.signal_all(signal.SIGKILL)
        job.process.wait()
    assert not (tmp_path / "run/all_results.json").exists()
    for name in ("run", "unbroken"):
        with Job([*command, f"--output_dir={tmp_path}/{name}"], tmp_path / "log") as job:
            job.finish()
        assert ("Going on from" in job.printed) == (name == "run")
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "unbroken"), atol=0, rtol=0)
    assert stored(tmp_path / "run/all_results.json")["eval_samples"] == 9


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a torch that is built for CUDA")
def test_a_step_waits_for_the_gpu_once(recipe, tmp_path):
    waits, _ = train_on_fake_gpu(recipe, tmp_path, ["--mask_time_prob=0.1"])
    assert waits == ["a tensor is read"]


def test_klaams_flags(recipe, tiny_model, cli, tmp_path):
    flags = f"""--model_name_or_path={tiny_model} --output_dir={tmp_path}/run --cache_dir={tmp_path}/cache
        --freeze_feature_extractor --num_train_epochs=1 --per_device_train_batch_size=8 --learning_rate=3e-5
        --preprocessing_num_workers=1 --warmup_steps=20 --evaluation_strategy=steps --save_steps=100
        --eval_steps=100 --save_total_limit=1 --logging_steps=100 --do_eval --do_train --overwrite_cache"""
    code, _, logged = cli(
        "train", "--task=classification", "--dataset_name", recipe.with_name("pitches"), *flags.split()
    )
    assert code == 0, logged
    assert "--overwrite_cache: has no effect" in logged
    assert stored(tmp_path / "run/all_results.json")["train_steps"] == 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--where=dialect=low"], "have 1 different label"),
        (["--label_column=speaker"], "has no label; fill it in"),
        (["--add_adapter"], "take no adapter"),
        (["--task=recognition"], "crop_seconds is for a classifier"),
    ],
)
def test_mistakes(recipe, tmp_path, flags, message):
    with pytest.raises(kp.InputError, match=message):
        run_recipe(recipe, tmp_path, *flags)


def test_a_trained_head_keeps_the_labels_that_it_knows(recipe, learnt, tmp_path):
    model = trainer_for(recipe, tmp_path, f"--model={learnt}", "--where=dialect=low,وسط").model
    assert model.config.id2label == {0: "low", 1: "وسط"}
    assert torch.equal(model.classifier.weight, weights(learnt)["classifier.weight"][1:])


def test_classify_picks_clips_out_of_a_pile(learnt, cli, tmp_path):
    rng = np.random.default_rng(1)
    for name, label in {"a": "low", "b": "high", "c": "low"}.items():
        recording(tmp_path / f"pile/{name}.wav", sound(label, 7.3, rng))
        write(tmp_path / f"pile/{name}.txt", "نعم")
    code, printed, _ = cli("classify", tmp_path / "pile", "--model", learnt)
    assert [line.split("\t")[1] for line in printed.splitlines()] == ["low", "high", "low"]

    write(tmp_path / "pile/broken.wav", "no audio")
    code, printed, logged = cli("classify", tmp_path / "pile", "--model", learnt, "--json")
    assert code == 2
    assert "broken.wav" in logged
    rows = [json.loads(line) for line in printed.splitlines()]
    assert [(row["dialect"], row["seconds"]) for row in rows] == [("low", 7.3), ("high", 7.3), ("low", 7.3)]

    labels = write(tmp_path / "labels.jsonl", printed)
    kp.build_dataset(tmp_path / "pile", tmp_path / "prepared")
    assert (
        cli("classify", tmp_path / "prepared", "--model", learnt, "--output", tmp_path / "clips.jsonl")[0]
        == 0
    )
    for source, file in [("pile", labels), ("prepared", tmp_path / "clips.jsonl")]:
        flags = ["--metadata_file", file, "--where=dialect=low", "--cache_dir", tmp_path / "cache", "--json"]
        assert (
            json.loads(cli("plan", "--dataset_name", tmp_path / source, *flags)[1])["corpora"][0]["clips"]
            == 2
        )
    _, _, logged = cli("classify", tmp_path / "pile", "--model", learnt, "--output", tmp_path / "pile/a.txt")
    assert "did not write" in logged


def test_a_clip_of_minutes_is_scored_whole(learnt, tmp_path):
    rng = np.random.default_rng(3)
    recording(tmp_path / "long/low/1.wav", sound("low", 130, rng))
    recording(tmp_path / "long/high/1.wav", sound("high", 1, rng))
    metrics = kp.evaluate(tmp_path / "long", model=learnt, cache_dir=tmp_path / "cache")
    assert metrics["by_length"]["over 20 s"]["accuracy"] == 1


def test_a_long_recording_is_labelled_by_most_of_it(learnt):
    rng = np.random.default_rng(2)
    samples = np.concatenate([sound("high", 3, rng), sound("low", 40, rng)])
    result = kp.Classifier(learnt, batch_seconds=4).classify(samples)
    assert result.label == next(iter(result.probabilities)) == "low"
    assert sum(result.probabilities.values()) == pytest.approx(1)
    with pytest.raises(kp.InputError, match="is empty"):
        kp.Classifier(learnt).classify(np.zeros(0))


def test_evaluate_repeats_the_run_and_plays_the_surest_mistakes(recipe, learnt, cli, tmp_path):
    assert kp.evaluate(recipe=learnt)["by_dialect"] == stored(learnt / "metrics.json")["by_dialect"]
    corpus = shutil.copytree(recipe.with_name("pitches") / "dev", tmp_path / "mislabelled")
    (corpus / "low/2.wav").rename(corpus / "high/9.wav")
    flags = ["--model", learnt, "--output_dir", tmp_path / "scores", "--cache_dir", tmp_path / "cache"]
    assert "88.89%" in cli("evaluate", corpus, *flags)[1]
    (mistake,) = read_rows(tmp_path / "scores/worst_clips.jsonl")
    assert (mistake["id"], mistake["label"], mistake["reference"]) == ("high/9", "low", "high")
    page = (tmp_path / "scores/report.html").read_text()
    assert 'id="confusion"' in page
    assert page.count("<audio") == 1
    hypotheses = tmp_path / "scores/hypotheses.jsonl"
    rescored = kp.score(task="classification", hypotheses=hypotheses, references=hypotheses)
    assert rescored["cavg"] == stored(tmp_path / "scores/metrics.json")["cavg"]


def test_each_kind_of_model_is_refused_by_the_others_command(learnt, tiny_model):
    with pytest.raises(kp.InputError, match="is a classifier"):
        kp.Recognizer(learnt)
    with pytest.raises(kp.InputError, match="is not a classifier"):
        kp.Classifier(tiny_model)


def test_the_card_of_a_classifier(learnt, cli):
    card = cli("push", learnt, "me/pitches", "--dry_run")[1]
    assert "pipeline_tag: audio-classification" in card
    assert "| pitches | 100.00% |" in card
    assert "preprocessor_config.json" in card
