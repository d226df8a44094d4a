"""The wait for a streamed run's first step, its memory, and the disk and the bytes that an epoch takes."""

import argparse
import multiprocessing
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from multiprocessing.synchronize import Barrier
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from benchmarks.bucketing import WORLD_SIZE, read_lengths
from benchmarks.common.turns import isolated, mebibytes
from benchmarks.streaming.server import SHARD_CLIPS, Server, repeat_shard, write_shard
from klaam_pipeline.sampling.schedule import Bookmark


@dataclass(frozen=True, kw_only=True)
class FirstStep:
    ended_at: float  # on the monotonic clock, which processes share
    own_mebibytes: float  # when training begins
    resident_mebibytes: float  # then, with the mapped files that ranks share and the system can drop
    step_mebibytes: float  # after the step, while blocks are being fetched
    late_step: int
    late_bookmark: Bookmark


def make_streaming_trainer(model: str, repo_id: str, cache: Path, *flags: str) -> Any:
    from benchmarks.common.ours import make_trainer

    cache.mkdir(exist_ok=True)
    usual = [f"--model_name_or_path={model}", f"--dataset_name={repo_id}", "--num_train_epochs=1"]
    return make_trainer(cache, [*usual, "--streaming", *flags])


def take_step(model: str, repo_id: str, cache: Path, step: int, bookmark: Bookmark | None) -> FirstStep:
    """Take one step, from the place in the schedule that a checkpoint would hold."""
    from transformers import TrainerCallback

    readings = []

    class Stop(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            readings.extend([mebibytes("RssAnon"), mebibytes("VmRSS")])

        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            readings.extend([time.monotonic(), mebibytes("RssAnon")])
            control.should_training_stop = True

    trainer = make_streaming_trainer(model, repo_id, cache)
    trainer._record = replace(trainer._record, step=step, bookmark=bookmark)
    trainer.add_callback(Stop())
    trainer.fit()
    late = next(islice(trainer._schedule, len(trainer._schedule) * 9 // 10, None))
    own, resident, ended_at, after_step = readings
    return FirstStep(
        ended_at=ended_at,
        own_mebibytes=own,
        resident_mebibytes=resident,
        step_mebibytes=after_step,
        late_step=late.number,
        late_bookmark=late.bookmark,
    )


def time_starts(model: str, repo_id: str, cache: Path) -> list[FirstStep]:
    """Start with an empty cache. Then resume early and late, each time with no audio in the cache."""
    steps: list[FirstStep] = []
    for name in ("start", "resume at the beginning", "resume at nine tenths"):
        place = (steps[0].late_step, steps[0].late_bookmark) if len(steps) == 2 else (0, None)
        started = time.monotonic()
        steps.append(step := isolated(partial(take_step, model, repo_id, cache, *place)))
        print(
            f"  {name}: {step.ended_at - started:.1f} s; {step.own_mebibytes:,.0f} MiB before the step "
            f"({step.resident_mebibytes:,.0f} with mapped files), and {step.step_mebibytes:,.0f} after it",
            flush=True,
        )
        shutil.rmtree(cache / "klaam_pipeline/streamed-blocks")
    return steps


def load_epoch(model: str, repo_id: str, cache: Path, cache_gb: float) -> int:
    """Load an epoch on eight ranks that wait for each other at every step. Return the cache's peak size."""
    trainer = make_streaming_trainer(model, repo_id, cache, f"--stream_cache_gb={cache_gb}")
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(WORLD_SIZE)
    ranks = [context.Process(target=_load_share, args=(trainer, rank, barrier)) for rank in range(WORLD_SIZE)]
    for rank in ranks:
        rank.start()
    peak = 0
    while any(rank.is_alive() for rank in ranks):
        peak = max(peak, _count_bytes(cache))
        time.sleep(0.1)
    assert not any(rank.exitcode for rank in ranks), "a rank failed"
    return peak


def _load_share(trainer: Any, rank: int, barrier: Barrier) -> None:
    from klaam_pipeline.training.loader.batches import RankShare

    share = RankShare(trainer._schedule, rank, WORLD_SIZE, stores=trainer.train_dataset.stores)
    for step, planned in enumerate(share):
        trainer.train_dataset[planned]
        if step < len(share):  # only some ranks have a last batch
            barrier.wait(timeout=600)


def _count_bytes(folder: Path) -> int:
    total = 0
    for file in folder.rglob("*"):
        with suppress(FileNotFoundError):
            total += file.stat().st_size
    return total


def main() -> None:
    from benchmarks.common.models import find_model

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds .txt files of one length a line")
    parser.add_argument(
        "--hours", type=float, nargs="*", default=[100, 1000], help="of the corpora to start on"
    )
    parser.add_argument("--epoch_hours", type=float, default=1000, help="of the corpus to load whole, or 0")
    parser.add_argument("--cache_gb", type=float, default=10, help="for that epoch")
    args = parser.parse_args()
    lengths = np.random.default_rng(0).choice(read_lengths(args.folder), SHARD_CLIPS)
    copies = {hours: round(hours * 3600 / lengths.sum()) for hours in [*args.hours, args.epoch_hours]}
    with TemporaryDirectory() as folder:
        scratch = Path(folder)
        model = find_model("tiny", scratch)
        shard = write_shard(scratch, lengths)
        datasets = {f"them/shards{count}": repeat_shard(shard, count) for count in copies.values()}
        with Server(datasets, scratch / "home") as server:
            memory = []
            for hours in args.hours:
                print(f"{hours:g} hours, in {copies[hours]} shards")
                steps = time_starts(model, f"them/shards{copies[hours]}", scratch / str(hours))
                memory.append(np.array([(step.own_mebibytes, step.resident_mebibytes) for step in steps]))
            if len(memory) == 2:
                clips = (copies[args.hours[1]] - copies[args.hours[0]]) * SHARD_CLIPS
                own, resident = (memory[1] - memory[0]).max(axis=0) * 2**20 / clips
                print(f"Memory grows by at most {own:.0f} bytes a clip, or {resident:.0f} with mapped files")
            if count := copies[args.epoch_hours]:
                before = server.bytes_sent.value
                peak = isolated(
                    partial(load_epoch, model, f"them/shards{count}", scratch / "epoch", args.cache_gb)
                )
                size = count * shard.stat().st_size
                fetched = (server.bytes_sent.value - before) / size
                print(f"An epoch of {size / 1e9:.1f} GB fetched {fetched:.3f} times that")
                print(f"The cache held at most {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
