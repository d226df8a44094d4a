import re
import shutil

import pytest
import torch

from klaam_pipeline import Recognizer
from klaam_pipeline.config.load import load_recipe
from klaam_pipeline.errors import OutOfMemoryError
from klaam_pipeline.training.arguments import make_arguments
from klaam_pipeline.training.checkpoints.folders import find_checkpoints
from tests.inference.speech import programme, text_of
from tests.making import tiny_model, tiny_whisper
from tests.training.running import LEARNING, Job, launcher, logged_losses, run_recipe, stored, train, weights

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_compiler = pytest.mark.skipif(
    not (torch.cuda.is_available() or shutil.which("g++")), reason="Inductor needs g++ on a CPU"
)


@needs_gpu
@pytest.mark.parametrize("flags", [[], ["--fp16"], ["--gradient_checkpointing"]])
def test_the_model_learns_in_half_precision(tiny_recipe, tmp_path, flags):
    args = make_arguments(load_recipe(tiny_recipe, [f"--output_dir={tmp_path}", *flags]))
    assert args.device.type == "cuda"
    has_bf16 = torch.cuda.get_device_capability() >= (8, 0)
    assert args.mixed_precision == ("bf16" if has_bf16 and "--fp16" not in flags else "fp16")
    assert run_recipe(tiny_recipe, tmp_path, *LEARNING, *flags).metrics["eval_cer"] < 0.1
    assert {tensor.dtype for tensor in weights(tmp_path).values()} == {torch.float32}


@needs_gpu
@pytest.mark.parametrize("encoder", ["wav2vec2", "xls-r", "w2v-bert-strided"])
@pytest.mark.parametrize("flags", [[], ["--fp16"], ["--freeze_layers=1", "--cache_frozen_layers"]])
def test_the_fast_path_passes_its_check_on_a_gpu(tiny_recipe, tmp_path, encoder, flags):
    model = tiny_model(tmp_path / "model", encoder)
    train(tiny_recipe, tmp_path / "run", f"--model_name_or_path={model}", "--attention_dropout=0.1", *flags)
    assert stored(tmp_path / "run/all_results.json")["forward_path"] == "fast"


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--fp16"],
        ["--gradient_checkpointing"],
        pytest.param(["--torch_compile"], marks=[needs_compiler, pytest.mark.slow]),
    ],
)
def test_the_fast_path_has_the_losses_of_the_stock_one(tiny_recipe, tmp_path, flags):
    """This runs on the CPU where there is no GPU."""
    flags = [
        "--max_steps=24",
        "--logging_steps=24",
        "--mask_time_prob=0.1",
        "--attention_dropout=0.01",
        *flags,
    ]
    for path in ("fast_path", "no_fast_path"):
        train(tiny_recipe, tmp_path / path, *flags, f"--{path}")
    fast = logged_losses(tmp_path / "fast_path")[-1]
    stock = logged_losses(tmp_path / "no_fast_path")[-1]
    assert fast == pytest.approx(stock, rel=0.03)


@needs_gpu
@pytest.mark.parametrize(
    "flags", [["--lora_rank=0"], ["--lora_rank=8", "--fp16"], ["--gradient_checkpointing"]]
)
def test_whisper_learns_in_half_precision(tiny_recipe, tmp_path, flags):
    model = tiny_whisper(tmp_path / "model", seconds=4, timestamps=True)
    flags = [f"--model={model}", "--max_steps=40", "--learning_rate=3e-3", "--max_eval_samples=4", *flags]
    run = run_recipe(tiny_recipe, tmp_path / "run", *flags)
    assert run.metrics["eval_loss"] < run.first_validation.metrics["loss"] - 0.1
    assert {tensor.dtype for tensor in weights(tmp_path / "run").values()} == {torch.float32}


@needs_gpu
def test_the_batch_seconds_that_a_refusal_names_fits(tiny_recipe, tmp_path):
    model = tiny_model(tmp_path / "model", intermediate_size=2**17)
    flags = [f"--model_name_or_path={model}", "--max_steps=30"]
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1.6e9 / torch.cuda.get_device_properties().total_memory)
    try:
        with pytest.raises(OutOfMemoryError, match="too little memory for batch_seconds 100") as refusal:
            train(tiny_recipe, tmp_path / "run", *flags, "--batch_seconds=100")
        fitting = re.search(r"--batch_seconds (\d+)", str(refusal.value))[1]
        del refusal
        assert run_recipe(tiny_recipe, tmp_path / "run", *flags, f"--batch_seconds={fitting}").step == 30
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@needs_gpu
@pytest.mark.parametrize("config", ["multi_gpu", "fsdp"])
def test_two_ranks_resume_and_match_one(tiny_recipe, tmp_path, config):
    flags = ["--max_steps=12", "--logging_steps=3", "--eval_steps=6", "--load_best_model_at_end", "--no_bf16"]
    flags += ["--freeze_encoder_steps=2", "--mask_time_prob=0.1"]
    train(tiny_recipe, tmp_path / "one", *flags, "--gradient_accumulation_steps=4")
    # NCCL wants a GPU for each rank.
    backend = "nccl" if torch.cuda.device_count() > 1 else "gloo"
    folder = tmp_path / "two"
    command = [*launcher(2, config), f"--recipe={tiny_recipe}", f"--output_dir={folder}", *flags]
    command += ["--gradient_accumulation_steps=2", f"--ddp_backend={backend}"]
    for _ in range(2):
        with Job(command, tmp_path / "log", environment={}) as job:
            job.finish()
        assert logged_losses(folder) == pytest.approx(logged_losses(tmp_path / "one"), rel=1e-3)
        assert weights(folder).keys() == weights(tmp_path / "one").keys()
        one_ranks_loss = stored(tmp_path / "one/all_results.json")["eval_loss"]
        assert stored(folder / "all_results.json")["eval_loss"] == pytest.approx(one_ranks_loss, rel=1e-3)
        (folder / "all_results.json").unlink()
        shutil.rmtree(find_checkpoints(folder)[-1])
    assert "Going on from" in job.printed


@needs_gpu
def test_transcribing_uses_the_gpu_and_agrees_with_the_cpu(speller):
    samples, spans = programme(600)
    before = torch.cuda.memory_stats().get("allocation.all.allocated", 0)
    on_gpu = Recognizer(speller).transcribe(samples)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] > before
    assert on_gpu.text == text_of(spans)
    assert on_gpu.text == Recognizer(speller, device="cpu").transcribe(samples).text
