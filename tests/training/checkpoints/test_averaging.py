import shutil
from dataclasses import replace

import pytest
import torch

from klaam_pipeline import InputError
from klaam_pipeline.training.checkpoints.folders import CHECKSUMS_NAME, find_checkpoints
from klaam_pipeline.training.validation import Validator
from tests.training.running import SendSigterm, logs, run_recipe, stored, train, weights

FLAGS = ["--max_steps=10", "--learning_rate=3e-3", "--average_checkpoints=3", "--save_steps=2", "--use_cpu"]
EVALUATING = ["--eval_strategy=steps", "--eval_steps=2"]


def assert_is_mean(folder, steps):
    saved = [weights(folder / f"checkpoint-{step}") for step in steps]
    expected = {}
    for name in saved[0]:
        expected[name] = torch.stack([checkpoint[name] for checkpoint in saved]).mean(0)
    torch.testing.assert_close(weights(folder), expected, atol=1e-6, rtol=1e-6)


def averaging_results(folder):
    results = stored(folder / "all_results.json")
    return {key: value for key, value in results.items() if "average" in key}


def script_wers(monkeypatch, wers):
    """Give the evaluations of a run these WERs in turn. Later ones keep their real WER."""
    remaining = list(wers)
    validate = Validator.__call__

    def validate_with_scripted_wer(*args, **kwargs):
        evaluation = validate(*args, **kwargs)
        if not remaining:
            return evaluation
        return replace(evaluation, metrics=evaluation.metrics | {"wer": remaining.pop(0)})

    monkeypatch.setattr(Validator, "__call__", validate_with_scripted_wer)


@pytest.mark.parametrize(("mean_wer", "used"), [(0.5, True), (0.6, True), (0.7, False)])
def test_the_mean_of_the_best_evaluations_is_kept_unless_it_scores_worse(
    tiny_recipe, tmp_path, monkeypatch, mean_wer, used
):
    # Steps 2 to 10, the last again, and the mean.
    script_wers(monkeypatch, [0.2, 0.5, 0.1, 0.5, 0.6, 0.6, mean_wer])
    train(tiny_recipe, tmp_path, *FLAGS, *EVALUATING, "--save_total_limit=9")
    results = stored(tmp_path / "all_results.json")
    assert results["average_steps"] == [2, 6, 8]
    assert results["average_wer"] == mean_wer
    assert results["unaveraged_wer"] == 0.6
    assert results["average_used"] == used
    assert results["eval_cer"] == results["average_cer" if used else "unaveraged_cer"]
    assert_is_mean(tmp_path, [2, 6, 8] if used else [10])
    assert not (tmp_path / ".averaging").exists()


def test_without_evaluations_the_last_checkpoints_are_averaged(tiny_recipe, tmp_path):
    train(tiny_recipe, tmp_path, *FLAGS, "--save_total_limit=9", "--no_do_eval")
    assert_is_mean(tmp_path, [6, 8, 10])


@pytest.mark.parametrize("flags", [[], [*EVALUATING, "--metric_for_best_model=cer"]])
def test_a_stopped_and_moved_run_averages_the_same_bits(tiny_recipe, tmp_path, flags):
    flags = [*FLAGS, *flags, "--save_total_limit=1", "--no_do_eval"]
    train(tiny_recipe, tmp_path / "unbroken", *flags)
    for step in (6, 7):  # when an evaluation is due, and when none is
        stopped = run_recipe(tiny_recipe, tmp_path / "run", *flags, callbacks=[SendSigterm(step)])
        assert stopped.step == step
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
    unbroken = averaging_results(tmp_path / "unbroken")
    assert len(unbroken["average_steps"]) == 3
    assert averaging_results(tmp_path / "moved") == unbroken
    assert len(logs(tmp_path / "moved", "eval_wer")) == len(logs(tmp_path / "unbroken", "eval_wer"))

    (checkpoint / CHECKSUMS_NAME).unlink()  # or else the edits below would be found as damage
    index = checkpoint / "averaging/steps.json"
    readable = index.read_text()
    index.write_text(readable.replace('"format_version": 1', '"format_version": 2'))
    with pytest.raises(InputError, match=r"steps\.json: has format version 2; upgrade"):
        train(tiny_recipe, tmp_path / "run", *flags)

    index.write_text(readable)
    next(checkpoint.glob("averaging/*.safetensors")).unlink()
    with pytest.raises(InputError, match="averaging: is damaged"):
        train(tiny_recipe, tmp_path / "run", *flags)


def test_a_run_with_nothing_to_average_says_so(tiny_recipe, tmp_path, caplog):
    with pytest.raises(InputError, match="neither evaluates nor saves"):
        train(tiny_recipe, tmp_path, "--average_checkpoints=3", "--save_strategy=no")
    train(tiny_recipe, tmp_path, "--average_checkpoints=3")
    assert "Only 1 step(s) were kept" in caplog.text
    assert stored(tmp_path / "all_results.json")["average_used"] is False
