"""Cross-validate a dialect classifier by recording, on a corpus that is too small to have a test set."""

import argparse
import hashlib
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml

import klaam_pipeline as kp
from klaam_pipeline.scoring.accuracy import LabelScores
from klaam_pipeline.scoring.utterances import Utterance
from klaam_pipeline.training.tasks.classification import ClassificationResult

STEPS = 300
# Only the head is trained. The last step's evaluation reads the cached frames, as training does.
SETTINGS = {
    "task": "classification",
    "cache_frozen_layers": True,
    "dtype": "auto",
    "batch_seconds": 160,
    "learning_rate": 1e-3,
    "max_steps": STEPS,
    "eval_strategy": "steps",
    "eval_steps": STEPS,
    "do_eval": False,
    "save_strategy": "no",
}


def split_recordings(recordings: list[str], folds: int) -> list[list[str]]:
    """Deal the recordings out in the order of their hashes."""
    shuffled = sorted(set(recordings), key=lambda name: hashlib.sha256(name.encode()).digest())
    return [shuffled[fold::folds] for fold in range(folds)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--model", default="openai/whisper-large-v3-turbo")
    parser.add_argument("--layers", type=int, default=32, help="the frozen layers below the head")
    parser.add_argument("--folds", type=int, default=5)
    parser.add_argument("--cache_dir", type=Path, required=True)
    parser.add_argument("--set", type=yaml.safe_load, default={}, help="other recipe keys, as {key: value}")
    arguments = parser.parse_args()
    recordings = kp.build_dataset(arguments.corpus, cache_dir=arguments.cache_dir)["train"]["recording"][:]
    # Each fold is a corpus, so that its cached frames serve every run.
    folds = [
        {"name": f"fold{number}", "path": arguments.corpus, "where": {"recording": names}}
        for number, names in enumerate(split_recordings(recordings, arguments.folds))
    ]
    layers = {"num_hidden_layers": arguments.layers, "freeze_layers": arguments.layers}
    predictions: list[Utterance] = []
    for held_out in folds:
        with TemporaryDirectory() as output_dir:
            run = kp.train(
                SETTINGS | layers | arguments.set,
                train=[fold for fold in folds if fold is not held_out],
                eval=[held_out],
                model=arguments.model,
                cache_dir=arguments.cache_dir,
                output_dir=output_dir,
            )
        assert run.finished, "the run was stopped"
        assert isinstance(run.latest_validation, ClassificationResult)
        predictions += [replace(clip, corpus="") for clip in run.latest_validation.predictions]
    print(LabelScores.describe(LabelScores(predictions).results()))


if __name__ == "__main__":
    main()
