import os
import shutil
import signal
import sys
from contextlib import suppress

import psutil
import pytest
import torch
from filelock import FileLock

from klaam_pipeline import InputError
from klaam_pipeline.training import run_folder, validation
from klaam_pipeline.training.checkpoints.folders import PARTIAL_NAME, find_checkpoints, step_of
from tests.making import read_rows, recording, tone, write_rows
from tests.training.running import (
    Job,
    SendSigterm,
    every_augmentation,
    launcher,
    logged_steps,
    logs,
    run_recipe,
    stored,
    train,
    weights,
)


def assert_same_weights(folder, other):
    torch.testing.assert_close(weights(folder), weights(other), atol=0, rtol=0)


def losses_by_step(folder):
    return {entry["step"]: entry["loss"] for entry in logs(folder)}


def assert_same_losses(folder, other):
    assert len(logs(folder)) == len(logs(other))
    assert losses_by_step(folder) == pytest.approx(losses_by_step(other), rel=1e-5)


def steps_saved(folder):
    return list(map(step_of, find_checkpoints(folder)))


@pytest.fixture(scope="module")
def flags(tiny_recipe, tmp_path_factory):
    """Turn on everything that is random or keeps a state. An epoch has about 5 steps."""
    run = ["--max_steps=40", "--gradient_accumulation_steps=2", "--save_steps=7", "--save_total_limit=1"]
    model = [
        "--hidden_dropout=0.1",
        "--layerdrop=0.2",
        "--gradient_checkpointing",
        "--freeze_encoder_steps=9",
    ]
    other = ["--logging_steps=5", "--dataloader_num_workers=1", "--use_cpu"]
    return [
        f"--recipe={tiny_recipe}",
        *run,
        *model,
        *other,
        *every_augmentation(tmp_path_factory.mktemp("s")),
    ]


@pytest.fixture(scope="module")
def unbroken(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    with Job([*launcher(2), *flags, f"--output_dir={folder}/run"], folder / "log") as job:
        job.finish()
    return folder / "run"


def kill_while_saving(job, folder):
    def caught_saving():
        if not (steps_saved(folder) and (folder / PARTIAL_NAME / "config.json").exists()):
            return False
        job.signal_all(signal.SIGSTOP)
        caught = (folder / PARTIAL_NAME).exists()
        if not caught:
            job.signal_all(signal.SIGCONT)
        return caught

    job.wait_until(caught_saving)
    job.signal_all(signal.SIGKILL)
    job.process.wait()


@pytest.mark.slow
def test_two_ranks_resume_after_sigkill_and_sigterm_to_the_same_weights(
    tiny_recipe, flags, unbroken, tmp_path
):
    folder = tmp_path / "run"
    command = [*launcher(2), *flags, f"--output_dir={folder}"]
    with Job(command, tmp_path / "log") as job:
        kill_while_saving(job, folder)
    (killed_at,) = steps_saved(folder)

    with Job(command, tmp_path / "log") as job:
        job.wait_until(lambda: steps_saved(folder) != [killed_at])
        ranks = job.process.children()
        loader_workers = [worker for rank in ranks for worker in rank.children()]
        for process in [ranks[-1], *loader_workers]:
            process.terminate()
        job.finish()
    (stopped_at,) = steps_saved(folder)
    assert f"Going on from {folder}/checkpoint-{killed_at}" in job.printed
    assert f"Stopped after step {stopped_at}" in job.printed
    assert logged_steps(job.printed) == sorted(set(logged_steps(job.printed)))  # only one rank prints
    assert not (folder / "all_results.json").exists()
    moved = shutil.copytree(folder, tmp_path / "moved")

    with Job(command, tmp_path / "log") as job:
        job.finish()
    assert_same_weights(folder, unbroken)
    assert_same_losses(folder, unbroken)
    assert not list(folder.glob(".checkpoint*"))

    with pytest.raises(InputError, match="ranks x gradient_accumulation_steps was 4 and is 2"):
        train(tiny_recipe, moved, *flags[1:])
    train(tiny_recipe, moved, *flags[1:], "--gradient_accumulation_steps=4")
    assert_same_losses(moved, unbroken)


@pytest.mark.slow
def test_sigterm_saves_where_nothing_else_would_and_exits_with_0(tiny_recipe, tmp_path):
    folder = tmp_path / "run"
    flags = ["--max_steps=9999", "--save_strategy=no", "--logging_steps=1"]
    command = [sys.executable, "run_recognition.py", f"--recipe={tiny_recipe}", f"--output_dir={folder}"]
    with Job([*command, *flags, "--dataloader_num_workers=2"], tmp_path / "log") as job:
        job.wait_until(lambda: logged_steps(job.printed))
        job.signal_all(signal.SIGTERM)
        job.finish()
    assert steps_saved(folder) == [len(logged_steps(job.printed))]
    assert "Traceback" not in job.printed


@pytest.mark.slow
def test_a_rank_whose_launcher_is_killed_saves_and_leaves(tiny_recipe, tmp_path):
    on_any_port = ["--rdzv_backend=c10d", "--rdzv_endpoint=127.0.0.1:0", "--local_addr=127.0.0.1"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *on_any_port, "run_recognition.py"]
    flags = [
        f"--recipe={tiny_recipe}",
        f"--output_dir={tmp_path}/run",
        "--max_steps=99999",
        "--logging_steps=1",
    ]
    with Job([*torchrun, *flags, "--save_strategy=no"], tmp_path / "log") as job:
        job.wait_until(lambda: logged_steps(job.printed))
        (rank,) = job.process.children()
        job.process.kill()
        try:
            with FileLock(tmp_path / "run/.lock", timeout=60):
                assert len(steps_saved(tmp_path / "run")) == 1
        finally:
            with suppress(psutil.NoSuchProcess):
                rank.kill()


@pytest.fixture
def resume(tiny_recipe, tmp_path):
    """Stop a run on a copy of a corpus after step 3 of 6. Return a function that repeats its command."""
    shutil.copytree(tiny_recipe.parent / "small", tmp_path / "small")

    def run(*more_flags, corpus=tmp_path / "small", callbacks=()):
        flags = [f"--dataset_name={corpus}", f"--cache_dir={tmp_path}", "--max_steps=6", "--use_cpu"]
        return run_recipe(tiny_recipe, tmp_path / "run", *flags, *more_flags, callbacks=callbacks)

    run(callbacks=[SendSigterm(3)])
    assert steps_saved(tmp_path / "run") == [3]
    return run


def test_changed_settings_are_refused_by_name_and_a_moved_corpus_resumes(resume, tmp_path):
    file = tmp_path / "small/train.jsonl"
    first, *others = read_rows(file)
    moved = shutil.copytree(tmp_path / "small", tmp_path / "elsewhere/small", copy_function=shutil.copy)

    def assert_refused(message, *flags):
        with pytest.raises(InputError, match=message):
            resume(*flags)

    assert_refused("seed was 42 and is 1", "--seed=1", "--resume_from_checkpoint=last")
    assert_refused("batch_seconds was 4 and is 5", "--batch_seconds=5")
    assert_refused(
        "learning_rate was 0.0001 and is 0.1; resume .* --resume_from_checkpoint last", "--learning_rate=.1"
    )
    assert_refused("typo: folder not found", "--resume_from_checkpoint=typo", "--overwrite_output_dir")
    write_rows(file, [first | {"text": "زز"}, *others])
    assert_refused("the vocabulary gains ز and loses nothing; train corpus small has other transcripts;")
    write_rows(file, others)
    assert_refused("train corpus small has other clips")
    write_rows(file, [first, *others])
    recording(tmp_path / "small/train.wav", tone(60))
    assert_refused("train corpus small has other audio;")

    assert steps_saved(tmp_path / "run") == [3]
    resume("--save_steps=2", "--save_total_limit=9", corpus=moved)
    assert steps_saved(tmp_path / "run") == [3, 4, 6]


def test_a_new_learning_rate_holds_from_the_first_resumed_step(resume, tmp_path):
    resume("--learning_rate=0", "--max_steps=8", "--resume_from_checkpoint=last")
    assert steps_saved(tmp_path / "run") == [3, 8]
    assert_same_weights(tmp_path / "run", tmp_path / "run/checkpoint-3")


def test_a_finished_run_is_left_alone_until_asked(resume, tmp_path):
    assert resume().latest_validation is not None
    written = {file: file.stat().st_mtime_ns for file in (tmp_path / "run").glob("[!.]*")}
    assert resume().latest_validation is None
    assert {file: file.stat().st_mtime_ns for file in written} == written
    resume("--overwrite_output_dir", "--max_steps=2")
    assert steps_saved(tmp_path / "run") == [2]


@pytest.mark.parametrize("name", ["optimizer.pt", "model.safetensors", "klaam_run.json"])
def test_a_checkpoint_that_was_copied_in_part_is_refused(resume, tmp_path, name):
    os.truncate(tmp_path / "run/checkpoint-3" / name, 100)
    with pytest.raises(InputError, match=name):
        resume()


def test_a_folder_in_use_is_refused(tiny_recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(run_folder, "LOCK_WAIT_SECONDS", 0)
    with run_folder.locked(tmp_path), pytest.raises(InputError, match="another process is training here"):
        train(tiny_recipe, tmp_path)


def test_early_stopping_keeps_the_best_model_across_a_sigterm_in_evaluation(
    tiny_recipe, tmp_path, monkeypatch
):
    flags = ["--max_steps=200", "--eval_steps=4", "--early_stopping_patience=3", "--save_total_limit=1"]
    flags += ["--learning_rate=3e-3", "--metric_for_best_model=cer", "--use_cpu"]
    train(tiny_recipe, tmp_path / "a", *flags)
    rates = {entry["step"]: entry["eval_cer"] for entry in logs(tmp_path / "a", "eval_cer")}
    best = min(rates, key=rates.get)
    results = stored(tmp_path / "a/all_results.json")
    assert results["best_step"] == best
    assert results["eval_cer"] == rates[best]
    assert max(rates) == best + 12
    assert steps_saved(tmp_path / "a") == [best, best + 12]
    assert_same_weights(tmp_path / "a", tmp_path / f"a/checkpoint-{best}")

    evaluate = validation.Validator.__call__

    def signal_at_the_best_step(self, model, args, step, before_batch, **options):
        if step == best:
            os.kill(os.getpid(), signal.SIGTERM)
        return evaluate(self, model, args, step, before_batch, **options)

    with monkeypatch.context() as patch:
        patch.setattr(validation.Validator, "__call__", signal_at_the_best_step)
        train(tiny_recipe, tmp_path / "b", *flags)
    assert steps_saved(tmp_path / "b")[-1] == best
    train(tiny_recipe, tmp_path / "b", *flags)
    # As if killed between the last checkpoint and the results, and moved since.
    (tmp_path / "b").rename(tmp_path / "c").joinpath("all_results.json").unlink()
    train(tiny_recipe, tmp_path / "c", *flags)
    assert_same_weights(tmp_path / "a", tmp_path / "c")
    assert {entry["step"]: entry["eval_cer"] for entry in logs(tmp_path / "c", "eval_cer")} == rates
