"""Train on the demo's corpora, kill the run, resume it and transcribe, each through the command line."""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import klaam_pipeline
from benchmarks.common import models

DEMO = Path(klaam_pipeline.__file__).with_name("demo")
COMMAND = [sys.executable, "-m", "klaam_pipeline"]
STEPS, SAVE_STEPS = 60, 30


def train_command(model: str, scratch: Path) -> list[str]:
    flags = {
        "recipe": DEMO / "recipe.yaml",
        "data_root": DEMO / "corpora",
        "model_name_or_path": model,
        "num_hidden_layers": 2,  # a checkpoint of all 24 would take most of the time
        "output_dir": scratch / "run",
        "cache_dir": scratch,
        "preprocessing_num_workers": 1,
        "max_steps": STEPS,
        "save_strategy": "steps",
        "save_steps": SAVE_STEPS,
        "attention_dropout": 0.1,
        "mask_time_prob": 0.05,
        "disable_tqdm": True,
    }
    return [*COMMAND, "train", *(f"--{name}={value}" for name, value in flags.items())]


def kill_after_checkpoint(command: list[str], checkpoint: Path) -> None:
    with subprocess.Popen(command) as process:
        while not checkpoint.exists():
            if process.poll() is not None:
                sys.exit(f"Training ended with {process.returncode} before its first checkpoint")
            time.sleep(0.005)
        process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="xls-r", choices=models.SHAPES, help="a shape, with random weights"
    )
    with TemporaryDirectory() as folder:
        scratch, run = Path(folder), Path(folder, "run")
        command = train_command(models.find_model(parser.parse_args().model, scratch), scratch)
        kill_after_checkpoint(command, run / f"checkpoint-{SAVE_STEPS}")
        if (run / "all_results.json").exists():
            sys.exit("The run finished before it could be killed")
        subprocess.run(command, check=True)

        results = json.loads((run / "all_results.json").read_text())
        history = json.loads((run / "trainer_state.json").read_text())["log_history"]
        losses = [entry["loss"] for entry in history if "loss" in entry]
        recording = DEMO / "corpora/subtitled/synthetic_01.mp3"
        subprocess.run([*COMMAND, "transcribe", recording, "--model", run], check=True)
    checks = {
        "the fast path ran": results["forward_path"] == "fast",
        "every step was taken once": results["train_steps"] == STEPS,
        "the loss fell": losses[-1] < losses[0],
    }
    print("Losses:", *(f"{loss:.2f}" for loss in losses))
    print("Skipped steps:", results["train_skipped_steps"])
    for claim, holds in checks.items():
        print(f"{claim}: {'yes' if holds else 'NO'}")
    sys.exit(0 if all(checks.values()) else 1)


if __name__ == "__main__":
    main()
