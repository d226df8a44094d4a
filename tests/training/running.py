"""Start training runs, in this process or under a real launcher, and read what they leave."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import psutil
from safetensors.torch import load_file
from transformers import TrainerCallback

from klaam_pipeline import audio
from klaam_pipeline.config.load import load_recipe
from klaam_pipeline.data.load import load_data
from klaam_pipeline.training.arguments import make_arguments, with_starting_defaults
from klaam_pipeline.training.run import build_trainer, run
from tests.making import ROOT, recording

PLAIN_SGD = ["--optim=sgd", "--learning_rate=1", "--warmup_steps=0", "--max_grad_norm=0", "--use_cpu"]
LEARNING = ["--max_steps=300", "--learning_rate=3e-3", "--adam_beta2=0.98", "--no_freeze_feature_encoder"]
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}


def run_recipe(recipe, folder, *flags, callbacks=()):
    return run(load_recipe(recipe, [f"--output_dir={folder}", *flags]), callbacks)


def train(recipe, folder, *flags):
    """Run a recipe, and return its first and its latest evaluation."""
    result = run_recipe(recipe, folder, *flags)
    return result.first_validation, result.latest_validation


class SendSigterm(TrainerCallback):
    """Signals this process during each of these steps."""

    def __init__(self, *steps):
        self._steps = steps

    def on_step_begin(self, args, state, control, **_):
        if state.global_step + 1 in self._steps:
            os.kill(os.getpid(), signal.SIGTERM)


def logged_steps(printed):
    """Return the step of each plain log line."""
    return [int(step) for step in re.findall(r"^step (\d+)/\d+ .* loss ", printed, re.MULTILINE)]


def trainer_for(recipe, folder, *flags):
    recipe = with_starting_defaults(load_recipe(recipe, [f"--output_dir={folder}", *flags]))
    return build_trainer(recipe, make_arguments(recipe))


def dev_clips(recipe):
    """Return the samples of each clip in a recipe's evaluation corpora."""
    _, corpora = load_data(load_recipe(recipe))
    return [audio.from_flac(row["audio"]["bytes"]) for corpus in corpora for row in corpus.clips]


def weights(folder):
    return load_file(folder / "model.safetensors")


def stored(path):
    return json.loads(path.read_text(encoding="utf-8"))


def logs(folder, key="loss"):
    return [entry for entry in stored(folder / "trainer_state.json")["log_history"] if key in entry]


def logged_losses(folder):
    return [entry["loss"] for entry in logs(folder)]


def every_augmentation(folder):
    """Write noises and a room, and return the flags that turn on all augmentation."""
    rng = np.random.default_rng(0)
    for name, samples in {"short": 3_000, "long": 80_000}.items():
        recording(folder / f"noise/{name}.wav", rng.normal(0, 0.1, samples))
    recording(folder / "rooms/hall.flac", rng.normal(0, 0.1, 2_000) * np.exp(-np.arange(2_000) / 200))
    sounds = [f"--noise_dir={folder}/noise", f"--reverb_dir={folder}/rooms"]
    return [
        *sounds,
        "--gain_db=6",
        "--telephone_prob=0.3",
        "--mask_time_prob=0.2",
        "--speed_perturbation",
        "0.9",
        "1",
        "1.1",
    ]


def launcher(ranks, config=None):
    """Return the command that starts run_recognition.py on so many ranks."""
    config = config or ("multi_gpu" if ranks > 1 else "one_gpu")
    flags = [f"--config_file=configs/{config}.yaml", f"--num_processes={ranks}"]
    return [sys.executable, "-m", "accelerate.commands.launch", *flags, "run_recognition.py"]


class Job:
    """A launcher and all the processes that it starts, with their output in `log`."""

    def __init__(self, command, log, environment=ON_LOOPBACK):
        self._log = log
        with log.open("w") as file:
            self.process = psutil.Popen(
                command, cwd=ROOT, env=os.environ | environment, stdout=file, stderr=subprocess.STDOUT
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.signal_all(signal.SIGKILL)
            self.process.wait()

    @property
    def printed(self):
        return self._log.read_text()

    def wait_until(self, condition):
        deadline = time.monotonic() + 300
        while not condition():
            assert self.process.poll() is None, self.printed
            assert time.monotonic() < deadline, self.printed
            time.sleep(0.001)

    def signal_all(self, signal_number):
        for process in [*self.process.children(recursive=True), self.process]:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal_number)

    def finish(self):
        assert self.process.wait(300) == 0, self.printed
