"""Which forward path a model takes, and the check that comes first."""

from unittest.mock import Mock

import pytest
import torch

from klaam_pipeline import InputError
from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.modeling.ctc.model import load_checkpoint
from klaam_pipeline.modeling.fast import encoder, packed_attention
from klaam_pipeline.modeling.fast_path import candidate_paths, enable_fast_path
from klaam_pipeline.modeling.features import Featurizer
from tests.making import tiny_model, write
from tests.training.running import Job, launcher, stored

CPU = torch.device("cpu")


def load(folder, **settings):
    checkpoint = load_checkpoint(Recipe(model_name_or_path=str(folder), **settings))
    return checkpoint.model, Featurizer(checkpoint.model.config, checkpoint.feature_extractor)


def chosen_path(folder, dtype=torch.float32):
    model, featurizer = load(folder, attention_dropout=0.1)
    enable_fast_path(model, featurizer, candidate_paths(model, CPU, None), dtype)
    assert model(*featurizer([torch.randn(8_000).numpy()])).isfinite().all()
    return model.forward_path


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("family", "path"),
    [
        ("wav2vec2", "fast"),
        ("mms", "fast"),
        ("w2v-bert-strided", "fast"),
        ("wavlm", "fast feature encoder"),
        ("strided", "fast feature encoder"),
        ("w2v-bert-rotary", "transformers"),
    ],
)
def test_each_encoder_takes_the_fastest_path_that_applies(tmp_path, caplog, family, path, dtype):
    assert chosen_path(tiny_model(tmp_path, family), dtype) == path
    assert "path" not in caplog.text


def test_the_fast_path_is_the_default_on_a_gpu_but_not_under_fsdp(tiny_model):
    model, _ = load(tiny_model)
    assert candidate_paths(model, torch.device("cuda"), None) == ["fast", "fast feature encoder"]
    assert candidate_paths(model, torch.device("cuda"), False) == []
    assert candidate_paths(model, torch.device("cuda"), None, sharded=True) == []


@pytest.mark.parametrize(
    ("family", "settings", "obstacle"),
    [
        ("wavlm", {}, "a wavlm model"),
        ("strided", {}, "strided"),
        ("wav2vec2", {"freeze_feature_encoder": False}, "feature encoder that is trained"),
    ],
)
def test_asking_for_the_fast_path_is_refused_where_it_does_not_apply(tmp_path, family, settings, obstacle):
    model, _ = load(tiny_model(tmp_path, family), **settings)
    with pytest.raises(InputError, match=f"does not apply to .*{obstacle}"):
        candidate_paths(model, CPU, True)


def raise_cuda_error(positions):
    raise RuntimeError("CUDA error: no kernel image")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("corrupt", "warning"),
    [
        (raise_cuda_error, "raised RuntimeError (CUDA error"),
        (lambda positions: positions.flip(1), "differs from transformers in its logits"),
        (lambda positions: positions * torch.nan, "differs from transformers in its logits"),
        (lambda positions: positions.detach(), "differs from transformers in the gradient of"),
    ],
)
def test_a_faulty_fast_path_is_dropped_and_its_feature_encoder_kept(
    tiny_model, monkeypatch, caplog, corrupt, warning, dtype
):
    convolve = encoder.convolve_positions
    monkeypatch.setattr(encoder, "convolve_positions", lambda *inputs: corrupt(convolve(*inputs)))
    assert chosen_path(tiny_model, dtype) == "fast feature encoder"
    assert f"The fast path {warning}" in caplog.text


def test_a_fault_that_only_half_precision_has_is_found(tiny_model, monkeypatch, caplog):
    attend = packed_attention._clip_by_clip

    def swap_in_half(query, key, value, *more):
        return attend(query, key, value.flip(0) if value.dtype == torch.bfloat16 else value, *more)

    monkeypatch.setattr(packed_attention, "_clip_by_clip", swap_in_half)
    assert chosen_path(tiny_model, torch.float32) == "fast"
    assert chosen_path(tiny_model, torch.bfloat16) == "fast feature encoder"
    assert "% in bfloat16" in caplog.text


def test_a_kernel_that_only_dropout_uses_is_tried(tiny_model, monkeypatch):
    monkeypatch.setattr(packed_attention, "apply_dropout", Mock(side_effect=RuntimeError("no kernel")))
    assert chosen_path(tiny_model) == "fast feature encoder"


def test_a_faulty_feature_encoder_falls_back_to_transformers(tiny_model, monkeypatch):
    monkeypatch.setattr(encoder, "FastFeatureEncoder", Mock(side_effect=RuntimeError("no kernel")))
    assert chosen_path(tiny_model) == "transformers"


FAULT_ON_RANK_1 = """
import os, sys
from klaam_pipeline import cli
from klaam_pipeline.modeling.fast import encoder
if os.environ["RANK"] == "1":
    encoder.convolve_positions = None
sys.exit(cli.main(["train", *sys.argv[1:]]))
"""


@pytest.mark.slow
def test_a_fault_on_one_rank_changes_the_path_of_all(tiny_recipe, tmp_path):
    script = write(tmp_path / "faulty.py", FAULT_ON_RANK_1)
    command = [*launcher(2)[:-1], script, f"--recipe={tiny_recipe}", f"--output_dir={tmp_path}/run"]
    with Job(command, tmp_path / "log") as job:
        job.finish()
    assert "The fast path raised TypeError" in job.printed
    assert stored(tmp_path / "run/all_results.json")["forward_path"] == "fast feature encoder"
