"""Reading the clips of one corpus: from its prepared folder, or from its shards."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from klaam_pipeline.audio import Samples
from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.data.filters import LeftOut
from klaam_pipeline.data.selection import target_of
from klaam_pipeline.data.streaming.blocks import CachedBlock
from klaam_pipeline.data.streaming.clips import StreamedClips
from klaam_pipeline.data.streaming.windows import measured_place
from klaam_pipeline.prepare.prepared_folder import decode_clip
from klaam_pipeline.sampling.bucketing import Rows
from klaam_pipeline.segment import Rejection

_DECODED_COLUMNS = ("id", "corpus", "recording", "start", "end", "seconds", "text")


class Example(NamedTuple):
    """A clip as the model is to hear it, before augmentation."""

    samples: Samples
    target: str
    clips: int = 1  # more where clips are joined


class StoredAudio:
    """The audio of a prepared corpus's rows, without the rest of it, so that loader workers can copy it."""

    def __init__(self, corpus: ClipSet) -> None:
        self._clips = corpus.unjoined.clips.select_columns(["id", "audio"])
        self._joins = (corpus.joins.rows, corpus.joins.edges) if corpus.joins else None

    def clips_of(self, row: int) -> list[tuple[str, bytes]]:
        """Return the id and the FLAC of each clip that a row is made of."""
        members = [row]
        if self._joins:
            rows, edges = self._joins
            members = rows[edges[row] : edges[row + 1]].tolist()
        stored = self._clips[members]
        return [(id, cell["bytes"]) for id, cell in zip(stored["id"], stored["audio"], strict=True)]

    def decode(self, row: int, first: int, count: int | None) -> Samples:
        """Return a row's samples. Only a classifier takes a part of a row, and it joins no clips."""
        parts = [decode_clip(id, flac, first, count) for id, flac in self.clips_of(row)]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


class PreparedReader:
    """Reads a prepared corpus. A clip that is longer than a crop gives a random part of itself."""

    def __init__(self, corpus: ClipSet) -> None:
        self._ids = corpus.clips.select_columns("id")
        self._audio = StoredAudio(corpus)
        self._clip_counts = corpus.clip_counts
        # One array, unlike a list of strings, is not copied page by page into every loader worker.
        self._targets = np.array(corpus.targets, np.dtypes.StringDType())
        self._samples = corpus.samples
        self._crop = corpus.crop_samples or int(self._samples.max())
        self._offsets = corpus.first_samples

    def ids(self, rows: Rows) -> list[str]:
        return list(self._ids[rows.tolist()]["id"])

    def read(self, rows: Rows, rngs: Sequence[np.random.Generator]) -> Iterator[Example | LeftOut]:
        for row, rng in zip(rows.tolist(), rngs, strict=True):
            spare = self._samples[row] - self._crop
            start = int(rng.integers(spare + 1) if spare > 0 else self._offsets[row])
            samples = self._audio.decode(row, start, self._crop)
            yield Example(samples, self._targets[row], int(self._clip_counts[row]))


class StreamReader:
    """Reads a streamed corpus through the cache. Its audio is unchecked, so a clip may be left out."""

    def __init__(self, corpus: StreamedClips, recipe: Recipe) -> None:
        self.store = corpus.shards.store
        self._corpus = corpus
        self._recipe = recipe
        self._columns = {name: corpus.all_columns[name] for name in _DECODED_COLUMNS} | {
            "audio": corpus.addresses
        }

    def ids(self, rows: Rows) -> list[str]:
        return [self._open(row)[2]["id"] for row in rows.tolist()]

    def read(self, rows: Rows, rngs: Sequence[np.random.Generator]) -> Iterator[Example | LeftOut]:
        crop = self._corpus.crop_samples
        for row, rng in zip(rows.tolist(), rngs, strict=True):
            block, cached, cells = self._open(row)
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
            yield Example(samples, cells["target"])

    def _open(self, row: int) -> tuple[int, CachedBlock, dict[str, Any]]:
        """Return a clip's block, and its light columns with its target."""
        corpus = self._corpus
        if place := measured_place(row):
            _, block, index = place
            cached = self.store.open(block)
            (cells,) = corpus.shards.measured_rows(block, cached).slice(index, 1).to_pylist()
            column, convert = target_of(corpus.entry, self._recipe)
            return block, cached, cells | {"target": convert(cells.get(column))}
        listed = row if corpus.rows is None else int(corpus.rows[row])
        block = int(corpus.blocks[corpus.first_rows.searchsorted(listed, "right") - 1])
        cells = {name: values[listed].as_py() for name, values in self._columns.items()}
        return block, self.store.open(block), cells | {"target": corpus.targets[row]}
