"""Padding, fill, length drift and shares over a streamed epoch, beside lhotse's lazy sampler."""

import argparse
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.bucketing import BATCH_SECONDS, WORLD_SIZE, describe_batches, read_lengths
from klaam_pipeline import terminal
from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.data.streaming.windows import window_costs, window_size
from klaam_pipeline.hub.dataset_upload import ROW_GROUP_CLIPS, SHARD_BYTES
from klaam_pipeline.sampling.bucketing import Lengths, Rows
from klaam_pipeline.sampling.schedule import Batching
from klaam_pipeline.sampling.streamed import StreamedSchedule
from klaam_pipeline.sampling.windows import BlockedCorpus, Clips

FLAC_BYTES_PER_SECOND = 19_000
SPEAKER_CLIPS = 400
SMALL_SHARE = 0.2
COLUMNS = ("padding", "fill", "drift")


def in_orders(real: Lengths, hours: float) -> dict[str, Lengths]:
    """Return a corpus in three orders. A made-up speaker's clips all lie in one tenth of the lengths."""
    rng = np.random.default_rng(0)
    lengths = rng.choice(real, round(hours * 3600 / real.mean()))
    tenths = map(rng.permutation, np.array_split(np.sort(lengths), 10))
    speakers = [part for tenth in tenths for part in np.array_split(tenth, -(-len(tenth) // SPEAKER_CLIPS))]
    return {
        "random": lengths,
        "by speaker": np.concatenate([speakers[number] for number in rng.permutation(len(speakers))]),
        "by length": np.sort(lengths),
    }


def in_blocks(lengths: Lengths, edges: Rows, corpora: int = 1, first_row: int = 0) -> BlockedCorpus:
    """Return a corpus whose blocks begin at `edges`, with the windows that the default cache allows."""
    blocks = np.split(np.arange(len(lengths)), edges[1:])
    seconds = np.add.reduceat(lengths, edges)
    clips = np.diff([*edges, len(lengths)])

    def load(window: Rows) -> Clips:
        rows = np.concatenate([blocks[block] for block in window])
        return Clips(rows=first_row + rows, lengths=lengths[rows], max_speeds=np.ones(len(rows)), labels=None)

    return BlockedCorpus(
        blocks=np.arange(len(blocks)),
        costs=window_costs(seconds * FLAC_BYTES_PER_SECOND, clips, window_size(Recipe(), corpora)),
        mean_lengths=seconds / clips,
        load=load,
        clips=len(lengths),
        seconds=lengths.sum(),
        block_clips=clips,
    )


def row_groups(lengths: Lengths) -> Rows:
    return np.arange(0, len(lengths), ROW_GROUP_CLIPS)


def tars(lengths: Lengths) -> Rows:
    return np.unique(lengths.cumsum() * FLAC_BYTES_PER_SECOND // SHARD_BYTES, return_index=True)[1]


def our_batches(corpora: Sequence[BlockedCorpus], shares: Sequence[float] | None, seed: int) -> list[Rows]:
    schedule = StreamedSchedule(corpora, shares, Batching(BATCH_SECONDS, seed=seed, step_batches=WORLD_SIZE))
    return [batch.rows for batch in schedule if len(batch.rows)]


def lhotse_batches(lengths: Lengths) -> list[Lengths]:
    """Return an epoch of a lazy manifest whose shards are shuffled, as lhotse's Shar reader does it."""
    from lhotse import CutSet
    from lhotse.dataset import DynamicBucketingSampler

    shards = np.split(lengths, tars(lengths)[1:])
    shuffled = np.concatenate([shards[n] for n in np.random.default_rng(0).permutation(len(shards))])
    with TemporaryDirectory() as folder:
        manifest = Path(folder, "cuts.jsonl")
        cut = {"start": 0, "channel": 0, "supervisions": [], "type": "MonoCut"}
        rows = (cut | {"id": str(row), "duration": seconds} for row, seconds in enumerate(shuffled.tolist()))
        manifest.write_text("\n".join(map(json.dumps, rows)))
        cuts = CutSet.from_jsonl_lazy(manifest)
        sampler = DynamicBucketingSampler(cuts, max_duration=BATCH_SECONDS, num_buckets=30, shuffle=True)
        return [np.array([cut.duration for cut in batch]) for batch in sampler]


def worst_of(epochs: Iterable[list[Lengths]]) -> list[str]:
    measured = list(map(describe_batches, epochs))
    return [f"{(min if name == 'fill' else max)(epoch[name] for epoch in measured):.1%}" for name in COLUMNS]


def share_error(lengths: Lengths, small: Lengths, seed: int) -> float:
    """Return how far a small corpus is from its share of the clips, in the worst quarter of an epoch."""
    corpora = [
        in_blocks(lengths, row_groups(lengths), 2),
        in_blocks(small, row_groups(small), 2, len(lengths)),
    ]
    rows = np.concatenate(our_batches(corpora, [1 - SMALL_SHARE, SMALL_SHARE], seed))
    return max(abs(np.mean(quarter >= len(lengths)) - SMALL_SHARE) for quarter in np.array_split(rows, 4))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds .txt files of one length a line")
    parser.add_argument("--hours", type=float, default=1000)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--no_lhotse", action="store_true")
    args = parser.parse_args()
    real = read_lengths(args.folder)
    orders = in_orders(real, args.hours)
    rows = []
    for order, lengths in orders.items():
        for name, find_edges in (("ours, Parquet", row_groups), ("ours, tars", tars)):
            corpus = in_blocks(lengths, find_edges(lengths))
            epochs = (
                [lengths[rows] for rows in our_batches([corpus], None, seed)] for seed in range(args.seeds)
            )
            rows.append((order, name, *worst_of(epochs)))
        if not args.no_lhotse:
            rows.append((order, "lhotse", *worst_of([lhotse_batches(lengths)])))
    print(terminal.table(["order of the clips", "sampler", *COLUMNS], rows))
    error = max(share_error(lengths, real[::5], seed) for seed, lengths in enumerate(orders.values()))
    print(f"A small corpus's share holds within {100 * error:.2f} points in every quarter")


if __name__ == "__main__":
    main()
