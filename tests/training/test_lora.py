import shutil

import pytest
import torch
from transformers import AutoModelForCTC

from klaam_pipeline import InputError, Recognizer
from klaam_pipeline.modeling.lora import merge_lora
from tests.making import noise, tiny_model
from tests.training.running import SendSigterm, run_recipe, stored, trainer_for, weights

LORA = ["--lora_rank=4", "--learning_rate=1e-2", "--no_build_lm", "--max_eval_samples=2"]


@pytest.mark.parametrize("encoder", ["wav2vec2", "mms", "wavlm", "w2v-bert-strided"])
def test_every_lora_weight_learns_and_merging_changes_no_output(tiny_recipe, tmp_path, encoder):
    model = tiny_model(tmp_path / "model", encoder)
    flags = [f"--model={model}", *LORA, "--layerdrop=0", "--dtype=float32"]  # bf16 would round the merge
    trainer = trainer_for(tiny_recipe, tmp_path / "run", *flags)
    trainer.fit()
    updates = [weight for name, weight in trainer.model.named_parameters() if "lora_B" in name]
    assert updates
    assert all(update.any() for update in updates)
    features, lengths = trainer.task.featurizer([noise(1, 0)])
    with torch.no_grad():
        before = trainer.model.eval()(features, lengths)
        merge_lora(trainer.model)
        torch.testing.assert_close(trainer.model(features, lengths), before, atol=1e-4, rtol=1e-4)


@pytest.fixture(scope="module")
def lora_run(tiny_recipe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    run_recipe(tiny_recipe, folder, *LORA, "--freeze_layers=1")
    return folder


def test_a_checkpoint_holds_only_what_is_trained(lora_run):
    names = weights(lora_run / "checkpoint-4")
    assert all("lm_head" in name or ("lora_" in name and "layers.1." in name) for name in names)
    with pytest.raises(InputError, match=r"is a LoRA checkpoint.*give the run's folder"):
        Recognizer(lora_run / "checkpoint-4")


def test_the_final_model_is_plain_and_only_its_adapted_matrices_have_changed(lora_run, tiny_model):
    _, report = AutoModelForCTC.from_pretrained(lora_run, output_loading_info=True)
    assert not any(report.values())
    before = weights(tiny_model)
    changed = {name for name, weight in weights(lora_run).items() if not torch.equal(weight, before[name])}
    in_encoder = {name for name in changed if "lm_head" not in name}
    assert len(in_encoder) == 6
    assert all("layers.1." in name and name.endswith(".weight") for name in in_encoder)


def test_a_resumed_run_has_the_same_bits_and_needs_the_same_base(tiny_recipe, tiny_model, lora_run, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    flags = [*LORA, "--freeze_layers=1", f"--model={model}"]
    assert not run_recipe(tiny_recipe, tmp_path / "run", *flags, callbacks=[SendSigterm(2)]).finished
    other = AutoModelForCTC.from_pretrained(tiny_model)
    other.base_model.encoder.layer_norm.bias.data += 1
    other.save_pretrained(model)
    with pytest.raises(InputError, match="LoRA was trained on other weights"):
        run_recipe(tiny_recipe, tmp_path / "run", *flags)
    shutil.copytree(tiny_model, model, dirs_exist_ok=True)
    assert run_recipe(tiny_recipe, tmp_path / "run", *flags).finished
    torch.testing.assert_close(weights(tmp_path / "run"), weights(lora_run), atol=0, rtol=0)


def test_the_best_and_the_averaged_weights_are_merged(tiny_recipe, tmp_path):
    flags = [
        "--eval_steps=1",
        "--load_best_model_at_end",
        "--metric_for_best_model=loss",
        "--average_checkpoints=2",
    ]
    run = run_recipe(tiny_recipe, tmp_path, *LORA, *flags)
    kept = "average_loss" if run.metrics["average_used"] else "unaveraged_loss"
    assert run.metrics["eval_loss"] == pytest.approx(run.metrics[kept], rel=1e-4)
    assert "lora_base" not in stored(tmp_path / "config.json")["klaam_pipeline"]


def test_lora_needs_a_layer_to_train(tiny_recipe, tmp_path):
    with pytest.raises(InputError, match="all its layers are frozen"):
        run_recipe(tiny_recipe, tmp_path, *LORA, "--freeze_layers=2")
