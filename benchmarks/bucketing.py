"""Measure BucketBatchSampler on real clip lengths.

Usage: python -m benchmarks.bucketing FOLDER, where FOLDER holds .txt files of one length a line.
"""

import argparse
from pathlib import Path

import numpy as np

from klaam_pipeline.sampling.bucketing import BucketBatchSampler, Lengths

BATCH_SECONDS = 200
WORLD_SIZE = 8


def read_lengths(folder: Path) -> Lengths:
    lengths = np.concatenate([np.loadtxt(file) for file in sorted(folder.glob("*.txt"))])
    return lengths[(lengths >= 0.5) & (lengths <= 30)]


def measure(lengths: Lengths, seed: int, epoch: int) -> dict[str, float]:
    sampler = BucketBatchSampler(lengths, BATCH_SECONDS, seed=seed, world_size=WORLD_SIZE)
    sampler.set_epoch(epoch)
    batches = [lengths[rows] for rows in sampler]
    real = np.array([batch.sum() for batch in batches])
    padded = np.array([batch.max() * len(batch) for batch in batches])
    stretches = np.array_split(np.arange(len(batches)), 20)
    means = np.array([np.concatenate([batches[n] for n in stretch]).mean() for stretch in stretches])
    steps = padded.reshape(-1, WORLD_SIZE)
    return {
        "padding": 1 - real.sum() / padded.sum(),
        "fill": real.mean() / padded.max(),
        "drift": np.abs(means / lengths.mean() - 1).max(),
        "waiting": 1 - steps.mean(axis=1).sum() / steps.max(axis=1).sum(),
        "peak": padded.max() / BATCH_SECONDS,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    lengths = read_lengths(parser.parse_args().folder)
    runs = [measure(lengths, seed, epoch) for seed in range(20) for epoch in range(5)]
    print(f"{len(lengths):,} clips, {lengths.sum() / 3600:.1f} h; median and range of {len(runs)} epochs")
    for name in runs[0]:
        low, middle, high = np.percentile([run[name] for run in runs], [0, 50, 100])
        print(f"{name:8} {middle:7.2%}  ({low:.2%} to {high:.2%})")


if __name__ == "__main__":
    main()
