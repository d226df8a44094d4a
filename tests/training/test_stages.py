"""The default run of a w2v-BERT: a new adapter alone, and then the pretrained layers with it."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

from klaam_pipeline import InputError
from klaam_pipeline.config import defaults
from klaam_pipeline.config.load import load_recipe
from klaam_pipeline.data.load import load_data
from klaam_pipeline.training.runtime.memory_probe import MemoryProbe
from tests.making import spelling_corpus, tiny_model, write
from tests.training.running import (
    Job,
    SendSigterm,
    dev_clips,
    launcher,
    logs,
    run_recipe,
    stored,
    trainer_for,
    weights,
)

SHORT = ["--max_steps=8", "--adapter_steps=4", "--logging_steps=1", "--no_build_lm", "--use_cpu"]
LAYER = "wav2vec2_bert.encoder.layers.{}.ffn1.output_dense.weight"


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("encoder"), "w2v-bert", head=False, num_hidden_layers=3)


@pytest.fixture(scope="module")
def recipe(tiny_recipe, encoder, tiny_model):
    text = tiny_recipe.read_text().replace(str(tiny_model), str(encoder))
    return write(tiny_recipe.with_name("stages.yaml"), text)


@pytest.fixture(scope="module")
def learnt(encoder, tmp_path_factory):
    root = tmp_path_factory.mktemp("learnt")
    corpus = spelling_corpus(root / "corpus", {"train": 120, "dev": 12}, seed=0)
    flags = [f"--dataset_name={corpus}", f"--model={encoder}", f"--cache_dir={root}", "--max_steps=800"]
    flags += ["--learning_rate=1e-2", "--encoder_learning_rate=1e-3", "--batch_seconds=8", "--no_build_lm"]
    flags += [
        "--adapter_mask_prob=0",
        "--mask_time_prob=0",
        "--preprocessing_num_workers=1",
        "--use_cpu",
        "--dtype=float32",  # the final scores are in fp32, and a test compares earlier ones with them
    ]
    run_recipe(None, root / "run", *flags)
    return root / "run"


class Mute(transformers.TrainerCallback):
    """Makes the model emit only blanks, as a new head does."""

    def on_train_begin(self, *_, model, **__):
        model.lm_head.bias.data[model.config.pad_token_id] = 30


def assert_same_weights(folder, other, tolerance=0.0):
    torch.testing.assert_close(weights(folder), weights(other), atol=tolerance, rtol=0)


@pytest.mark.parametrize("flags", [[], ["--no_cache_frozen_layers"], ["--freeze_layers=0", "--no_fast_path"]])
def test_the_pretrained_layers_change_only_in_the_second_stage(recipe, encoder, tmp_path, flags):
    run_recipe(recipe, tmp_path, *SHORT, "--save_steps=4", *flags)
    pretrained = load_file(encoder / "model.safetensors")

    def changed(folder):
        saved = weights(folder)
        names = [LAYER.format(layer) for layer in range(3)]
        return [not torch.equal(saved[name], pretrained[name.partition(".")[2]]) for name in names]

    assert changed(tmp_path / "checkpoint-4") == [False, False, False]
    assert changed(tmp_path) == ["--freeze_layers=0" in flags, True, True]
    rates = [entry["learning_rate"] for entry in logs(tmp_path)]
    assert max(rates[:4]) == pytest.approx(2e-3)
    assert max(rates[4:]) == pytest.approx(1e-4)


def test_the_adapter_stage_learns_the_same_with_and_without_the_cache(recipe, tmp_path):
    run_recipe(recipe, tmp_path / "cached", *SHORT)
    run_recipe(recipe, tmp_path / "audio", *SHORT, "--no_cache_frozen_layers")
    cached, from_audio = (
        [entry["loss"] for entry in logs(tmp_path / name)][:4] for name in ("cached", "audio")
    )
    assert cached == pytest.approx(from_audio, rel=0.01)


@pytest.mark.parametrize("flags", [[], ["--freeze_layers=0"]])
def test_a_run_resumes_exactly_before_at_and_after_the_change_of_stage(recipe, tmp_path, flags):
    flags = [*SHORT, *flags, "--eval_strategy=steps", "--eval_steps=2", "--average_checkpoints=2"]
    run_recipe(recipe, tmp_path / "unbroken", *flags)
    for step in (3, 4, 6):
        assert run_recipe(recipe, tmp_path / "run", *flags, callbacks=[SendSigterm(step)]).step == step
    assert run_recipe(recipe, tmp_path / "run", *flags).finished
    assert_same_weights(tmp_path / "run", tmp_path / "unbroken")
    losses = [
        [entry["eval_loss"] for entry in logs(tmp_path / name, "eval_loss")] for name in ("run", "unbroken")
    ]
    assert losses[0] == losses[1]


def test_a_run_resumes_with_its_own_defaults_when_the_table_changes(recipe, tmp_path, monkeypatch):
    run_recipe(recipe, tmp_path / "unbroken", *SHORT)
    run_recipe(recipe, tmp_path / "run", *SHORT, callbacks=[SendSigterm(2)])
    monkeypatch.setattr(defaults, "_TUNED_LAYERS_ON_CPU", 1)
    monkeypatch.setattr(defaults, "_JOIN_SHARE", 0.9)
    run_recipe(tmp_path / "run/recipe.yaml", tmp_path / "run", callbacks=[SendSigterm(5)])
    run_recipe(recipe, tmp_path / "run", *SHORT)
    assert_same_weights(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.slow
def test_two_ranks_stay_equal_across_the_change_of_stage_and_a_resume(recipe, tmp_path):
    """A rank whose layers were not synchronised would drift from one rank that takes both batches."""
    flags = [*SHORT, "--optim=sgd", "--encoder_learning_rate=0.05", "--learning_rate=0.05", "--save_steps=2"]
    run_recipe(recipe, tmp_path / "one", *flags, "--gradient_accumulation_steps=2", "--save_total_limit=0")
    resuming = f"--resume_from_checkpoint={tmp_path}/one/checkpoint-2"
    command = [*launcher(2), f"--recipe={recipe}", f"--output_dir={tmp_path}/two", *flags, resuming]
    with Job(command, tmp_path / "log") as job:
        job.finish()
    assert "Going on from" in job.printed
    moved = (
        weights(tmp_path / "one")[LAYER.format(2)] - weights(tmp_path / "one/checkpoint-4")[LAYER.format(2)]
    )
    assert moved.abs().max() > 1e-4
    assert_same_weights(tmp_path / "two", tmp_path / "one", tolerance=1e-5)


def test_a_default_run_is_scored_as_it_goes_and_ends_with_its_best_weights(learnt):
    results = stored(learnt / "all_results.json")
    scores = [entry["eval_cer"] for entry in logs(learnt, "eval_cer")]
    assert len(scores) > 3
    assert results["unaveraged_cer"] == min(scores)
    assert results["average_used"] == (results["average_cer"] <= min(scores))
    assert results["eval_cer"] < 0.1


def test_plain_transformers_computes_our_loss(learnt):
    recipe = learnt / "recipe.yaml"
    model = transformers.AutoModelForCTC.from_pretrained(learnt, ctc_loss_reduction="sum")
    processor = transformers.AutoProcessor.from_pretrained(learnt)
    texts = [text for corpus in load_data(load_recipe(recipe))[1] for text in corpus.targets]
    loss = 0.0
    for clip, text in zip(dev_clips(recipe), texts, strict=True):
        inputs = processor(audio=clip, text=text, sampling_rate=16_000, return_tensors="pt")
        loss += model(**inputs).loss.item()
    assert loss / sum(map(len, texts)) == pytest.approx(
        stored(learnt / "all_results.json")["eval_loss"], rel=1e-3
    )


def test_a_default_batch_that_does_not_fit_is_divided(recipe, tmp_path, monkeypatch):
    unsized = write(tmp_path / "recipe.yaml", recipe.read_text().replace("batch_seconds: 4\n", ""))
    flags = [*SHORT, "--join_share=0"]
    assert trainer_for(unsized, tmp_path / "roomy", *flags).recipe.batch_seconds == 30
    monkeypatch.setattr(MemoryProbe, "fits", lambda _, seconds: seconds < 13)
    run_recipe(unsized, tmp_path / "run", *flags, callbacks=[SendSigterm(2)])
    monkeypatch.undo()
    resumed = trainer_for(unsized, tmp_path / "run", *flags)
    assert resumed.recipe.batch_seconds == 10
    assert resumed.args.gradient_accumulation_steps == 3


@pytest.mark.parametrize("scoring", [[], ["--no_do_eval"]])
def test_empty_transcripts_fail_a_run_only_if_its_length_was_a_default(
    recipe, tmp_path, monkeypatch, caplog, scoring
):
    unsized = write(tmp_path / "recipe.yaml", recipe.read_text().replace("max_steps: 4\n", ""))
    flags = ["--logging_steps=2", "--use_cpu", *scoring]
    assert run_recipe(unsized, tmp_path / "given", *flags, "--max_steps=6", callbacks=[Mute()]).finished
    assert "train longer" in caplog.text
    monkeypatch.setattr(defaults, "_stage_steps", lambda *_: (4, 2))
    with pytest.raises(InputError, match="train longer"):
        run_recipe(unsized, tmp_path / "chosen", *flags, callbacks=[Mute()])
    assert (tmp_path / "chosen/model.safetensors").exists()
    assert (tmp_path / "chosen/report.html").exists()


def test_the_encoder_cannot_gain_a_rate_of_its_own_on_resuming(tiny_recipe, tmp_path):
    run_recipe(tiny_recipe, tmp_path, "--use_cpu", callbacks=[SendSigterm(2)])
    flags = ["--use_cpu", "--encoder_learning_rate=1e-5", "--resume_from_checkpoint=last"]
    with pytest.raises(InputError, match="encoder_learning_rate was not set and is 1e-05; undo that"):
        run_recipe(tiny_recipe, tmp_path, *flags)
