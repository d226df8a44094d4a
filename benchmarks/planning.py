"""Time planning an epoch and iterating over its batches, beside one argsort of the lengths."""

import argparse
import time
from functools import partial

from benchmarks.common.corpora import draw_lengths
from benchmarks.common.turns import mebibytes, ratios, spread, take_turns
from klaam_pipeline import BucketBatchSampler, terminal
from klaam_pipeline.sampling.bucketing import Lengths
from klaam_pipeline.sampling.schedule import Batching, Schedule

BATCH_SECONDS = 200


def run_argsort(lengths: Lengths) -> int:
    return len(lengths.argsort())


def run_schedule(lengths: Lengths) -> int:
    schedule = Schedule([lengths], shares=None, batching=Batching(BATCH_SECONDS))
    return sum(len(batch.rows) for batch in schedule)


def run_sampler(lengths: Lengths) -> int:
    return sum(map(len, BucketBatchSampler(lengths, BATCH_SECONDS)))


# Each returns the number of clips that it went through.
CONTENDERS = {"argsort": run_argsort, "train's schedule": run_schedule, "BucketBatchSampler": run_sampler}


def measure(name: str, clips: int) -> tuple[float, float]:
    """Return the seconds that a contender takes, and the process's peak memory in MiB."""
    lengths = draw_lengths(clips)
    started = time.monotonic()
    clips_seen = CONTENDERS[name](lengths)
    seconds = time.monotonic() - started
    assert clips_seen == clips
    return seconds, mebibytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clips", type=int, default=10_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    contenders = {name: partial(measure, name, arguments.clips) for name in CONTENDERS}
    results = take_turns(contenders, arguments.rounds)
    argsort_times = [seconds for seconds, _ in results["argsort"]]
    rows = []
    for name, rounds in results.items():
        times, peaks = zip(*rounds, strict=True)
        rows.append((name, spread(times), ratios(times, argsort_times), f"{max(peaks):.0f}"))
    print(terminal.table(["", "seconds", "this / argsort", "peak MiB"], rows))


if __name__ == "__main__":
    main()
