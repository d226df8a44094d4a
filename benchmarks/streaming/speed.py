"""One loader worker's speed on streamed shards, beside a prepared folder, lhotse's Shar and datasets."""

import argparse
import io
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import soundfile
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from benchmarks.bucketing import BATCH_SECONDS, read_lengths
from benchmarks.common.turns import ratios, spread, take_turns
from benchmarks.streaming.server import SHARD_CLIPS, Server, repeat_shard, write_shard
from klaam_pipeline.audio import SAMPLE_RATE

WARM_BATCHES = 150  # by then, every contender has filled its first windows or its buffer
FIXED_BATCH_CLIPS = 40  # about as much audio as the other contenders' batches


def audio_per_second(batch_seconds: Iterable[float], seconds: float) -> float:
    """Return the seconds of audio loaded each second. `batch_seconds` yields as each batch arrives."""
    batches = iter(batch_seconds)
    for _ in range(WARM_BATCHES):
        next(batches)
    started = time.monotonic()
    loaded = 0.0
    while time.monotonic() < started + seconds:
        loaded += next(batches)
    return loaded / (time.monotonic() - started)


def time_ours(model: str, corpus: str, flags: list[str], seconds: float) -> float:
    from benchmarks.common.ours import make_trainer

    flags = [*flags, f"--model_name_or_path={model}", f"--dataset_name={corpus}", "--num_train_epochs=1"]
    with TemporaryDirectory() as cache:
        trainer = make_trainer(Path(cache), [*flags, "--mask_time_prob=0", "--dataloader_num_workers=1"])
        loader = trainer.get_train_dataloader()
        return audio_per_second((batch["contents"].seconds.sum() for batch in loader), seconds)


def write_shar(prepared: Path, folder: Path) -> dict[str, Path]:
    """Write the same FLAC files as one shard of lhotse's, and return its two files."""
    from lhotse import Recording, SupervisionSegment
    from lhotse.shar import SharWriter

    from klaam_pipeline.prepare import prepared_folder

    folder.mkdir()
    with SharWriter(folder, {"recording": "flac"}, shard_size=None) as writer:
        for clip in prepared_folder.load(prepared)["train"]:
            cut = Recording.from_bytes(clip["audio"]["bytes"], clip["id"]).to_cut()
            cut.supervisions = [SupervisionSegment(cut.id, cut.id, 0, cut.duration, text=clip["text"])]
            writer.write(cut)
    return {file.name: file for file in folder.iterdir()}


def time_lhotse(url: str, copies: int, seconds: float) -> float:
    """Time Shar through curl. It neither normalises audio nor encodes text."""
    from lhotse import CutSet
    from lhotse.dataset import (
        AudioSamples,
        DynamicBucketingSampler,
        IterableDatasetWrapper,
        K2SpeechRecognitionDataset,
    )

    fetch = f"pipe:curl -s {url}/datasets/them/shar/resolve/main"
    fields = {
        "cuts": [f"{fetch}/cuts.jsonl.gz | gunzip"] * copies,
        "recording": [f"{fetch}/recording.tar"] * copies,
    }
    cuts = CutSet.from_shar(fields=fields, shuffle_shards=True)
    sampler = DynamicBucketingSampler(cuts, max_duration=BATCH_SECONDS, num_buckets=30, shuffle=True)
    dataset = IterableDatasetWrapper(K2SpeechRecognitionDataset(input_strategy=AudioSamples()), sampler)
    loader = DataLoader(dataset, batch_size=None, num_workers=1)
    return audio_per_second(
        (int(b["supervisions"]["num_samples"].sum()) / SAMPLE_RATE for b in loader), seconds
    )


def time_datasets(seconds: float) -> float:
    """Time its shuffle buffer, with fixed batches. It does no more than decode and pad."""
    from datasets import Audio, load_dataset

    rows = load_dataset("them/clips", split="train", streaming=True).cast_column("audio", Audio(decode=False))
    loader = DataLoader(rows.shuffle(seed=0), FIXED_BATCH_CLIPS, num_workers=1, collate_fn=_decode_and_pad)
    return audio_per_second((batch_seconds for _, batch_seconds in loader), seconds)


def _decode_and_pad(rows: list[dict[str, Any]]) -> tuple[torch.Tensor, float]:
    clips = [soundfile.read(io.BytesIO(row["audio"]["bytes"]), dtype="float32")[0] for row in rows]
    return pad_sequence(list(map(torch.from_numpy, clips)), batch_first=True), sum(
        map(len, clips)
    ) / SAMPLE_RATE


def main() -> None:
    from benchmarks.common.models import find_model

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds .txt files of one length a line")
    parser.add_argument("--hours", type=float, default=1000)
    parser.add_argument("--seconds", type=float, default=45, help="timed in each round")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    lengths = np.random.default_rng(0).choice(read_lengths(args.folder), SHARD_CLIPS)
    copies = round(args.hours * 3600 / lengths.sum())
    with TemporaryDirectory() as folder:
        scratch = Path(folder)
        model = find_model("tiny", scratch)
        shard = write_shard(scratch, lengths, copies)
        shar = write_shar(scratch / "once", scratch / "shar")
        with Server(
            {"them/clips": repeat_shard(shard, copies), "them/shar": shar}, scratch / "home"
        ) as server:
            contenders = {
                "streamed": partial(time_ours, model, "them/clips", ["--streaming"], args.seconds),
                "prepared": partial(time_ours, model, str(scratch / "prepared"), [], args.seconds),
                "lhotse": partial(time_lhotse, server.url, copies, args.seconds),
                "datasets": partial(time_datasets, args.seconds),
            }
            speeds = take_turns(contenders, args.rounds)
    for name, round_speeds in speeds.items():
        print(f"{name}: {spread(round_speeds, 0)} audio s/s")
        if name != "streamed":
            print(f"  streamed / {name}: {ratios(speeds['streamed'], round_speeds)}")


if __name__ == "__main__":
    main()
