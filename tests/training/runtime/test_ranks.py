import os
import shutil
import signal
import socket
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCTC, AutoProcessor

from klaam_pipeline import InputError, audio
from klaam_pipeline.config.load import load_recipe
from klaam_pipeline.data.load import load_data
from klaam_pipeline.training.runtime.distributed import require_joined
from tests.making import read_rows, run_process, tiny_model, write
from tests.training.running import (
    ON_LOOPBACK,
    PLAIN_SGD,
    Job,
    launcher,
    logged_losses,
    logged_steps,
    stored,
    train,
    weights,
)

STEP_BATCHES = 24  # more than an epoch has, so that some ranks run out

# Runs its command once for each of two nodes.
SRUN = """#!/usr/bin/env bash
SLURM_NODEID=1 "$@" &
SLURM_NODEID=0 "$@" && wait $!
"""


@pytest.fixture(scope="module")
def flags(tiny_recipe, tiny_model):
    """A whole epoch in one step, which subtracts the gradient from the weights."""
    corpus = [f"--dataset_name={tiny_recipe.parent}/large", "--max_steps=-1", "--num_train_epochs=1"]
    return [f"--recipe={tiny_recipe}", *corpus, *PLAIN_SGD, "--feat_proj_dropout=0"]


@pytest.fixture(scope="module")
def one_large_batch(tiny_recipe, flags, tmp_path_factory):
    """Return the loss and the weights of the transformers model, fed every clip once and without padding."""
    folder = tmp_path_factory.mktemp("untrained")
    train(tiny_recipe, folder, *flags[1:], "--learning_rate=0")
    model = AutoModelForCTC.from_pretrained(folder)
    processor = AutoProcessor.from_pretrained(folder)
    model.freeze_feature_encoder()
    (corpus,), _ = load_data(load_recipe(tiny_recipe, flags[1:]))
    loss = 0
    for row, text in zip(corpus.clips, corpus.targets, strict=True):
        samples = processor(audio=audio.from_flac(row["audio"]["bytes"]), sampling_rate=16_000).input_values
        labels = processor.tokenizer([text], return_tensors="pt").input_ids
        loss += model(torch.tensor(samples[0])[None], labels=labels).loss / sum(map(len, corpus.targets))
    loss.backward()
    stepped_weights = {
        name: weight.detach() - weight.grad
        for name, weight in model.named_parameters()
        if weight.grad is not None
    }
    return loss.item(), stepped_weights


def write_slurm_commands(folder, srun, hosts):
    write(folder / "srun", srun).chmod(0o755)
    write(folder / "scontrol", "#!/bin/sh\n" + "".join(f"echo {host}\n" for host in hosts)).chmod(0o755)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def train_on_two_machines(tmp_path, *flags):
    write_slurm_commands(tmp_path / "bin", SRUN, ["127.0.0.1", "other"])
    slurm = {"JOB_NODELIST": "n[1-2]", "JOB_NUM_NODES": 2, "GPUS_ON_NODE": 1, "STEP_NUM_NODES": 2}
    environment = {f"SLURM_{name}": str(value) for name, value in slurm.items()} | ON_LOOPBACK
    script = f'PATH="{tmp_path}/bin:$PATH" exec configs/slurm.sh "$@"'
    result = run_process("bash", "-c", script, "job", *flags, MAIN_PROCESS_PORT=free_port(), **environment)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.slow
def test_any_number_of_ranks_gives_the_gradient_of_one_large_batch(
    tiny_recipe, flags, one_large_batch, tmp_path, ranks
):
    folder = tmp_path / "run"
    flags = [*flags, f"--output_dir={folder}", f"--gradient_accumulation_steps={STEP_BATCHES // ranks}"]
    if ranks == 2:
        train_on_two_machines(tmp_path, *flags)
    else:
        with Job([*launcher(ranks), *flags], tmp_path / "log") as job:
            job.finish()
    loss, expected = one_large_batch
    assert stored(folder / "plan.json")["world_size"] == ranks
    assert logged_losses(folder) == [pytest.approx(loss, rel=1e-5)]
    trained = weights(folder)
    torch.testing.assert_close({key: trained[key] for key in expected}, expected, atol=1e-5, rtol=1e-5)

    singly = [f"--model_name_or_path={folder}", "--no_do_train", "--per_device_eval_batch_size=1"]
    _, evaluation = train(tiny_recipe, tmp_path / "singly", flags[1], "--use_cpu", *singly)
    results = stored(folder / "all_results.json")
    assert read_rows(folder / "hypotheses.jsonl") == read_rows(tmp_path / "singly/hypotheses.jsonl")
    assert results["eval_samples"] == 22
    assert results["eval_cer"] == evaluation.metrics["cer"]
    assert results["eval_loss"] == pytest.approx(evaluation.metrics["loss"], rel=1e-5)


@pytest.mark.slow
def test_fsdp_matches_one_rank_and_resumes_from_a_frozen_start(tiny_recipe, tmp_path):
    model = tiny_model(tmp_path / "model", "xls-r")
    folder = tmp_path / "two"
    flags = [f"--model_name_or_path={model}", "--max_steps=6", "--logging_steps=1", "--save_steps=2"]
    flags += ["--freeze_encoder_steps=3", "--mask_time_prob=0.1", "--save_total_limit=3", "--use_cpu"]
    train(tiny_recipe, tmp_path / "one", *flags, "--gradient_accumulation_steps=4")
    expected = logged_losses(tmp_path / "one")
    command = [*launcher(2, "fsdp")[:-1], "--module", "tests.training.fsdp_on_cpu", f"--recipe={tiny_recipe}"]
    command += [*flags, f"--output_dir={folder}", "--gradient_accumulation_steps=2"]
    for _ in range(2):
        with Job(command, tmp_path / "log") as job:
            job.finish()
        assert logged_losses(folder) == pytest.approx(expected, rel=1e-5)
        assert read_rows(folder / "hypotheses.jsonl") == read_rows(tmp_path / "one/hypotheses.jsonl")
        assert AutoModelForCTC.from_pretrained(folder).config.architectures == ["Wav2Vec2ForCTC"]
        assert weights(folder).keys() == weights(tmp_path / "one").keys()
        (folder / "all_results.json").unlink()
        for step in (4, 6):
            shutil.rmtree(folder / f"checkpoint-{step}")
    assert (folder / "checkpoint-2/pytorch_model_fsdp.bin").exists()
    assert "Going on from" in job.printed


@pytest.mark.slow
def test_slurms_warning_stops_the_ranks_and_spares_their_launcher(tiny_recipe, tmp_path):
    """The stand-in for srun notes its cores, and is then the task that Slurm would signal."""
    srun = f'#!/usr/bin/env bash\necho "$SRUN_CPUS_PER_TASK" > {tmp_path}/cores\nSLURM_NODEID=0 exec "$@"\n'
    write_slurm_commands(tmp_path / "bin", srun, ["127.0.0.1"])
    slurm = {"JOB_NODELIST": "n1", "JOB_NUM_NODES": "1", "GPUS_ON_NODE": "2", "CPUS_PER_TASK": "32"}
    environment = {f"SLURM_{name}": value for name, value in slurm.items()} | ON_LOOPBACK
    environment["PATH"] = f"{tmp_path}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment["MAIN_PROCESS_PORT"] = free_port()
    flags = [
        f"--recipe={tiny_recipe}",
        f"--output_dir={tmp_path}/run",
        "--max_steps=99999",
        "--logging_steps=1",
    ]
    with Job(["configs/slurm.sh", *flags], tmp_path / "log", environment) as job:
        job.wait_until(lambda: logged_steps(job.printed))
        for process in job.process.children(recursive=True):
            process.send_signal(signal.SIGUSR1)
        job.finish()
    assert "Stopped after step" in job.printed
    assert "Traceback" not in job.printed
    assert (tmp_path / "cores").read_text() == "32\n"


@pytest.mark.parametrize(
    ("world_size", "environment"),
    [
        (1, {"WORLD_SIZE": "2"}),
        (1, {"OMPI_COMM_WORLD_SIZE": "4"}),
        (8, {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "2", "LOCAL_WORLD_SIZE": "8"}),
    ],
)
def test_processes_that_do_not_know_of_each_other_are_refused(world_size, environment):
    with pytest.raises(InputError, match=f"this one knows of {world_size}"):
        require_joined(world_size, environment)
    require_joined(16, environment)


def test_a_task_of_a_bare_srun_trains_nothing(tiny_recipe, tmp_path, cli, monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    code, _, err = cli("train", "--recipe", tiny_recipe, "--output_dir", tmp_path / "run")
    assert code == 2
    assert "2 processes were started" in err
    assert not (tmp_path / "run").exists()
