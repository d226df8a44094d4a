import math
import re
from contextlib import nullcontext
from itertools import islice, pairwise
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from klaam_pipeline.config.load import load_recipe
from klaam_pipeline.data.load import load_data
from klaam_pipeline.errors import DivergenceError, OutOfMemoryError
from klaam_pipeline.prepare import prepared_folder
from klaam_pipeline.sampling.schedule import PlannedBatch
from klaam_pipeline.training.checkpoints.folders import find_checkpoints
from klaam_pipeline.training.runtime import memory_probe
from klaam_pipeline.training.runtime.batch_size_finder import find_batch_seconds
from klaam_pipeline.training.runtime.memory_probe import Workload
from tests.making import read_rows, write
from tests.training.running import (
    PLAIN_SGD,
    Job,
    launcher,
    logged_losses,
    stored,
    train,
    trainer_for,
    weights,
)

# FLAC cannot hold NaN, so a clip is spoilt as it is decoded.
SPOILING = """
import sys
from klaam_pipeline import audio, cli
decode = audio.from_flac
audio.from_flac = lambda data, *span: decode(data, *span) * (float("nan") if len(data) == {size} else 1)
sys.exit(cli.main(["train", *sys.argv[1:]]))
"""


@pytest.mark.slow
def test_a_nan_clip_on_one_rank_skips_the_step_on_both_and_is_named(tiny_recipe, tmp_path):
    flags = ["--max_steps=4", "--logging_steps=1", "--save_steps=1", "--save_total_limit=9", "--no_do_eval"]
    loader = trainer_for(tiny_recipe, tmp_path / "plan", "--max_steps=8").get_train_dataloader()
    step_3 = [int(row) for batch in islice(loader.sampler, 4, 6) for row in batch.rows]
    corpora, _ = load_data(load_recipe(tiny_recipe))
    clip = [clip for corpus in corpora for clip in corpus.clips][step_3[-1]]
    script = write(tmp_path / "spoiling.py", SPOILING.format(size=len(clip["audio"]["bytes"])))
    folder = tmp_path / "run"
    command = [*launcher(2)[:-1], script, f"--recipe={tiny_recipe}", f"--output_dir={folder}", *flags]
    with Job(command, tmp_path / "log") as job:
        job.finish()
    (skipped,) = read_rows(folder / "skipped_steps.jsonl")
    assert skipped["step"] == 3
    assert skipped["non_finite_loss"] == [clip["id"]]
    assert sorted(skipped["clips"]) == sorted(loader.dataset.ids(PlannedBatch.as_recorded(step_3)))
    assert f"step 3: the loss of {clip['id']} is not finite" in job.printed
    assert [math.isnan(loss) for loss in logged_losses(folder)] == [False, False, True, False]
    results = stored(folder / "all_results.json")
    assert results["train_skipped_steps"] == 1
    assert math.isfinite(results["train_loss"])
    assert all(tensor.isfinite().all() for tensor in weights(folder).values())
    assert [path.name[-1] for path in find_checkpoints(folder)] == ["1", "2", "4"]


@pytest.mark.parametrize("scaled", [False, True])
def test_a_nan_gradient_leaves_the_weights_as_they_were(tiny_recipe, tmp_path, caplog, scaled):
    trainer = trainer_for(tiny_recipe, tmp_path, "--max_steps=5", "--use_cpu")
    if scaled:  # as fp16 does on a GPU
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
    head = trainer.model.lm_head.weight
    head_by_step = []

    def spoil_step_3(gradient):
        head_by_step.append(head.detach().clone())
        return gradient * math.nan if len(head_by_step) == 3 else gradient

    head.register_hook(spoil_step_3)
    assert trainer.fit()["train_skipped_steps"] == 1
    is_unchanged = [torch.equal(before, after) for before, after in pairwise(head_by_step[1:])]
    assert is_unchanged == [False, True, False]
    assert f"step 3: {'overflowed in fp16' if scaled else 'the gradient is not finite'}" in caplog.text


def test_divergence_stops_the_run_and_keeps_the_last_good_checkpoint(tiny_recipe, tmp_path):
    flags = [*PLAIN_SGD, "--learning_rate=4e9", "--max_steps=500", "--save_steps=1", "--save_total_limit=1"]
    with pytest.raises(DivergenceError, match="not finite in the 25 steps"):
        train(tiny_recipe, tmp_path, *flags)
    assert not (tmp_path / "model.safetensors").exists()
    (checkpoint,) = find_checkpoints(tmp_path)
    first_skipped_step = read_rows(tmp_path / "skipped_steps.jsonl")[-25]["step"]
    assert checkpoint.name == f"checkpoint-{first_skipped_step - 1}"


def test_clips_that_ctc_zeroes_are_counted_and_named(tiny_recipe, tmp_path, monkeypatch, caplog):
    trainer = trainer_for(tiny_recipe, tmp_path, "--max_steps=1", "--use_cpu")
    loader = trainer.get_train_dataloader()
    ids = loader.dataset.ids(next(iter(loader.sampler)))
    monkeypatch.setattr(prepared_folder, "from_flac", lambda *_: np.ones(400, np.float32))  # one frame each
    results = trainer.fit()
    assert results["train_loss"] == 0
    assert results["train_zeroed_clips"] == len(ids)
    assert f"ctc_zero_infinity zeroed {', '.join(ids)}" in caplog.text
    assert trainer.evaluate()["eval_zeroed_clips"] == 27


@pytest.mark.parametrize(
    ("batch_seconds", "max_clips", "is_training", "shapes"),
    [
        (30, None, True, [(2, 15), (12, 1)]),
        (22, None, True, [(1, 20), (12, 1)]),
        (200, 2, True, [(2, 20)]),
        (10, None, False, [(1, 20), (10, 1)]),
    ],
)
def test_the_worst_batch_shapes_follow_the_clips_and_the_limits(
    batch_seconds, max_clips, is_training, shapes
):
    lengths = np.array([1.0] * 12 + [15.0] * 3 + [20.0])
    workload = Workload(lengths=lengths, max_tokens=9, max_clips=max_clips, is_training=is_training)
    assert workload.worst_shapes(batch_seconds) == shapes


def test_batch_seconds_that_is_too_large_is_refused_with_one_that_fits_and_auto_records_it(
    tiny_recipe, tmp_path, monkeypatch
):
    monkeypatch.setattr(memory_probe, "free_bytes", lambda: 6e6)
    with pytest.raises(OutOfMemoryError, match="too little memory for batch_seconds 50") as refusal:
        train(tiny_recipe, tmp_path, "--batch_seconds=50", "--use_cpu")
    fitting = int(re.search(r"--batch_seconds (\d+)", str(refusal.value))[1])
    assert not (tmp_path / "plan.json").exists()
    train(tiny_recipe, tmp_path, "--batch_seconds=auto", "--use_cpu")
    found = stored(tmp_path / "plan.json")["batch_seconds"]
    assert found > 4
    assert found == pytest.approx(fitting, abs=1)

    monkeypatch.setattr(memory_probe, "free_bytes", lambda: 1e12)
    train(
        tiny_recipe,
        tmp_path,
        "--batch_seconds=auto",
        "--use_cpu",
        "--max_steps=5",
        "--resume_from_checkpoint=last",
    )
    assert f"batch_seconds: {found}" in (tmp_path / "recipe.yaml").read_text()

    monkeypatch.setattr(memory_probe, "free_bytes", lambda: 1e5)
    with pytest.raises(OutOfMemoryError, match="the model and the longest clip; lower max_seconds"):
        train(tiny_recipe, tmp_path / "small", "--use_cpu")


class FakeProbe:
    """A device that fits up to 100 s."""

    device = "cuda:0"
    worst_case_model = staticmethod(nullcontext)

    def fits(self, batch_seconds):
        return batch_seconds <= 100


@pytest.mark.parametrize(("max_useful", "expected"), [(80, 80), (99, 89), (500, 89)])
def test_auto_batch_seconds_keeps_a_margin_whether_or_not_its_first_try_fits(max_useful, expected):
    found = find_batch_seconds("auto", FakeProbe(), longest_clip=20, max_useful=max_useful)
    assert found == pytest.approx(expected, abs=1)


@pytest.mark.parametrize(("requested", "warns"), [(80, False), (99, True)])
def test_batch_seconds_that_only_just_fits_gets_a_warning(caplog, requested, warns):
    assert find_batch_seconds(requested, FakeProbe(), longest_clip=20, max_useful=500) == requested
    assert ("only just fits, and may run out of memory later; 89 leaves" in caplog.text) == warns


@pytest.mark.parametrize(
    "message",
    [
        "CUDA out of memory. Tried to allocate 2 GiB",
        "CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuFFT error: CUFFT_ALLOC_FAILED",
    ],
)
def test_each_of_cudas_ways_to_run_out_of_memory_is_explained(tiny_recipe, tmp_path, monkeypatch, message):
    trainer = trainer_for(tiny_recipe, tmp_path, "--use_cpu")
    monkeypatch.setattr(trainer, "compute_loss", Mock(side_effect=RuntimeError(message)))
    with pytest.raises(OutOfMemoryError, match="ran out of memory in step 1"):
        trainer.fit()


def test_peak_memory_counts_what_is_alive_at_once():
    kept = torch.ones(10**6)

    def compute():
        for _ in range(5):
            (kept + 1).view(2, -1).mul_(2).exp()

    assert memory_probe.peak_bytes(compute) == 2 * kept.nbytes


def test_steps_that_only_find_the_fp16_loss_scale_are_no_divergence(tiny_recipe, tmp_path, caplog):
    trainer = trainer_for(tiny_recipe, tmp_path, "--max_steps=2", "--use_cpu")
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
    trainer.model.lm_head.weight.register_hook(lambda gradient: gradient * math.inf)
    assert trainer.fit()["train_skipped_steps"] == 2
    assert "Every step went into finding fp16's loss scale" in caplog.text
