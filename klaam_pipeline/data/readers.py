"""Reading the audio of planned clips. Loader workers can copy a reader."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from klaam_pipeline.audio import Samples
from klaam_pipeline.data.left_out import LeftOut
from klaam_pipeline.prepare.prepared_folder import decode_clip
from klaam_pipeline.sampling.bucketing import Rows

if TYPE_CHECKING:
    from klaam_pipeline.data.clip_set import ClipSet
    from klaam_pipeline.data.streaming.blocks import BlockStore


class Cue(NamedTuple):
    """A clip's text, and its seconds in a window."""

    text: str
    start: float
    end: float


@dataclass(frozen=True, kw_only=True)
class Captions:
    """The target of one of Whisper's windows."""

    cues: tuple[Cue, ...] = ()
    has_times: bool  # whether the model is to write timestamps
    prompt: str = ""  # the text before the window, which the model reads and does not write


Target = str | Captions  # a string is a normalised text or a label


class Example(NamedTuple):
    """A clip as the model is to hear it, before augmentation."""

    id: str
    samples: Samples
    target: Target
    clips: int = 1  # more where clips are joined
    pause_samples: int = 0  # those of `samples` that were added around the clips


class StoredAudio:
    """The audio of a prepared corpus's rows, without the rest of it, so that loader workers can copy it."""

    def __init__(self, corpus: "ClipSet") -> None:
        self._clips = corpus.unjoined.clips.select_columns(["id", "audio"])
        self._joins = (corpus.joins.rows, corpus.joins.edges) if corpus.joins else None

    def members(self, row: int) -> list[int]:
        """Return the rows, before any joining, of the clips that a row is made of."""
        if not self._joins:
            return [row]
        rows, edges = self._joins
        return rows[edges[row] : edges[row + 1]].tolist()

    def clips_of(self, row: int) -> list[tuple[str, bytes]]:
        """Return the id and the FLAC of each clip that a row is made of."""
        stored = self._clips[self.members(row)]
        return [(id, cell["bytes"]) for id, cell in zip(stored["id"], stored["audio"], strict=True)]

    def decode(self, row: int, first: int = 0, count: int | None = None) -> Samples:
        """Return a row's samples. Only a classifier takes a part of a row, and it joins no clips."""
        parts = [decode_clip(id, flac, first, count) for id, flac in self.clips_of(row)]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


class ClipReader(ABC):
    """Reads one corpus. A clip's address is its row, or if it has a block its place in that block."""

    store: "BlockStore | None" = None  # what a streamed corpus fetches through

    @abstractmethod
    def ids(self, rows: Rows, blocks: Rows) -> list[str]: ...

    @abstractmethod
    def read(
        self, rows: Rows, blocks: Rows, rngs: Sequence[np.random.Generator]
    ) -> Iterator[Example | LeftOut]:
        """Yield each clip, or why it cannot be trained on."""


class PreparedReader(ClipReader):
    """Reads a prepared corpus. A clip that is longer than a crop gives a random part of itself."""

    def __init__(self, corpus: "ClipSet") -> None:
        self._ids = corpus.clips.select_columns("id")
        self._audio = StoredAudio(corpus)
        self._clip_counts = corpus.clip_counts
        # One array, unlike a list of strings, is not copied page by page into every loader worker.
        self._targets = np.array(corpus.targets, np.dtypes.StringDType())
        self._samples = corpus.samples
        self._crop = corpus.crop_samples or int(self._samples.max())
        self._offsets = corpus.first_samples

    def ids(self, rows: Rows, blocks: Rows) -> list[str]:
        return list(self._ids[rows.tolist()]["id"])

    def read(
        self, rows: Rows, blocks: Rows, rngs: Sequence[np.random.Generator]
    ) -> Iterator[Example | LeftOut]:
        for id, row, rng in zip(self.ids(rows, blocks), rows.tolist(), rngs, strict=True):
            spare = self._samples[row] - self._crop
            start = int(rng.integers(spare + 1) if spare > 0 else self._offsets[row])
            samples = self._audio.decode(row, start, self._crop)
            yield Example(id, samples, self._targets[row], int(self._clip_counts[row]))
