import logging
import shutil

import numpy as np
import pytest
import torch
import transformers

import klaam_pipeline as kp
from klaam_pipeline import InputError
from klaam_pipeline.data.readers import Captions, Cue
from klaam_pipeline.modeling.ctc.collator import IGNORED_LABEL
from klaam_pipeline.training.checkpoints.folders import find_checkpoints
from tests.making import noise, read_rows, recording, tiny_whisper, write, write_rows
from tests.training.running import Job, launcher, logs, run_recipe, stored, trainer_for, weights

PHRASES = {400: "نعم.", 1500: "لا: 3", 4000: "كم؟"}


def say(hertz, seed=0):
    """Return noise around this pitch."""
    spectrum = np.fft.rfft(noise(1.8, seed))
    spectrum[np.abs(np.fft.rfftfreq(28_800, 1 / 16_000) / hertz - 1) > 0.3] = 0
    return np.fft.irfft(spectrum).astype(np.float32)


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    """Recordings of three sounds, each of which says a phrase, and a Whisper that hears 4 s."""
    root = tmp_path_factory.mktemp("whisper")
    rng = np.random.default_rng(0)
    for split, count in {"train": 120, "dev": 6}.items():
        pitches = rng.choice(list(PHRASES), count) if split == "train" else [*PHRASES] * 2
        clips = [say(hertz, [count, number]) for number, hertz in enumerate(pitches)]
        recording(root / f"corpus/{split}.wav", np.concatenate(clips))
        rows = [
            {"audio": f"{split}.wav", "start": 1.8 * number, "duration": 1.8, "text": PHRASES[hertz]}
            for number, hertz in enumerate(pitches)
        ]
        write_rows(root / f"corpus/{split}.jsonl", rows)
    model = tiny_whisper(root / "model", seconds=4, timestamps=True, max_target_positions=40)
    settings = f"""
model_name_or_path: {model}
dataset_name: {root}/corpus
cache_dir: {root}/cache
batch_seconds: 16
max_steps: 4
preprocessing_num_workers: 1
disable_tqdm: true
"""
    return write(root / "recipe.yaml", settings)


@pytest.fixture(scope="module")
def trained(recipe, tmp_path_factory):
    flags = ["--max_steps=350", "--learning_rate=3e-3", "--lora_rank=0", "--freeze_layers=0"]
    flags += [
        "--silence_share=0.15",
        "--single_clip_share=0.4",
        "--save_steps=1000",
        "--no_freeze_feature_encoder",
    ]
    return run_recipe(recipe, tmp_path_factory.mktemp("run"), *flags)


def test_whisper_learns_and_the_untouched_model_is_scored_first(trained):
    assert trained.first_validation.step == 0
    assert trained.metrics["untouched_wer"] == trained.first_validation.metrics["wer"] > 0.9
    assert trained.metrics["eval_wer"] == 0
    assert [clip.text for clip in trained.latest_validation.utterances] == [*PHRASES.values()] * 2
    assert "The WER on dev went from" in (trained.output_dir / "report.html").read_text()


def test_scores_ignore_punctuation_unless_asked(trained, tmp_path):
    recording(tmp_path / "corpus/a.wav", say(400))
    write_rows(tmp_path / "corpus/dev.jsonl", [{"audio": "a.wav", "text": "نعم!"}])
    keys = {"model": trained.output_dir, "cache_dir": tmp_path / "cache"}
    assert kp.evaluate(tmp_path / "corpus", **keys)["wer"] == 0
    assert kp.evaluate(tmp_path / "corpus", normalization="written", **keys)["wer"] == 1
    assert stored(trained.output_dir / "metrics.json")["normalization"] == "spoken"


def test_the_untouched_model_is_compared_by_the_same_rules(recipe, trained, tmp_path, cli):
    keys = {"output_dir": tmp_path / "untouched", "cache_dir": recipe.with_name("cache")}
    untouched = kp.evaluate(recipe.with_name("corpus"), model=recipe.with_name("model"), **keys)
    assert untouched["normalization"] == "spoken"
    assert cli("compare", keys["output_dir"], trained.output_dir)[0] == 0
    code, _, err = cli("compare", keys["output_dir"], trained.output_dir, "--normalization=written")
    assert code == 2
    assert "its folder has no punctuation" in err


def test_the_result_gives_timestamps_in_transformers_and_keeps_silent(trained):
    pipeline = transformers.pipeline("automatic-speech-recognition", model=str(trained.output_dir))
    assert pipeline.model.config.use_cache
    speech = np.concatenate([say(4000), say(400)])
    chunks = pipeline(speech, return_timestamps=True, generate_kwargs={"num_beams": 1})["chunks"]
    assert [chunk["text"].strip() for chunk in chunks] == ["كم؟", "نعم."]
    assert [time for chunk in chunks for time in chunk["timestamp"]] == pytest.approx(
        [0, 1.8, 1.8, 3.6], abs=0.25
    )
    assert pipeline(noise(1.5, 0) / 1000, generate_kwargs={"num_beams": 1})["text"] == ""


def test_only_the_signs_of_the_training_text_stop_being_suppressed(trained):
    tokenizer = transformers.AutoTokenizer.from_pretrained(trained.output_dir)
    assert tokenizer.decode(stored(trained.output_dir / "generation_config.json")["suppress_tokens"]) == "#"


def test_a_pushed_whisper_has_all_that_transformers_loads(trained, loopback_hub):
    kp.push(trained.output_dir, "someone/whisper")
    recognizer = transformers.pipeline("automatic-speech-recognition", model="someone/whisper")
    assert recognizer.model.generation_config.language == "ar"
    assert recognizer(say(1500))["text"].strip() == "لا: 3"


def test_a_run_that_ends_worse_says_so(recipe, trained, tmp_path, caplog):
    flags = [f"--model={trained.output_dir}", "--learning_rate=0.5", "--lora_rank=0"]
    with caplog.at_level(logging.WARNING):
        run_recipe(recipe, tmp_path, *flags)
    assert "from 0.0% to" in caplog.text
    assert "worse than the untouched one" in caplog.text


def test_what_the_decoder_reads_and_is_taught(recipe, tmp_path):
    task = trainer_for(recipe, tmp_path).task
    tokenizer = transformers.AutoTokenizer.from_pretrained(recipe.with_name("model"))

    def show(captions):
        batch = task.collate([(noise(1, 0), captions)])
        labels = batch["labels"][0]
        assert batch["token_counts"] == [(labels != IGNORED_LABEL).sum()]
        assert len(labels) <= 40
        rows = (batch["tokens"][0], labels[labels != IGNORED_LABEL])
        return ["".join(tokenizer.convert_ids_to_tokens(row)).replace("Ġ", " ") for row in rows]

    start = "<|startoftranscript|><|ar|><|transcribe|>"
    cues = (Cue("a", 0.1, 0.509), Cue("b.", 0.511, 4.0))
    timed = "<|0.10|> a<|0.50|><|0.52|> b.<|4.00|>"
    assert show(Captions(cues=cues, has_times=True)) == [start + timed, f"<|ar|>{timed}<|endoftext|>"]
    assert show(Captions(cues=cues, has_times=False, prompt="x" * 50 + "y")) == [
        f"<|startofprev|>{'x' * 18}y{start}<|notimestamps|> a b.",
        "<|ar|> a b.<|endoftext|>",
    ]
    assert show(Captions(has_times=False)) == [f"{start}<|notimestamps|>", "<|nospeech|><|endoftext|>"]
    read, _ = show(Captions(cues=(Cue("a" * 30, 0, 1),), has_times=True, prompt="previous"))
    assert read.startswith("<|startofprev|>ous<|startoftranscript|>")


def test_validation_hears_all_of_a_long_clip_as_evaluate_does(recipe, trained, tmp_path):
    model = trained.output_dir
    long = np.concatenate([say(400, seed) for seed in range(6)])
    for name, samples in {"long": long, "silent": np.zeros(16_000), "short": say(4000)}.items():
        recording(tmp_path / f"test/{name}.wav", samples)
    rows = [{"audio": f"{name}.wav", "text": "نعم"} for name in ("long", "silent", "short")]
    write_rows(tmp_path / "test/dev.jsonl", rows)
    corpora = {
        "train": [{"path": str(recipe.with_name("corpus"))}],
        "eval": [{"path": str(tmp_path / "test")}],
    }
    keys = {"cache_dir": tmp_path / "cache", "preprocessing_num_workers": 1}
    kp.train(
        model_name_or_path=model, output_dir=tmp_path / "run", max_steps=1, batch_seconds=4, **corpora, **keys
    )
    kp.evaluate(
        tmp_path / "test", model=tmp_path / "run", output_dir=tmp_path / "scores", cache_dir=keys["cache_dir"]
    )
    validated, evaluated = (read_rows(tmp_path / name / "hypotheses.jsonl") for name in ("run", "scores"))
    assert [row["text"] for row in validated] == [row["text"] for row in evaluated]
    assert validated[0]["text"].count(" ") >= 2


def test_a_streamed_corpus_is_packed_batch_by_batch(recipe, tmp_path):
    kp.build_dataset(recipe.with_name("corpus"), tmp_path / "prepared")["train"].to_parquet(
        tmp_path / "shards/train-00000-of-00001.parquet"
    )
    flags = [
        f"--dataset_name={tmp_path}/shards",
        "--streaming",
        "--no_eval",
        "--speed_perturbation",
        "0.95",
        "1.1",
    ]
    run = run_recipe(recipe, tmp_path / "run", *flags)
    assert run.metrics["train_padding"] < 0.3  # a clip to a window would give 0.55
    assert run.metrics["train_audio_hours"] * 3600 == pytest.approx(4 * 8 * 1.8, rel=0.15)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--join_share=0.2", "is a Whisper model, and join_share is for a CTC model"),
        ("--target_lang=arb", "has no language 'arb'"),
        ("--batch_seconds=1", "batch_seconds is 1, and each of Whisper's windows takes 4 s"),
    ],
)
def test_keys_that_whisper_cannot_honour_are_refused(recipe, tmp_path, flag, message):
    with pytest.raises(InputError, match=message):
        run_recipe(recipe, tmp_path, flag)


def test_a_ctc_model_refuses_the_keys_of_windows(tiny_recipe, tmp_path):
    with pytest.raises(InputError, match="is no Whisper model, and timestamp_share"):
        run_recipe(tiny_recipe, tmp_path, "--timestamp_share=1")


@pytest.mark.slow
def test_two_ranks_resume_to_the_same_bits(recipe, tmp_path):
    folder = tmp_path / "run"
    flags = ["--use_cpu", "--max_steps=6", "--save_steps=3", "--lora_rank=4", "--hidden_dropout=0.1"]
    command = [*launcher(2), f"--recipe={recipe}", f"--output_dir={folder}", *flags, "--silence_share=0.2"]
    with Job(command, tmp_path / "log") as job:
        job.finish()
    unbroken = weights(folder)
    results = stored(folder / "all_results.json")
    for file in ("all_results.json", "model.safetensors"):
        (folder / file).unlink()
    shutil.rmtree(find_checkpoints(folder)[-1])
    with Job(command, tmp_path / "log") as job:
        job.finish()
    assert "Going on from" in job.printed
    torch.testing.assert_close(weights(folder), unbroken, atol=0, rtol=0)
    assert stored(folder / "all_results.json")["untouched_wer"] == results["untouched_wer"]
    assert [entry["step"] for entry in logs(folder, "eval_wer")] == [0]
