"""The time to plan an epoch and walk its batches, beside one argsort of the lengths."""

import argparse
import time
from functools import partial

from benchmarks.common.corpora import draw_lengths
from benchmarks.common.turns import mebibytes, ratios, spread, take_turns
from klaam_pipeline import BucketBatchSampler, terminal
from klaam_pipeline.sampling.bucketing import Lengths
from klaam_pipeline.sampling.schedule import Batching, Schedule

BATCH_SECONDS = 200


def argsort(lengths: Lengths) -> int:
    return len(lengths.argsort())


def schedule(lengths: Lengths) -> int:
    return sum(len(batch.rows) for batch in Schedule([lengths], None, Batching(BATCH_SECONDS)))


def sampler(lengths: Lengths) -> int:
    return sum(map(len, BucketBatchSampler(lengths, BATCH_SECONDS)))


CONTENDERS = {"argsort": argsort, "train's schedule": schedule, "BucketBatchSampler": sampler}


def measure(name: str, clips: int) -> tuple[float, float]:
    lengths = draw_lengths(clips)
    started = time.monotonic()
    assert CONTENDERS[name](lengths) == clips
    return time.monotonic() - started, mebibytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clips", type=int, default=10_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    results = take_turns({name: partial(measure, name, given.clips) for name in CONTENDERS}, given.rounds)
    times = {name: [seconds for seconds, _ in own] for name, own in results.items()}
    rows = [
        (
            name,
            spread(times[name]),
            ratios(times[name], times["argsort"]),
            f"{max(peak for _, peak in own):.0f}",
        )
        for name, own in results.items()
    ]
    print(terminal.table(["", "seconds", "this / argsort", "peak MiB"], rows))


if __name__ == "__main__":
    main()
