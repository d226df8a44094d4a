"""A launcher's single thread suits GPUs, and would waste a CPU's cores."""

import os
import sys

import joblib
import pytest

from tests.making import ROOT, run_process, write

SCRIPT = """
import sys, torch
from klaam_pipeline.config.load import load_recipe
from klaam_pipeline.training.arguments import make_arguments

args = make_arguments(load_recipe(None, ["--dataset_name=talks", f"--output_dir={sys.argv[1]}", "--use_cpu"]))
print(torch.get_num_threads(), args.ddp_timeout)
"""


@pytest.mark.slow
@pytest.mark.parametrize("users_threads", [None, "1"])
def test_a_launched_run_on_a_cpu_takes_every_core_unless_told(tmp_path, monkeypatch, users_threads):
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delitem(os.environ, name, raising=False)
    if users_threads:
        monkeypatch.setenv("OMP_NUM_THREADS", users_threads)
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--cpu", "--num_processes=1"]
    done = run_process(*launch, write(tmp_path / "script.py", SCRIPT), tmp_path / "run", PYTHONPATH=str(ROOT))
    threads, timeout = map(int, done.stdout.split()[-2:])
    assert threads == 1 if users_threads else threads >= joblib.cpu_count(only_physical_cores=True)
    assert timeout > 1800
