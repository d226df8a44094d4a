"""A corpus that is read in place: its blocks, its light columns, and the audio of one clip."""

import io
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from klaam_pipeline import audio
from klaam_pipeline.audio import AudioError, Samples
from klaam_pipeline.audio.ffmpeg import track_specifier
from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.corpora import hub_errors
from klaam_pipeline.corpora.corrections import Corrections
from klaam_pipeline.data.corrected import correct
from klaam_pipeline.data.streaming import tar_shards
from klaam_pipeline.data.streaming.blocks import Block, BlockCache, BlockStore, CachedBlock
from klaam_pipeline.data.streaming.index import LIGHT_SCHEMA, Index, join_tables
from klaam_pipeline.data.streaming.parquet_shards import ParquetIndexer
from klaam_pipeline.data.streaming.shards import Layout, ShardSet
from klaam_pipeline.errors import InputError
from klaam_pipeline.prepare.slicing import (
    DEFAULT_MIN_SECONDS,
    LONGEST_CLIP_SECONDS,
    Bounds,
    cut,
    describe_widened,
)
from klaam_pipeline.segment import AudioRef, Origin, Reason, Rejection, Segment

logger = logging.getLogger(__name__)

FETCH_THREADS = 8
_CORRECTED_BLOCKS = 256
_LENGTH_TOLERANCE_SECONDS = 1.0  # a column may give whole seconds
# These need all of a corpus's rows at once.
_UNSUPPORTED_OPTIONS = ("dev_share", "test_share", "join_seconds", "word_times", "metadata_file")


@dataclass(frozen=True, kw_only=True)
class ShardedCorpus:
    """The blocks of a corpus, and as much of its light columns as can be read without them."""

    store: BlockStore
    table: pa.Table  # block by block; it has no rows for WebDataset
    first_rows: NDArray[np.int64]  # of each block in `table`, and last its length
    bounds: Bounds  # those that apply unless a recipe sets others
    is_pushed: bool
    rejections: list[Rejection]
    corrections: Corrections | None = None  # `table` has them, and a tar's own rows get them
    _corrected: dict[int, pa.Table] = field(default_factory=dict)

    def listed_rows(self, block: int) -> pa.Table:
        return self.table.slice(self.first_rows[block], self.first_rows[block + 1] - self.first_rows[block])

    def measured_rows(self, block: int, cached: CachedBlock) -> pa.Table:
        """Return a block's rows that have audio, with the lengths that were found when it was fetched."""
        rows = self._with_lengths(block, cached)
        has_audio = rows["seconds"].to_numpy() > 0
        return rows if has_audio.all() else rows.filter(has_audio)

    def _with_lengths(self, block: int, cached: CachedBlock) -> pa.Table:
        if self.store.layout == Layout.WEBDATASET:
            return self._corrected_rows(block, cached) if self.corrections else cached.own_rows()
        rows = self.listed_rows(block)
        lengths = np.append(cached.places["seconds"].to_numpy(), 0.0)  # for the rows behind any damage
        positions = np.minimum(pc.struct_field(rows["audio"], "position").to_numpy(), len(lengths) - 1)
        seconds = pc.if_else(pc.struct_field(rows["audio"], "is_span"), rows["seconds"], lengths[positions])
        return rows.set_column(rows.schema.get_field_index("seconds"), "seconds", seconds)

    def _corrected_rows(self, block: int, cached: CachedBlock) -> pa.Table:
        """Return a tar's own rows, corrected. The latest are kept, since every clip asks for them."""
        if block not in self._corrected:
            if len(self._corrected) >= _CORRECTED_BLOCKS:
                del self._corrected[next(iter(self._corrected))]
            rows = cached.own_rows()
            self._corrected[block] = correct(rows.take(np.arange(len(rows))), self.corrections)  # a copy
        return self._corrected[block]

    def measure(self, blocks: Sequence[int]) -> tuple[list[pa.Table], list[Rejection]]:
        """Fetch blocks, and return the `measured_rows` of each and the rows that they reject."""
        # Every rank does this, and each takes some.
        list(hub_errors.in_parallel(partial(self.store.fetch, wait=False), blocks, FETCH_THREADS))
        tables = []
        rejections = []
        for block in blocks:
            cached = self.store.open(block)
            rows = self._with_lengths(block, cached)
            has_audio = rows["seconds"].to_numpy() > 0
            tables.append(rows.take(np.flatnonzero(has_audio)))  # a copy, so that the disk can be freed
            results = [self.decode(block, cached, row) for row in rows.filter(~has_audio).to_pylist()]
            rejections += [result for result in results if isinstance(result, Rejection)]
            if self.store.layout == Layout.WEBDATASET:
                rejections += cached.own_rejections()
        return tables, rejections

    def decode(self, block: int, cached: CachedBlock, row: dict[str, Any]) -> Samples | Rejection:
        """Return the audio of a row of light columns, or else why it has none that can be trained on."""
        address = row["audio"]
        origin = Origin(self.store.blocks[block].shard.name, address["line"])
        content = self.store.read_audio(block, cached, address)
        if content is None:
            message = "its audio is not in the shard, or lies behind damage to it; download the shard again"
            return origin.reject(row["id"], Reason.MISSING_AUDIO, message)
        if self.is_pushed:
            try:
                return audio.from_flac(content)
            except AudioError as error:
                return origin.reject(
                    row["id"], Reason.CORRUPT_AUDIO, f"cannot be decoded ({error}); push it again"
                )
        track = track_specifier(self.store.options.audio_track)
        segment = Segment(
            id=row["id"],
            origin=origin,
            split="train",
            recording=row["recording"],
            audio=AudioRef(Path(address["member"] or row["id"]), None, address["channel"], track),
            start=row["start"] if address["is_span"] else 0.0,
            end=row["end"] if address["is_span"] else None,
            references=(),
        )
        longest = min(row["seconds"] + _LENGTH_TOLERANCE_SECONDS, LONGEST_CLIP_SECONDS)
        (result,) = cut([segment], io.BytesIO(content), Bounds(0.0, longest))
        if not isinstance(result, Rejection):
            return result.samples
        if result.reason == Reason.TOO_LONG:  # its batch has no room for it
            return segment.reject(
                Reason.BAD_TIMES, f"is longer than the {row['seconds']:g} s that its row gives; mend that"
            )
        return result


def open_corpus(shards: ShardSet, options: CorpusOptions, folder: Path, cache: BlockCache) -> ShardedCorpus:
    """Read the light columns, which are kept in `folder`. With `max_hours`, stop at enough row groups."""
    for key in fields(options):
        if key.name in _UNSUPPORTED_OPTIONS and getattr(options, key.name) != key.default:
            raise InputError(
                f"{shards.shards[0].corpus}: {key.name} does not work with streaming; remove one of them, "
                "or give it to prepare, and push and stream the result"
            )
    indexes = _load_indexes(shards, options, folder)
    by_name = {shard.name: shard for shard in shards.shards}
    blocks = [
        Block(
            shard=by_name[facts.shard],
            size=facts.size,
            group=facts.group,
            audio_column=index.facts.audio_column,
            footers=folder,
        )
        for index in indexes
        for facts in index.facts.blocks
    ]
    counts = [facts.rows for index in indexes for facts in index.facts.blocks]
    if shards.layout == Layout.WEBDATASET:
        blocks = [Block(shard=shard, size=tar_shards.cached_size(shard)) for shard in shards.shards]
        counts = [0] * len(blocks)
    is_pushed = {index.facts.is_pushed for index in indexes if index.facts.blocks} == {True}
    bounds = Bounds(DEFAULT_MIN_SECONDS, LONGEST_CLIP_SECONDS) if options.label_column else Bounds()
    measures = shards.layout == Layout.WEBDATASET or not all(index.facts.has_lengths for index in indexes)
    table = join_tables([LIGHT_SCHEMA.empty_table(), *(index.table for index in indexes)])
    ready_cut = table["seconds"].filter(pc.invert(pc.struct_field(table["audio"], "is_span"))).drop_null()
    if not is_pushed and (wider := bounds.widened_for_long_clips(ready_cut.to_numpy())):
        bounds = wider
        logger.info("%s: %s", shards.shards[0].corpus, describe_widened(wider))
    return ShardedCorpus(
        store=BlockStore(
            blocks=blocks,
            layout=shards.layout,
            options=options,
            splits=shards.splits,
            cache=cache,
            measures=measures,
            tables=tuple(shards.manifests) if shards.layout == Layout.WEBDATASET else (),
        ),
        table=table,
        first_rows=np.cumsum([0, *counts]),
        bounds=Bounds(0.0, LONGEST_CLIP_SECONDS) if is_pushed else bounds,
        is_pushed=is_pushed,
        rejections=[rejection for index in indexes for rejection in index.facts.rejections],
    )


def _load_indexes(shards: ShardSet, options: CorpusOptions, folder: Path) -> list[Index]:
    if shards.layout == Layout.PARQUET:
        return ParquetIndexer(shards, options, folder).load()
    return tar_shards.index_manifests(shards, options, folder) if shards.layout == Layout.NEMO else []
