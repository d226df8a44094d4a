"""The waits before any work: --help, and the way to step 1 on a prepared corpus of MGB-2's size."""

import argparse
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from benchmarks.common import corpora
from benchmarks.common.turns import isolated, mebibytes, spread

SHARD_CLIPS = 1500


def time_help() -> float:
    started = time.monotonic()
    subprocess.run([sys.executable, "-m", "klaam_pipeline", "--help"], check=True, capture_output=True)
    return time.monotonic() - started


def take_first_step(model: str, corpus: Path) -> tuple[float, float, float]:
    """When the model was loaded and when step 1 ended, on the monotonic clock, and the MiB in use."""
    from transformers import TrainerCallback

    from benchmarks.common.ours import make_trainer
    from klaam_pipeline.training.tasks import recognition

    loaded, load_checkpoint = [], recognition.load_checkpoint

    def load_and_note(settings: Any) -> Any:
        checkpoint = load_checkpoint(settings)
        loaded.append(time.monotonic())
        return checkpoint

    class Stop(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            control.should_training_stop = True

    recognition.load_checkpoint = load_and_note
    trainer = make_trainer(corpus.parent, [f"--model_name_or_path={model}", f"--dataset_name={corpus}"])
    trainer.add_callback(Stop())
    trainer.fit()
    return loaded[0], time.monotonic(), mebibytes("RssAnon")


def main() -> None:
    from benchmarks.common.models import find_model

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clips", type=int, default=375_000)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    print(f"--help: {spread(time_help() for _ in range(5 * given.rounds))} s")
    shard, runs = min(SHARD_CLIPS, given.clips), []
    with TemporaryDirectory() as scratch:
        corpus = corpora.write_prepared(Path(scratch), np.linspace(3, 20, shard), given.clips // shard)
        model = find_model("tiny", Path(scratch))
        for _ in range(given.rounds):
            runs.append((time.monotonic(), *isolated(partial(take_first_step, model, corpus))))
    print(f"From the model being loaded to step 1: {spread((run[2] - run[1] for run in runs), 1)} s")
    print(f"From the process starting to step 1: {spread((run[2] - run[0] for run in runs), 1)} s")
    print(f"Memory then, without mapped files: {max(run[3] for run in runs):,.0f} MiB")


if __name__ == "__main__":
    main()
