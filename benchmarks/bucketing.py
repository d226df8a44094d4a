"""Measure BucketBatchSampler on real clip lengths.

Usage: python -m benchmarks.bucketing FOLDER, where FOLDER holds .txt files of one length a line.
"""

import argparse
from itertools import product
from pathlib import Path

import numpy as np

from klaam_pipeline.sampling.bucketing import BucketBatchSampler, Lengths

BATCH_SECONDS = 200
WORLD_SIZE = 8
SEEDS = 20
EPOCHS = 5
EPOCH_PARTS = 20


def read_lengths(folder: Path) -> Lengths:
    """Return the lengths from 0.5 to 30 s in a folder's .txt files."""
    lengths = np.concatenate([np.loadtxt(file) for file in sorted(folder.glob("*.txt"))])
    return lengths[(lengths >= 0.5) & (lengths <= 30)]


def measure(lengths: Lengths, seed: int, epoch: int) -> dict[str, float]:
    sampler = BucketBatchSampler(lengths, BATCH_SECONDS, seed=seed, world_size=WORLD_SIZE)
    sampler.set_epoch(epoch)
    return describe_batches([lengths[rows] for rows in sampler])


def describe_batches(batches: list[Lengths]) -> dict[str, float]:
    """Return five fractions that describe one epoch's batches.

    padding: Of the padded audio, the part that is padding.
    fill: The mean real audio in a batch, over the largest padded batch.
    drift: How far the mean clip length in the worst part of the epoch is from the overall mean.
    waiting: How far the ranks' batches fall short of the largest batch of their step.
    peak: The largest padded batch, over the budget.
    """
    real_seconds = np.array([batch.sum() for batch in batches])
    padded_seconds = np.array([batch.max() * len(batch) for batch in batches])
    clip_counts = np.array([len(batch) for batch in batches])
    parts = np.array_split(np.arange(len(batches)), EPOCH_PARTS)
    mean_lengths = np.array([real_seconds[part].sum() / clip_counts[part].sum() for part in parts])
    padded_by_step = padded_seconds[: len(batches) // WORLD_SIZE * WORLD_SIZE].reshape(-1, WORLD_SIZE)
    return {
        "padding": 1 - real_seconds.sum() / padded_seconds.sum(),
        "fill": real_seconds.mean() / padded_seconds.max(),
        "drift": np.abs(mean_lengths / (real_seconds.sum() / clip_counts.sum()) - 1).max(),
        "waiting": 1 - padded_by_step.mean(axis=1).sum() / padded_by_step.max(axis=1).sum(),
        "peak": padded_seconds.max() / BATCH_SECONDS,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    lengths = read_lengths(parser.parse_args().folder)
    runs = [measure(lengths, seed, epoch) for seed, epoch in product(range(SEEDS), range(EPOCHS))]
    print(f"{len(lengths):,} clips, {lengths.sum() / 3600:.1f} h; median and range of {len(runs)} epochs")
    for name in runs[0]:
        lowest, median, highest = np.percentile([run[name] for run in runs], [0, 50, 100])
        print(f"{name:8} {median:7.2%}  ({lowest:.2%} to {highest:.2%})")


if __name__ == "__main__":
    main()
