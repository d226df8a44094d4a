"""Seconds of audio trained per second, beside the stock recipe. Other flags go to our training.

On a GPU it uses XLS-R 300M's shape, or `--model w2v-bert`, in bf16, and downloads nothing. On a CPU it uses
base-960h, in fp32 or with `--dtype bfloat16`, which also times our own fp32.
"""

import argparse
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import torch

from benchmarks.common import corpora, models, steps, stock
from benchmarks.common.turns import isolated, ratios, spread
from klaam_pipeline import BucketBatchSampler, terminal

ON_GPU = {
    "model": "xls-r",
    "dtype": "bfloat16",
    "batch_seconds": 200,
    "clips": 4000,
    "warm_steps": 10,
    "steps": 40,
    "rounds": 2,
}
ON_CPU = ON_GPU | {
    "model": "facebook/wav2vec2-base-960h",
    "dtype": "float32",
    "batch_seconds": 40,
    "warm_steps": 2,  # the heap still grows in the second, once the optimiser has its state
    "steps": 3,
    "rounds": 3,
}

Contender = Callable[[steps.Round], steps.Timing]


def make_peers(round: steps.Round, our_peak: float) -> dict[str, Contender]:
    lengths = round.lengths
    clips = isolated(partial(steps.largest_fixed_batch, round, our_peak))
    our_steps = len(BucketBatchSampler(lengths, round.batch_seconds))

    def accumulation(batches: float) -> int:
        return max(int(batches / our_steps + 0.5), 1)

    plans = {
        f"baseline: {clips} clips, grouped": stock.grouped_batches(
            lengths, clips, accumulation(len(lengths) / clips)
        ),
        f"klaam: {clips} clips, random": stock.random_batches(lengths, clips),
    }
    if find_spec("lhotse"):
        plans["lhotse's buckets"] = stock.lhotse_batches(lengths, round.batch_seconds)
    else:
        print("lhotse is left out, since it is not installed", file=sys.stderr)
    return {
        name: partial(steps.time_stock, epoch=plan, accumulation=accumulation(len(plan)))
        for name, plan in plans.items()
    }


def measure(
    first: steps.Round, arguments: argparse.Namespace, flags: list[str]
) -> dict[str, list[steps.Timing]]:
    """Time each contender in each round. `ready_at` becomes the seconds since the process was started."""
    timings = defaultdict(list)

    def run(name: str, contender: Contender, round: steps.Round) -> None:
        started = time.monotonic()
        timing = isolated(partial(contender, round))
        timings[name].append(replace(timing, ready_at=timing.ready_at - started))
        print(f"{name}: {timing.audio_seconds / timing.seconds:,.2f} audio s/s", file=sys.stderr)

    peers: dict[str, Contender] = {}
    for number in range(arguments.rounds):
        round = replace(first, offset=(number + 0.5) / arguments.rounds)
        run("ours", partial(steps.time_ours, flags=flags, profile=arguments.profile and not number), round)
        if arguments.no_peers:
            continue
        if round.dtype != "float32" and not torch.cuda.is_available():
            run("in float32, ours", partial(steps.time_ours, flags=flags), replace(round, dtype="float32"))
        peers = peers or make_peers(round, timings["ours"][0].peak_mebibytes)
        for name, peer in peers.items():
            run(name, peer, round)
    return timings


def describe(timings: dict[str, list[steps.Timing]], timed_steps: int, peak_flops: float) -> str:
    speeds = {
        name: [timing.audio_seconds / timing.seconds for timing in rounds] for name, rounds in timings.items()
    }
    rows = [
        (
            name,
            spread(speeds[name]),
            ratios(speeds["ours"], speeds[name]),
            spread((100 * timing.flops / timing.seconds / peak_flops for timing in rounds), 0),
            f"{fmean(timing.audio_seconds for timing in rounds) / timed_steps:.0f}",
            f"{max(timing.peak_mebibytes for timing in rounds) / 1024:.1f}",
            f"{rounds[0].ready_at:.0f}",
            f"{rounds[0].warm_up_seconds:.0f}",
        )
        for name, rounds in timings.items()
    ]
    columns = ["audio s/s", "ours / this", "% of matrix rate", "audio s/step", "GiB", "start s", "warm-up s"]
    return terminal.table(["", *columns], rows)


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    for name, default in (ON_GPU if on_gpu else ON_CPU).items():
        shapes = f"; a checkpoint, or one of {', '.join(models.SHAPES)}" if name == "model" else ""
        parser.add_argument(
            f"--{name}", type=type(default), default=default, help=f"default: {default}{shapes}"
        )
    parser.add_argument("--profile", action="store_true", help="show where the time of our steps goes")
    parser.add_argument("--no_peers", action="store_true", help="time ours alone")
    arguments, flags = parser.parse_known_args()
    with TemporaryDirectory() as scratch:
        lengths = corpora.draw_lengths(arguments.clips)
        corpus = corpora.write_prepared(Path(scratch), lengths)
        model = models.find_model(arguments.model, Path(scratch))
        peak_flops = models.matrix_flops_per_second(getattr(torch, arguments.dtype))
        first = steps.Round(
            model,
            corpus,
            lengths,
            arguments.dtype,
            arguments.batch_seconds,
            arguments.warm_steps,
            arguments.steps,
            0,
        )
        timings = measure(first, arguments, flags)
    device = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} CPU threads"
    print(
        arguments.model,
        arguments.dtype,
        *flags,
        f"on {device}, whose matrix rate is {peak_flops / 1e9:,.0f} GFLOP/s",
    )
    print(describe(timings, arguments.steps, peak_flops))


if __name__ == "__main__":
    main()
