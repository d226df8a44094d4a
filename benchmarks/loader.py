"""Measure one loader worker on a million rows: its speed beside lhotse's, and its memory over an epoch."""

import argparse
import multiprocessing
import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from benchmarks.common import corpora
from benchmarks.common.models import find_model
from benchmarks.common.ours import make_trainer
from benchmarks.common.turns import isolated, mebibytes, ratios, spread, take_turns
from klaam_pipeline.audio import SAMPLE_RATE
from klaam_pipeline.prepare import prepared_folder

SHARD_CLIPS = 2000
WARM_BATCHES = 3
SHORT_SECONDS = 0.4  # so that an epoch of a million rows takes minutes


@dataclass(frozen=True, kw_only=True)
class MemoryReading:
    """The memory in use after so many rows were loaded."""

    rows: int
    main_mebibytes: float
    worker_mebibytes: float


def our_loader(model: str, corpus: Path) -> DataLoader[Any]:
    flags = [f"--model_name_or_path={model}", f"--dataset_name={corpus}", "--num_train_epochs=1"]
    flags += ["--mask_time_prob=0", "--dataloader_num_workers=1"]
    return make_trainer(corpus.parent, flags).get_train_dataloader()


def audio_per_second(batch_seconds: Iterable[float], batches: int) -> float:
    """Return the seconds of audio loaded each second. `batch_seconds` yields as each batch arrives."""
    arrival_times = []
    audio_seconds = []
    for seconds in islice(batch_seconds, WARM_BATCHES, WARM_BATCHES + batches):
        arrival_times.append(time.monotonic())
        audio_seconds.append(seconds)
    # The clock starts when the first batch has arrived, so its audio does not count.
    return sum(audio_seconds[1:]) / (arrival_times[-1] - arrival_times[0])


def time_ours(model: str, corpus: Path, batches: int) -> float:
    """Return our loader's seconds of audio for each second."""
    batch_seconds = (batch["contents"].seconds.sum() for batch in our_loader(model, corpus))
    return audio_per_second(batch_seconds, batches)


def time_lhotse(corpus: Path, batches: int) -> float:
    """Return the same for lhotse.

    It reads the same FLAC bytes from memory, and neither normalises audio nor encodes text.
    """
    from lhotse import CutSet, Recording, SupervisionSegment
    from lhotse.dataset import AudioSamples, DynamicBucketingSampler, K2SpeechRecognitionDataset

    cuts = []
    for clip in prepared_folder.load(corpus.with_name("once"))["train"]:
        cut = Recording.from_bytes(clip["audio"]["bytes"], clip["id"]).to_cut()
        cut.supervisions = [SupervisionSegment(cut.id, cut.recording_id, 0, cut.duration, text=clip["text"])]
        cuts.append(cut)
    sampler = DynamicBucketingSampler(CutSet.from_cuts(cuts).repeat(), max_duration=200, num_buckets=30)
    dataset = K2SpeechRecognitionDataset(input_strategy=AudioSamples())
    loader = DataLoader(dataset, sampler=sampler, batch_size=None, num_workers=1)
    batch_seconds = (int(batch["supervisions"]["num_samples"].sum()) / SAMPLE_RATE for batch in loader)
    return audio_per_second(batch_seconds, batches)


def watch_epoch(model: str, corpus: Path) -> list[MemoryReading]:
    """Load one epoch, and return the memory in use after each batch."""
    loader = our_loader(model, corpus)
    rows = 0
    readings = []
    for batch in islice(loader, len(loader)):
        rows += len(batch["contents"].rows)
        (worker,) = multiprocessing.active_children()
        reading = MemoryReading(
            rows=rows,
            main_mebibytes=mebibytes("RssAnon"),
            worker_mebibytes=mebibytes("RssAnon", str(worker.pid)),
        )
        readings.append(reading)
    return readings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clips", type=int, default=1_000_000)
    parser.add_argument("--batches", type=int, default=200, help="timed in each round")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    shard_clips = min(SHARD_CLIPS, args.clips)
    copies = args.clips // shard_clips
    with TemporaryDirectory() as scratch:
        model = find_model("tiny", Path(scratch))
        corpus = corpora.write_prepared(Path(scratch, "real"), corpora.draw_lengths(shard_clips), copies)
        contenders = {
            "ours": partial(time_ours, model, corpus, args.batches),
            "lhotse": partial(time_lhotse, corpus, args.batches),
        }
        speeds = take_turns(contenders, args.rounds)
        for name, round_speeds in speeds.items():
            print(f"{name}: {spread(round_speeds, 0)} audio s/s")
        print(f"ours / lhotse: {ratios(speeds['ours'], speeds['lhotse'])}")
        short_lengths = np.full(shard_clips, SHORT_SECONDS)
        short_corpus = corpora.write_prepared(Path(scratch, "short"), short_lengths, copies)
        readings = isolated(partial(watch_epoch, model, short_corpus))
    for tenths in (1, 5, 10):
        reading = readings[(len(readings) - 1) * tenths // 10]
        print(
            f"After {reading.rows:,} rows: {reading.main_mebibytes:,.0f} MiB in the main process, "
            f"{reading.worker_mebibytes:,.0f} MiB in the worker"
        )


if __name__ == "__main__":
    main()
