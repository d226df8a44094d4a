"""The clips of a streamed corpus."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, compress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from klaam_pipeline.config.recipe import CorpusEntry
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.data.streaming.corpus import ShardedCorpus
from klaam_pipeline.data.streaming.light_columns import join_tables
from klaam_pipeline.data.texts import MappedTexts
from klaam_pipeline.prepare.sound_index import SoundIndex
from klaam_pipeline.sampling.bucketing import Rows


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

    shards: ShardedCorpus
    entry: CorpusEntry
    scratch: Path  # a folder for files without a name
    addresses: pa.ChunkedArray  # for each row of all_columns
    blocks: Rows  # those that all_columns holds, in order
    first_rows: Rows  # of each of them, and last the length of all_columns
    unmeasured: Unmeasured | None = None
    held_out_sound: SoundIndex | None = None  # what its clips are checked against as they load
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

    def block_edges(self) -> Rows:
        """Return where each block's clips begin among those that are selected, and last their number."""
        return self.first_rows if self.rows is None else np.searchsorted(self.rows, self.first_rows)

    def clip_blocks(self) -> Rows:
        """Return the block of each clip that is selected."""
        return np.repeat(self.blocks, np.diff(self.block_edges()))

    def without(self, rows: Rows) -> "StreamedClips":
        """Return the corpus without these clips, which stay out when their blocks are measured again."""
        rest = self.select(np.delete(np.arange(len(self.seconds)), rows))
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

    def with_blocks(self, blocks: Sequence[int] | Rows, tables: Sequence[pa.Table]) -> "StreamedClips":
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

    def _select_audio(self, rows: Rows) -> Dataset:
        return self.clips
