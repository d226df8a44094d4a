"""Loader workers, which only a GPU run starts by default."""

import multiprocessing
import sys
from types import SimpleNamespace

import pytest
import torch

from klaam_pipeline.training.loader.workers import make_loader
from tests.making import ROOT, run_process, write

BATCHES = [
    {"features": torch.arange(6.0).view(2, 3).T, "mask": torch.tensor([True, False])},
    {"features": torch.ones(2, dtype=torch.float16), "mask": torch.zeros(0, 4)},
]
ARGS = SimpleNamespace(
    dataloader_num_workers=1,
    dataloader_prefetch_factor=2,
    dataloader_pin_memory=True,
    device=torch.device("cpu"),
)
UNGUARDED_SCRIPT = """
from tests.training.loader.test_workers import ARGS, make_loader
print("started", flush=True)
ARGS.dataloader_multiprocessing_context = "spawn"
print(list(make_loader([7, 8], [1, 0], ARGS)))
"""

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks, and has /dev/shm")


@on_linux
def test_workers_send_batches_without_dev_shm(monkeypatch):
    monkeypatch.setattr(torch.UntypedStorage, "_share_fd_cpu_", None)
    monkeypatch.setattr(torch.UntypedStorage, "_share_filename_cpu_", None)
    loader = make_loader(BATCHES, [0, 1], ARGS)
    loader.timeout = 60
    torch.testing.assert_close(list(loader), BATCHES)


@on_linux
def test_workers_are_forked_though_python_would_use_a_fork_server(monkeypatch):
    default_context = multiprocessing.context._default_context
    monkeypatch.setattr(default_context, "_actual_context", multiprocessing.get_context("forkserver"))
    assert make_loader(BATCHES, [0], ARGS).multiprocessing_context.get_start_method() == "fork"


def test_a_spawned_worker_does_not_run_an_unguarded_script_again(tmp_path):
    result = run_process(sys.executable, write(tmp_path / "train.py", UNGUARDED_SCRIPT), PYTHONPATH=str(ROOT))
    assert result.stdout.splitlines() == ["started", "[8, 7]"], result.stderr
