import json
import math
import shutil

import pytest
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from klaam_pipeline.config.load import load_recipe
from klaam_pipeline.storage.outputs import LEDGER_NAME
from klaam_pipeline.training import metrics
from tests.making import read_rows, tiny_model, write
from tests.training.running import LEARNING, dev_clips, logs, stored, train


def test_the_model_learns_and_each_corpus_is_scored(finished):
    results = stored(finished / "all_results.json")
    assert max(results[f"eval_{name}cer"] for name in ("", "large_", "small_")) < 0.1
    assert results["eval_wer"] >= min(results["eval_large_wer"], results["eval_small_wer"])
    assert results["eval_wer"] < 0.3
    assert results["eval_samples"] == 27
    assert len({row["id"] for row in read_rows(finished / "hypotheses.jsonl")}) == 27


def test_a_plain_pipeline_gives_the_transcripts_that_were_scored(finished, tiny_recipe):
    recognise = transformers.pipeline("automatic-speech-recognition", model=str(finished), device="cpu")
    texts = [" ".join(recognise(clip)["text"].split()) for clip in dev_clips(tiny_recipe)]
    assert texts == [row["text"] for row in read_rows(finished / "hypotheses.jsonl")]
    tokenizer = transformers.AutoProcessor.from_pretrained(finished).tokenizer
    assert len(tokenizer) == recognise.model.config.vocab_size


def test_the_processor_is_saved_as_transformers_4_reads_it(finished):
    for folder in (finished, *finished.glob("checkpoint-*")):
        assert stored(folder / "preprocessor_config.json")["return_attention_mask"] is True
        assert not (folder / "processor_config.json").exists()


def test_a_model_with_the_first_releases_nested_processor_opens_and_is_replaced(
    finished, tiny_recipe, tmp_path
):
    old = shutil.copytree(finished, tmp_path / "old")
    extractor = stored(old / "preprocessor_config.json") | {"do_normalize": False}
    (old / "preprocessor_config.json").unlink()
    nested = {"feature_extractor": extractor, "processor_class": "Wav2Vec2Processor"}
    write(old / "processor_config.json", json.dumps(nested))
    (old / LEDGER_NAME).unlink()
    train(tiny_recipe, old, f"--model_name_or_path={old}", "--overwrite_output_dir")
    assert stored(old / "preprocessor_config.json") == extractor
    assert not (old / "processor_config.json").exists()


def test_the_run_records_its_settings(finished):
    config = stored(finished / "config.json")
    assert config["ctc_zero_infinity"] is True
    assert config["klaam_pipeline"] == {
        "format_version": 1,
        "normalization": "folded",
        "longest_clip_seconds": pytest.approx(2, abs=0.3),
    }
    assert load_recipe(finished / "recipe.yaml").training_arguments["learning_rate"] == 3e-3


def test_epochs_are_those_of_the_data(finished):
    state = stored(finished / "trainer_state.json")
    plan = stored(finished / "plan.json")
    assert state["epoch"] == pytest.approx(plan["epochs"])
    first, second, *_ = (entry["step"] for entry in state["log_history"] if "eval_wer" in entry)
    assert second - first == round(plan["steps"] / plan["epochs"])


def test_an_earlier_run_is_not_overwritten(finished, tiny_recipe, cli):
    before = (finished / "model.safetensors").read_bytes()
    code, _, err = cli("train", "--recipe", tiny_recipe, "--output_dir", finished)
    assert code == 2
    assert "--overwrite_output_dir" in err
    assert (finished / "model.safetensors").read_bytes() == before


def test_the_users_recipe_file_is_not_overwritten(tiny_recipe, cli):
    before = tiny_recipe.read_bytes()
    code, _, _ = cli("train", "--recipe", tiny_recipe, "--output_dir", tiny_recipe.parent)
    assert code == 2
    assert tiny_recipe.read_bytes() == before


def test_logs_show_throughput_padding_shares_and_losses(tiny_recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", str(tmp_path / "board"))
    flags = ["--max_steps=20", "--logging_steps=20", "--report_to=tensorboard"]
    train(tiny_recipe, tmp_path / "run", *flags, "--speed_perturbation", "0.8", "1.2")
    (entry,) = logs(tmp_path / "run")
    plan = stored(tmp_path / "run/plan.json")
    results = stored(tmp_path / "run/all_results.json")
    assert entry["padding"] == pytest.approx(plan["padding"], abs=1e-4)
    assert entry["share_small"] == pytest.approx(plan["corpora"][1]["clip_share"])
    assert results["train_audio_hours"] == pytest.approx(plan["hours"], rel=1e-4)
    assert entry["audio_seconds_per_second"] >= plan["hours"] * 3600 / results["train_runtime"]
    assert sorted(entry[key] for key in ("loss_large", "loss", "loss_small"))[1] == entry["loss"]
    board = EventAccumulator(str(tmp_path / "board")).Reload()
    for key in ("loss", "loss_small", "share_large", "padding", "audio_seconds_per_second"):
        assert board.Scalars(f"train/{key}")[0].value == pytest.approx(entry[key])
    assert board.Scalars("eval/wer")[0].value == pytest.approx(results["eval_wer"])


@pytest.mark.parametrize("as_json", [False, True])
def test_a_command_line_of_klaam(tiny_recipe, tiny_model, tmp_path, cli, as_json):
    settings = {
        "dataset_name": str(tiny_recipe.parent / "large"),
        "model_name_or_path": str(tiny_model),
        "output_dir": str(tmp_path / "run"),
        "cache_dir": str(tiny_recipe.parent / "cache"),
        "dataset_config_name": "ar",
        "train_split_name": "train+dev",
        "evaluation_strategy": "steps",
        "eval_steps": 10,
        "num_train_epochs": 1,
        "per_device_train_batch_size": 3,
        "warmup_ratio": 0.25,
        "max_train_samples": 60,
        "max_val_samples": 7,
        "preprocessing_num_workers": 1,
        "chars_to_ignore": [",", "-", "س"],
        **dict.fromkeys(["layerdrop", "mask_time_prob", "attention_dropout", "activation_dropout"], 0.125),
        **dict.fromkeys(["hidden_dropout", "feat_proj_dropout"], 0.125),
    }
    switches = "freeze_feature_extractor group_by_length overwrite_output_dir gradient_checkpointing fp16"
    switches = [*switches.split(), "do_train", "do_eval"]
    words = [f"--{name}" for name in switches]
    for key, value in settings.items():
        words += [f"--{key}", *(value if isinstance(value, list) else [value])]
    if as_json:
        words = [
            write(tmp_path / "a.json", json.dumps(settings | dict.fromkeys(switches, True), indent="\t"))
        ]
    code, _, err = cli("train", *words)
    assert code == 0, err
    assert "the run is unscored" in err  # dev is trained on, and too little is left to hold any out
    plan = stored(tmp_path / "run/plan.json")
    config = stored(tmp_path / "run/config.json")
    kept = plan["corpora"][0]["clips"]
    assert kept + len(read_rows(tmp_path / "run/left_out.jsonl")) == 60
    assert plan["steps"] == math.ceil(kept / 3)
    assert "eval_wer" not in stored(tmp_path / "run/all_results.json")
    assert "س" not in stored(tmp_path / "run/vocab.json")
    assert all(config[key] == 0.125 for key, value in settings.items() if value == 0.125)


def test_a_model_that_emits_only_blanks_gets_a_warning(tiny_recipe, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(metrics, "BLANK_STEPS_PER_WARNING", 20)
    model = tiny_model(tmp_path / "model", initializer_range=0.02)
    flags = ["--max_steps=60", "--logging_steps=10", f"--model_name_or_path={model}", "--use_cpu"]
    _, evaluation = train(tiny_recipe, tmp_path / "run", *LEARNING, *flags)
    assert "The output has been empty for 20 steps" in caplog.text
    assert evaluation.metrics["empty"] > 0.5
    assert "lower learning_rate" in str(evaluation)
    assert evaluation.utterances[0].references[0] in str(evaluation)
