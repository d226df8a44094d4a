import os
import shutil
import signal
from dataclasses import replace

import pytest
import torch

from klaam_pipeline import InputError
from klaam_pipeline.training.checkpoints.folders import find_checkpoints
from klaam_pipeline.training.trainer import CTCTrainer
from tests.training.running import logs, stored, train, weights

FLAGS = ["--max_steps=10", "--learning_rate=3e-3", "--average_checkpoints=3", "--save_steps=2", "--use_cpu"]
EVALUATING = ["--eval_strategy=steps", "--eval_steps=2"]


def assert_is_mean(folder, steps):
    saved = [weights(folder / f"checkpoint-{step}") for step in steps]
    expected = {name: torch.stack([each[name] for each in saved]).mean(0) for name in saved[0]}
    torch.testing.assert_close(weights(folder), expected, atol=1e-6, rtol=1e-6)


@pytest.fixture
def scripted(monkeypatch):
    """Gives the evaluations of a run these WERs in turn, and later ones their own."""

    def script(*rates):
        remaining, score = list(rates), CTCTrainer._score

        def scripted_score(trainer, *, exact):
            evaluation = score(trainer, exact=exact)
            if not remaining:
                return evaluation
            return replace(evaluation, metrics=evaluation.metrics | {"wer": remaining.pop(0)})

        monkeypatch.setattr(CTCTrainer, "_score", scripted_score)

    return script


@pytest.mark.parametrize(("mean_wer", "used"), [(0.5, True), (0.6, True), (0.7, False)])
def test_the_mean_of_the_best_evaluations_is_kept_unless_it_scores_worse(
    tiny_recipe, tmp_path, scripted, mean_wer, used
):
    scripted(0.2, 0.5, 0.1, 0.5, 0.6, 0.6, mean_wer)  # steps 2 to 10, the last again, and the mean
    train(tiny_recipe, tmp_path, *FLAGS, *EVALUATING, "--save_total_limit=9")
    results = stored(tmp_path / "all_results.json")
    assert results["average_steps"] == [2, 6, 8]
    assert (results["average_wer"], results["unaveraged_wer"]) == (mean_wer, 0.6)
    assert results["average_used"] == used
    assert results["eval_cer"] == results["average_cer" if used else "unaveraged_cer"]
    assert_is_mean(tmp_path, [2, 6, 8] if used else [10])
    assert not (tmp_path / ".averaging").exists()


def test_without_evaluations_the_last_checkpoints_are_averaged(tiny_recipe, tmp_path):
    train(tiny_recipe, tmp_path, *FLAGS, "--save_total_limit=9", "--no_do_eval")
    assert_is_mean(tmp_path, [6, 8, 10])


@pytest.mark.parametrize("flags", [[], [*EVALUATING, "--metric_for_best_model=cer"]])
def test_a_stopped_and_moved_run_averages_the_same_bits(tiny_recipe, tmp_path, monkeypatch, flags):
    flags = [*FLAGS, *flags, "--save_total_limit=1", "--no_do_eval"]
    train(tiny_recipe, tmp_path / "unbroken", *flags)
    step = CTCTrainer.training_step

    def signal_in_steps_6_and_7(trainer, *args):
        if trainer.state.global_step + 1 in (6, 7):  # when an evaluation is due, and when none is
            os.kill(os.getpid(), signal.SIGTERM)
        return step(trainer, *args)

    monkeypatch.setattr(CTCTrainer, "training_step", signal_in_steps_6_and_7)
    for _ in range(2):
        train(tiny_recipe, tmp_path / "run", *flags)
    for checkpoint in find_checkpoints(tmp_path / "run"):
        shutil.copytree(checkpoint, tmp_path / "moved" / checkpoint.name)
    train(
        tiny_recipe,
        tmp_path / "moved",
        *flags,
        f"--resume_from_checkpoint={checkpoint}",
        "--overwrite_output_dir",
    )

    torch.testing.assert_close(weights(tmp_path / "moved"), weights(tmp_path / "unbroken"), atol=0, rtol=0)
    moved, unbroken = (stored(tmp_path / run / "all_results.json") for run in ("moved", "unbroken"))
    assert len(unbroken["average_steps"]) == 3
    assert {key: moved[key] for key in moved if "average" in key} == {
        key: unbroken[key] for key in unbroken if "average" in key
    }
    assert len(logs(tmp_path / "moved", "eval_wer")) == len(logs(tmp_path / "unbroken", "eval_wer"))

    next(checkpoint.glob("averaging/*.safetensors")).unlink()
    with pytest.raises(InputError, match="averaging: is damaged"):
        train(tiny_recipe, tmp_path / "run", *flags)


def test_a_run_with_nothing_to_average_says_so(tiny_recipe, tmp_path, caplog):
    with pytest.raises(InputError, match="neither evaluates nor saves"):
        train(tiny_recipe, tmp_path, "--average_checkpoints=3", "--save_strategy=no")
    train(tiny_recipe, tmp_path, "--average_checkpoints=3")
    assert "Only 1 step(s) were kept" in caplog.text
    assert stored(tmp_path / "all_results.json")["average_used"] is False
