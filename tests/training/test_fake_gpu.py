"""Whole steps of the real trainer on fake CUDA tensors."""

import pytest
import torch

from tests.making import tiny_model, tiny_whisper
from tests.training.fake_gpu import train_on_fake_gpu

pytestmark = pytest.mark.skipif(torch.version.cuda is None, reason="needs a torch that is built for CUDA")
FLAGS = ["--gradient_accumulation_steps=2", "--attention_dropout=0.1", "--mask_time_prob=0.1"]
FLAGS += ["--mask_feature_prob=0.1", "--mask_feature_length=2"]
CACHED = ["--freeze_layers=1", "--cache_frozen_layers"]


@pytest.mark.parametrize(
    ("encoder", "flags"),
    [("wav2vec2", []), ("xls-r", []), ("xls-r", CACHED), ("w2v-bert", []), ("w2v-bert-strided", CACHED)],
)
def test_a_step_waits_for_the_gpu_once(tiny_recipe, tmp_path, encoder, flags):
    model = tiny_model(tmp_path / "model", encoder)
    waits, operations = train_on_fake_gpu(
        tiny_recipe, tmp_path / "run", [f"--model_name_or_path={model}", *FLAGS, *flags]
    )
    assert waits == ["a tensor is read"]
    assert {"_ctc_loss_backward", "_fused_adamw_"} <= operations
    assert ("_flash_attention_backward" in operations) == ("bert" not in encoder)


def test_the_count_sees_blocking_copies(tiny_recipe, tmp_path, monkeypatch):
    monkeypatch.setattr("klaam_pipeline.modeling.devices.upload", lambda tensor, device: tensor.to(device))
    waits, _ = train_on_fake_gpu(tiny_recipe, tmp_path, FLAGS)
    assert waits.count("a blocking copy") == 6  # features, labels and the time mask of two batches


def test_a_step_of_whisper_waits_for_the_gpu_once(tiny_recipe, tmp_path):
    model = tiny_whisper(tmp_path / "model", seconds=4, timestamps=True)
    waits, operations = train_on_fake_gpu(
        tiny_recipe, tmp_path / "run", [f"--model={model}", "--no_eval", *FLAGS]
    )
    assert waits == ["a tensor is read"]
    assert "_fused_adamw_" in operations


def test_a_tensor_that_is_left_on_the_host_raises(tiny_recipe, tmp_path, monkeypatch):
    monkeypatch.setattr("klaam_pipeline.training.trainer.upload", lambda values, _: torch.as_tensor(values))
    with pytest.raises(RuntimeError, match="devices"):
        train_on_fake_gpu(tiny_recipe, tmp_path, FLAGS)


def test_a_t4_attends_in_one_padded_call(tiny_recipe, tmp_path):
    waits, operations = train_on_fake_gpu(tiny_recipe, tmp_path, FLAGS, has_flash_attention=False)
    assert waits == ["a tensor is read"]
    assert "index_copy" in operations
