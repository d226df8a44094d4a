"""One loader worker on a million rows: its speed beside lhotse's, and its memory over an epoch."""

import argparse
import multiprocessing
import time
from collections.abc import Iterable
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
from klaam_pipeline.clips import prepared_folder

SHARD_CLIPS = 2000
WARM_BATCHES = 3
SHORT_SECONDS = 0.4  # so that an epoch of a million rows takes minutes


def our_loader(model: str, corpus: Path) -> DataLoader[Any]:
    flags = [f"--model_name_or_path={model}", f"--dataset_name={corpus}", "--num_train_epochs=1"]
    flags += ["--mask_time_prob=0", "--dataloader_num_workers=1"]
    return make_trainer(corpus.parent, flags).get_train_dataloader()


def audio_per_second(batch_seconds: Iterable[float], batches: int) -> float:
    timed = [
        (time.monotonic(), seconds) for seconds in islice(batch_seconds, WARM_BATCHES, WARM_BATCHES + batches)
    ]
    return sum(seconds for _, seconds in timed[1:]) / (timed[-1][0] - timed[0][0])


def time_ours(model: str, corpus: Path, batches: int) -> float:
    return audio_per_second((batch["contents"].seconds.sum() for batch in our_loader(model, corpus)), batches)


def time_lhotse(corpus: Path, batches: int) -> float:
    """It reads the same FLAC bytes from memory, and neither normalises audio nor encodes text."""
    from lhotse import CutSet, Recording, SupervisionSegment
    from lhotse.dataset import AudioSamples, DynamicBucketingSampler, K2SpeechRecognitionDataset

    cuts = []
    for clip in prepared_folder.load(corpus.with_name("once"))["train"]:
        cuts.append(cut := Recording.from_bytes(clip["audio"]["bytes"], clip["id"]).to_cut())
        cut.supervisions = [SupervisionSegment(cut.id, cut.recording_id, 0, cut.duration, text=clip["text"])]
    sampler = DynamicBucketingSampler(CutSet.from_cuts(cuts).repeat(), max_duration=200, num_buckets=30)
    dataset = K2SpeechRecognitionDataset(input_strategy=AudioSamples())
    loader = DataLoader(dataset, sampler=sampler, batch_size=None, num_workers=1)
    return audio_per_second(
        (int(b["supervisions"]["num_samples"].sum()) / SAMPLE_RATE for b in loader), batches
    )


def watch_epoch(model: str, corpus: Path) -> list[tuple[int, float, float]]:
    """Rows so far, and the MiB of the main process and of the worker, after each batch."""
    loader, rows, seen = our_loader(model, corpus), 0, []
    for batch in islice(loader, len(loader)):
        rows += len(batch["contents"].rows)
        (worker,) = multiprocessing.active_children()
        seen.append((rows, mebibytes("RssAnon"), mebibytes("RssAnon", str(worker.pid))))
    return seen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clips", type=int, default=1_000_000)
    parser.add_argument("--batches", type=int, default=200, help="timed in each round")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    shard = min(SHARD_CLIPS, given.clips)
    with TemporaryDirectory() as scratch:
        model = find_model("tiny", Path(scratch))
        corpus = corpora.write_prepared(
            Path(scratch, "real"), corpora.draw_lengths(shard), given.clips // shard
        )
        contenders = {
            "ours": partial(time_ours, model, corpus, given.batches),
            "lhotse": partial(time_lhotse, corpus, given.batches),
        }
        speeds = take_turns(contenders, given.rounds)
        for name, own in speeds.items():
            print(f"{name}: {spread(own, 0)} audio s/s")
        print(f"ours / lhotse: {ratios(*speeds.values())}")
        short = corpora.write_prepared(
            Path(scratch, "short"), np.full(shard, SHORT_SECONDS), given.clips // shard
        )
        seen = isolated(partial(watch_epoch, model, short))
    for rows, parent, worker in (seen[(len(seen) - 1) * tenths // 10] for tenths in (1, 5, 10)):
        print(f"After {rows:,} rows: {parent:,.0f} MiB in the main process, {worker:,.0f} MiB in the worker")


if __name__ == "__main__":
    main()
