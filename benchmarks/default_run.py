"""Run the default command on the demo's corpus, with a w2v-BERT of random weights and few steps."""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.common import models
from benchmarks.kill_and_resume import DEMO

LAUNCH = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes=1", "-m", "klaam_pipeline"]
STEPS = 60


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="w2v-bert", choices=["w2v-bert", "tiny-w2v-bert"])
    with TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        flags = {
            "dataset_name": DEMO / "corpora/programmes",
            "output_dir": run,
            "model_name_or_path": models.find_model(parser.parse_args().model, Path(scratch)),
            "init_head": "random",  # as w2v-BERT 2.0 has none
            "cache_dir": scratch,
            "max_steps": STEPS,
            "logging_steps": 5,
        }
        subprocess.run(
            [*LAUNCH, "train", *(f"--{name}={value}" for name, value in flags.items())], check=True
        )
        results = json.loads((run / "all_results.json").read_text())
        stages = json.loads((run / "plan.json").read_text())["method"]["stages"]
        history = json.loads((run / "trainer_state.json").read_text())["log_history"]
    losses = [entry["loss"] for entry in history if "loss" in entry]
    checks = {
        "the adapter learnt on cached layers": "on cached layers" in stages[0],
        "the layers were fine-tuned": "fine-tune" in stages[-1],
        "the fast path ran": results["forward_path"] == "fast",
        "the loss fell": losses[-1] < losses[0],
        "dev was scored": "eval_wer" in results,
    }
    for claim, holds in checks.items():
        print(f"{claim}: {'yes' if holds else 'NO'}")
    sys.exit(0 if all(checks.values()) else 1)


if __name__ == "__main__":
    main()
