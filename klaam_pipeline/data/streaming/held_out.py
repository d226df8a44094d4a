"""Holding dev clips out of a streamed corpus. They come from a pool of blocks, so that few are fetched."""

import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from klaam_pipeline import audio, terminal
from klaam_pipeline.audio.archives import map_arrow_file
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.data.streaming.clips import StreamedClips
from klaam_pipeline.data.streaming.index import content_key
from klaam_pipeline.data.streaming.opening import in_sample_order
from klaam_pipeline.prepare.dev_choice import DEV_SHARE, MAX_DEV_SECONDS, Mask
from klaam_pipeline.prepare.schema import SCHEMA
from klaam_pipeline.sampling.bucketing import Rows
from klaam_pipeline.segment import Rejection
from klaam_pipeline.storage.cache import compute_once

logger = logging.getLogger(__name__)

POOL_SECONDS = MAX_DEV_SECONDS / DEV_SHARE


def measure_pool(corpus: StreamedClips) -> StreamedClips:
    """Return the corpus with the lengths of its pool known. The pool then is its sample."""
    if not corpus.unmeasured:
        return corpus
    order = in_sample_order(corpus, corpus.unmeasured.blocks)
    tables: list[pa.Table] = []
    seconds = 0.0
    with terminal.progress_bar() as progress:
        for block in progress.track(order, description="Measuring clips to hold out"):
            (table,), _ = corpus.shards.measure([block])  # training reports the rejected rows
            tables.append(table)
            seconds += table["seconds"].to_numpy().sum()
            if seconds >= POOL_SECONDS:
                break
    sizes = [corpus.shards.store.blocks[block].size for block in order]
    unmeasured = replace(corpus.unmeasured, scale=sum(sizes) / sum(sizes[: len(tables)]))
    return replace(corpus.with_blocks(order[: len(tables)], tables), unmeasured=unmeasured)


def in_pool(corpus: StreamedClips) -> Mask:
    """Tell which clips may be held out."""
    if corpus.unmeasured:
        return np.ones(len(corpus.seconds), bool)
    blocks = corpus.clip_blocks()
    order = np.array(in_sample_order(corpus, np.unique(blocks)), np.intp)
    seconds = np.bincount(blocks, corpus.seconds)[order]
    return np.isin(blocks, order[seconds.cumsum() - seconds < POOL_SECONDS])


def beyond_pool(corpus: StreamedClips) -> pa.Table:
    """Return the light columns of the unmeasured blocks, as far as they can be read without the audio."""
    shards = corpus.shards
    blocks = np.setdiff1d(corpus.unmeasured.blocks, corpus.blocks).tolist() if corpus.unmeasured else []
    return pa.concat_tables([shards.table.slice(0, 0), *map(shards.listed_rows, blocks)])


def caveat(corpus: StreamedClips) -> str:
    """Return what the log must add where only the pool's speakers and recordings are known."""
    is_partly_known = corpus.scale > 1 and not len(corpus.shards.table)
    return (
        f" within {len(corpus.blocks):,} of its shards; the others may share those" if is_partly_known else ""
    )


def prepare(corpus: StreamedClips) -> ClipSet | None:
    """Return the clips as prepared ones, which evaluation needs, or None if none can be decoded."""
    blocks = corpus.clip_blocks()
    table = corpus.all_columns.append_column("audio", corpus.addresses).take(corpus.rows)
    block_keys = list(map(corpus.shards.store.key, np.unique(blocks).tolist()))
    file = corpus.scratch / f"dev-{content_key(block_keys, corpus.column('id'))}.arrow"
    compute_once(file, lambda draft: _write_clips(draft, corpus, table, blocks))
    if not len(map_arrow_file(file)):
        return None
    clips = Dataset.from_file(str(file))
    columns = clips.data.table.drop_columns("audio")
    undecodable = (
        table.filter(pc.invert(pc.is_in(table["id"], columns["id"]))).drop_columns("audio").to_pylist()
    )
    return ClipSet(
        name=corpus.name,
        location=corpus.location,
        clips=clips,
        seconds=columns["seconds"].to_numpy(),
        targets=[],
        all_columns=columns,
        rows=np.arange(len(columns)),  # they are a selection from the corpus
        in_use=corpus.in_use,
        rejected=[row["id"] for row in undecodable],
        unheard=[row | {"references": [row["text"]] if row["text"] else []} for row in undecodable],
        crop_seconds=corpus.crop_seconds,
    )


def _write_clips(file: Path, corpus: StreamedClips, table: pa.Table, blocks: Rows) -> None:
    schema = pa.schema([*SCHEMA, *(field for field in table.schema if field.name not in SCHEMA.names)])
    with (
        pa.OSFile(os.fspath(file), "wb") as sink,
        pa.ipc.new_stream(sink, schema) as writer,
        terminal.progress_bar() as progress,
    ):
        for block in progress.track(np.unique(blocks).tolist(), description="Preparing the dev clips"):
            clips = list(_decode(corpus, block, table.filter(blocks == block)))
            writer.write_table(pa.Table.from_pylist(clips, schema))


def _decode(corpus: StreamedClips, block: int, rows: pa.Table) -> Iterator[dict[str, Any]]:
    cached = corpus.shards.store.open(block)
    for row in rows.to_pylist():
        samples = corpus.shards.decode(block, cached, row)
        if isinstance(samples, Rejection):
            logger.warning("%s: a dev clip counts as an error: %s", corpus.name, samples)
            continue
        yield row | {
            "audio": {"bytes": audio.to_flac(samples), "path": None},
            "seconds": len(samples) / audio.SAMPLE_RATE,
            "references": [row["text"]] if row["text"] else [],
        }
