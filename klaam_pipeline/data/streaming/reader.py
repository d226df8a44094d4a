"""Reading the audio of a streamed corpus's planned clips."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from klaam_pipeline.data.left_out import LeftOut
from klaam_pipeline.data.readers import ClipReader, Example
from klaam_pipeline.data.streaming.blocks import CachedBlock
from klaam_pipeline.sampling.bucketing import Rows
from klaam_pipeline.sampling.schedule import NO_BLOCK
from klaam_pipeline.segment import Rejection

if TYPE_CHECKING:
    from klaam_pipeline.data.streaming.clips import StreamedClips

_DECODED_COLUMNS = ("id", "corpus", "recording", "start", "end", "seconds", "text")


class StreamReader(ClipReader):
    """Reads a streamed corpus through the cache. Its audio is unchecked, so a clip may be left out."""

    def __init__(self, corpus: "StreamedClips") -> None:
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
