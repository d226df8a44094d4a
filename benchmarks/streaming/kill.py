"""Kill the trainer and the server at random moments, and compare the weights with an undisturbed run's."""

import argparse
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.common import corpora
from benchmarks.common.models import find_model
from benchmarks.streaming.server import Server, repeat_shard, write_shard

# The cache holds a third of the corpus, so that the run fetches until its end.
FLAGS = "--dataset_name=them/clips --streaming --stream_cache_gb=0.1 --batch_seconds=20 --disable_tqdm"
SAVING = "--save_strategy=steps --save_steps=25 --dataloader_num_workers=1 --speed_perturbation 0.9 1.1"
OUTAGE_SECONDS = {"the server, briefly": 2, "the server, for good": 120}


def train_command(model: str, run: Path, steps: int) -> list[str]:
    flags = [f"--model_name_or_path={model}", f"--output_dir={run}", f"--cache_dir={run}-cache"]
    command = [sys.executable, "-m", "klaam_pipeline", "train", f"--max_steps={steps}"]
    return [*command, *flags, *FLAGS.split(), *SAVING.split()]


def disturb(command: list[str], run: Path, server: Server, victim: str, delay: float) -> int:
    """Train, kill something `delay` seconds after the run has begun, and return the exit code."""
    launched = time.time()
    plan = run / "plan.json"
    with subprocess.Popen(command) as trainer:
        while trainer.poll() is None and not (plan.exists() and plan.stat().st_mtime > launched):
            time.sleep(0.05)
        with suppress(subprocess.TimeoutExpired):
            return trainer.wait(delay)
        if victim in OUTAGE_SECONDS:
            server.kill()
            with suppress(subprocess.TimeoutExpired):
                trainer.wait(OUTAGE_SECONDS[victim])
            server.start()
            with suppress(subprocess.TimeoutExpired):
                trainer.wait(5 + delay)
        trainer.kill()
    return trainer.returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng = np.random.default_rng(args.seed)
    with TemporaryDirectory() as folder:
        scratch = Path(folder)
        model = find_model("tiny", scratch)
        shard = write_shard(scratch, corpora.draw_lengths(300))
        calm, disturbed = scratch / "calm", scratch / "disturbed"
        events: Counter[tuple[str, int]] = Counter()
        with Server({"them/clips": repeat_shard(shard, 8)}, scratch / "home") as server:
            subprocess.run(train_command(model, calm, args.steps), check=True)
            command = train_command(model, disturbed, args.steps)
            for victim in rng.permutation(["the trainer"] * 4 + [*OUTAGE_SECONDS] * 2).tolist():
                if not (disturbed / "all_results.json").exists():
                    events[victim, disturb(command, disturbed, server, victim, rng.uniform(0, 4))] += 1
            subprocess.run(command, check=True)
        weights = [(run / "model.safetensors").read_bytes() for run in (calm, disturbed)]
    for (victim, code), count in events.items():
        print(f"Killed {victim}: {count} time(s) in a run that ended with {code}")
    print("The weights are the same" if weights[0] == weights[1] else "THE WEIGHTS DIFFER")
    sys.exit(weights[0] != weights[1])


if __name__ == "__main__":
    main()
