"""The clips of a streamed corpus, and the reader of their audio."""

import hashlib
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, compress
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from klaam_pipeline import audio, terminal
from klaam_pipeline.audio.archives import map_arrow_file
from klaam_pipeline.config.data_settings import CorpusEntry
from klaam_pipeline.data.clip_set import ClipSet, short_hash
from klaam_pipeline.data.left_out import LeftOut
from klaam_pipeline.data.readers import ClipReader, Example
from klaam_pipeline.data.streaming.blocks import CachedBlock
from klaam_pipeline.data.streaming.corpus import ShardedCorpus
from klaam_pipeline.data.streaming.index import content_key, join_tables
from klaam_pipeline.data.streaming.shards import Layout, digest_shards
from klaam_pipeline.data.targets import TargetKind
from klaam_pipeline.data.texts import MappedTexts
from klaam_pipeline.prepare.dev_choice import DEV_SHARE, MAX_DEV_SECONDS, Mask
from klaam_pipeline.prepare.max_hours import sample_order
from klaam_pipeline.prepare.schema import SCHEMA
from klaam_pipeline.sampling.bucketing import Rows
from klaam_pipeline.sampling.schedule import NO_BLOCK
from klaam_pipeline.segment import Rejection
from klaam_pipeline.storage.cache import compute_once

logger = logging.getLogger(__name__)

POOL_SECONDS = MAX_DEV_SECONDS / DEV_SHARE  # dev comes from a pool of blocks this large, so few are fetched
_DECODED_COLUMNS = ("id", "corpus", "recording", "start", "end", "seconds", "text")


@dataclass(frozen=True, kw_only=True)
class Unmeasured:
    """All of a corpus whose lengths are known only once its blocks are fetched."""

    blocks: Rows
    scale: float  # how many times as large it is as its sample
    targets: Sequence[str] | None  # where they can be read apart from the audio
    target_ids: pa.ChunkedArray | None
    held_out: Mapping[int, Rows] = field(default_factory=dict)  # places among a block's measured rows


@dataclass(frozen=True, kw_only=True)
class StreamedClips(ClipSet):
    """The clips of some blocks: of all, or of a sample if `unmeasured` is set. Their audio is in `shards`."""

    is_streamed = True

    shards: ShardedCorpus
    entry: CorpusEntry
    target_kind: TargetKind  # for the clips that are measured during the run
    scratch: Path  # a folder for files without a name
    addresses: pa.ChunkedArray  # for each row of all_columns
    blocks: Rows  # those that all_columns holds, in order
    first_rows: Rows  # of each of them, and last the length of all_columns
    unmeasured: Unmeasured | None = None
    clips: Dataset = field(default_factory=lambda: Dataset.from_dict({}))

    @property
    def scale(self) -> float:
        return self.unmeasured.scale if self.unmeasured else 1.0

    @property
    def known_columns(self) -> pa.Table | None:
        if len(self.blocks) == len(self.shards.store.blocks):
            return self.all_columns
        return self.shards.table.drop_columns("audio") if len(self.shards.table) else None

    @property
    def known_targets(self) -> Iterable[str]:
        return chain(self.targets, (self.unmeasured and self.unmeasured.targets) or ())

    @property
    def whole_targets(self) -> Sequence[str] | None:
        listed = self.unmeasured and self.unmeasured.targets
        return listed or (self.targets if self.scale == 1 else None)

    @property
    def unusable_rows(self) -> Sequence[LeftOut]:
        return [LeftOut.of(self.entry.name, row) for row in self.shards.rejections]

    def block_edges(self) -> Rows:
        """Return where each block's clips begin among those that are selected, and last their number."""
        return self.first_rows if self.rows is None else np.searchsorted(self.rows, self.first_rows)

    def clip_blocks(self) -> Rows:
        """Return the block of each clip that is selected."""
        return np.repeat(self.blocks, np.diff(self.block_edges()))

    def without(self, rows: Rows) -> Self:
        """Return the corpus without these clips, which stay out when their blocks are measured again."""
        rest = super().without(rows)
        if not self.unmeasured:
            return rest
        removed = self.select(rows)
        assert removed.rows is not None, "it has been selected from"
        by_block = np.split(removed.rows, removed.block_edges()[1:-1])
        places = zip(self.blocks.tolist(), by_block, self.first_rows[:-1], strict=True)
        unmeasured = replace(self.unmeasured, held_out={block: own - first for block, own, first in places})
        if unmeasured.targets is not None and unmeasured.target_ids is not None:
            is_kept = ~pc.is_in(unmeasured.target_ids, removed.array("id")).to_numpy()
            unmeasured = replace(
                unmeasured,
                targets=self.keep_targets(compress(unmeasured.targets, is_kept)),
                target_ids=unmeasured.target_ids.filter(is_kept),
            )
        return replace(rest, unmeasured=unmeasured)

    def keep_targets(self, targets: Iterable[str]) -> Sequence[str]:
        return MappedTexts.write(targets, self.scratch)

    def with_blocks(self, blocks: Sequence[int] | Rows, tables: Sequence[pa.Table]) -> Self:
        """Return all the rows of these blocks, of which `tables` are the light columns."""
        columns = self.all_columns.append_column("audio", self.addresses).schema.empty_table()
        table = join_tables([columns, *tables])
        return replace(
            self,
            all_columns=table.drop_columns("audio"),
            addresses=table["audio"],
            seconds=table["seconds"].to_numpy(),
            blocks=np.asarray(blocks, np.intp),
            first_rows=np.cumsum([0, *map(len, tables)]),
            rows=None,
            targets=[],
            max_speeds=1.0,
        )

    def reader(self) -> ClipReader:
        return StreamReader(self)

    def hashes(self) -> dict[str, str]:
        numbers = self.unmeasured.blocks if self.unmeasured else self.blocks
        blocks = [self.shards.store.blocks[number] for number in numbers]
        sizes = (f"{block.shard.name} {block.size}" for block in blocks)
        return {
            "clips": _hash_each(self.values("id")),
            "transcripts": _hash_each(self.known_targets),
            "audio": _hash_each([short_hash(self.seconds.tobytes()), *sizes]),
            "shards": _hash_each(digest_shards((block.shard for block in blocks), self.scratch)),
        }

    def in_sample_order(self, blocks: Rows) -> list[int]:
        """Return blocks with their shards shuffled alike on every machine."""
        all_blocks = self.shards.store.blocks
        return sorted(blocks.tolist(), key=lambda block: (sample_order(all_blocks[block].shard.name), block))

    def in_order_of_max_hours(self, blocks: Rows) -> list[int]:
        """Return blocks as max_hours takes them. Row groups have been indexed in that order."""
        return blocks.tolist() if self.shards.store.layout == Layout.PARQUET else self.in_sample_order(blocks)

    def for_holding_out(self) -> Self:
        """Return the corpus with the lengths of its pool known. The pool then is its sample."""
        if not self.unmeasured:
            return self
        order = self.in_sample_order(self.unmeasured.blocks)
        tables: list[pa.Table] = []
        seconds = 0.0
        with terminal.progress_bar() as progress:
            for block in progress.track(order, description="Measuring clips to hold out"):
                (table,), _ = self.shards.measure([block])  # training reports the rejected rows
                tables.append(table)
                seconds += table["seconds"].to_numpy().sum()
                if seconds >= POOL_SECONDS:
                    break
        sizes = [self.shards.store.blocks[block].size for block in order]
        unmeasured = replace(self.unmeasured, scale=sum(sizes) / sum(sizes[: len(tables)]))
        return replace(self.with_blocks(order[: len(tables)], tables), unmeasured=unmeasured)

    def may_hold_out(self) -> Mask:
        """Tell which clips may be held out."""
        if self.unmeasured:
            return np.ones(len(self.seconds), bool)
        blocks = self.clip_blocks()
        order = np.array(self.in_sample_order(np.unique(blocks)), np.intp)
        seconds = np.bincount(blocks, self.seconds)[order]
        return np.isin(blocks, order[seconds.cumsum() - seconds < POOL_SECONDS])

    def unmeasured_rows(self) -> pa.Table:
        """Return the light columns of the unmeasured blocks, as far as they can be read without the audio."""
        shards = self.shards
        blocks = np.setdiff1d(self.unmeasured.blocks, self.blocks).tolist() if self.unmeasured else []
        return pa.concat_tables([shards.table.slice(0, 0), *map(shards.listed_rows, blocks)])

    def held_out_caveat(self) -> str:
        """Return what the log must add where only the pool's speakers and recordings are known."""
        is_partly_known = self.scale > 1 and not len(self.shards.table)
        return (
            f" within {len(self.blocks):,} of its shards; the others may share those"
            if is_partly_known
            else ""
        )

    def as_prepared(self) -> ClipSet | None:
        """Return the clips as prepared ones, which evaluation needs, or None if none can be decoded."""
        blocks = self.clip_blocks()
        table = self.all_columns.append_column("audio", self.addresses).take(self.rows)
        block_keys = list(map(self.shards.store.key, np.unique(blocks).tolist()))
        corrections = self.shards.corrections and self.shards.corrections.digest
        file = self.scratch / f"dev-{content_key(block_keys, self.column('id'), corrections)}.arrow"
        compute_once(file, lambda draft: _write_clips(draft, self, table, blocks))
        if not len(map_arrow_file(file)):
            return None
        clips = Dataset.from_file(str(file))
        columns = clips.data.table.drop_columns("audio")
        undecodable = (
            table.filter(pc.invert(pc.is_in(table["id"], columns["id"]))).drop_columns("audio").to_pylist()
        )
        return ClipSet(
            name=self.name,
            location=self.location,
            clips=clips,
            seconds=columns["seconds"].to_numpy(),
            targets=[],
            all_columns=columns,
            rows=np.arange(len(columns)),  # they are a selection from the corpus
            in_use=self.in_use,
            rejected=[row["id"] for row in undecodable],
            unheard=[row | {"references": [row["text"]] if row["text"] else []} for row in undecodable],
            crop_seconds=self.crop_seconds,
        )

    def _select_audio(self, rows: Rows) -> Dataset:
        return self.clips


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


def _hash_each(texts: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for text in texts:
        digest.update(f"{text}\0".encode())
    return digest.hexdigest()[:16]


class StreamReader(ClipReader):
    """Reads a streamed corpus through the cache. Its audio is unchecked, so a clip may be left out."""

    def __init__(self, corpus: StreamedClips) -> None:
        self.store = corpus.shards.store
        self._corpus = corpus
        self._columns = {name: corpus.all_columns[name] for name in _DECODED_COLUMNS}
        self._columns["audio"] = corpus.addresses

    def ids(self, rows: Rows, blocks: Rows) -> list[str]:
        return [cells["id"] for _, _, cells in map(self._open, rows.tolist(), blocks.tolist())]

    def read(
        self, rows: Rows, blocks: Rows, rngs: Sequence[np.random.Generator]
    ) -> Iterator[Example | LeftOut]:
        crop = self._corpus.crop_samples
        opened = map(self._open, rows.tolist(), blocks.tolist())
        for (block, cached, cells), rng in zip(opened, rngs, strict=True):
            samples = self._corpus.shards.decode(block, cached, cells)
            if isinstance(samples, Rejection):
                yield LeftOut.of(self._corpus.name, samples)
                continue
            held_out = self._corpus.held_out_sound
            if held_out and (twins := held_out.find_clip(cells, samples)):
                yield LeftOut.overlapping(self._corpus.name, cells["id"], held_out.id_of(twins[0]))
                continue
            if crop and len(samples) > crop:
                start = rng.integers(len(samples) - crop + 1)
                samples = samples[start : start + crop]
            yield Example(cells["id"], samples, cells["target"])

    def _open(self, row: int, block: int) -> tuple[int, CachedBlock, dict[str, Any]]:
        """Return a clip's block, and its light columns with its target."""
        corpus = self._corpus
        if block != NO_BLOCK:
            cached = corpus.shards.store.open(block)
            (cells,) = corpus.shards.measured_rows(block, cached).slice(row, 1).to_pylist()
            kind = corpus.target_kind
            return block, cached, cells | {"target": kind.convert(cells.get(kind.column(corpus.entry)))}
        listed = row if corpus.rows is None else int(corpus.rows[row])
        block = int(corpus.blocks[corpus.first_rows.searchsorted(listed, "right") - 1])
        cells = {name: values[listed].as_py() for name, values in self._columns.items()}
        return block, corpus.shards.store.open(block), cells | {"target": corpus.targets[row]}
