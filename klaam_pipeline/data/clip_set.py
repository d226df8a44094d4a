"""One split of one corpus, as training and evaluation use it."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from klaam_pipeline.audio import SAMPLE_RATE
from klaam_pipeline.config.selection import Balance
from klaam_pipeline.data.left_out import LeftOut
from klaam_pipeline.data.readers import ClipReader, PreparedReader
from klaam_pipeline.data.texts import MappedTexts, iterate, take
from klaam_pipeline.frames import Counts, place_windows
from klaam_pipeline.prepare.dev_choice import Mask
from klaam_pipeline.prepare.groups import group_names
from klaam_pipeline.prepare.schema import CONFIDENCE_COLUMN, TEACHER_COLUMN, count_teachers, model_labelled
from klaam_pipeline.prepare.slicing import LONGEST_CLIP_SECONDS, Bounds
from klaam_pipeline.prepare.sound_index import SoundIndex
from klaam_pipeline.sampling.bucketing import Lengths, Rows
from klaam_pipeline.segment import BEFORE_COLUMN, NO_GROUP
from klaam_pipeline.storage.cache import InUse
from klaam_pipeline.storage.fingerprints import digest_bytes

_ANY_LENGTH = Bounds(0, LONGEST_CLIP_SECONDS)  # a prepared folder was cut to its bounds already


@dataclass(frozen=True, kw_only=True)
class Joins:
    """The clips that each example is made of: example i has `rows[edges[i] : edges[i + 1]]` of `corpus`."""

    corpus: "ClipSet"
    rows: Rows
    edges: Rows


@dataclass(frozen=True, kw_only=True)
class ClipSet:
    """One split of one corpus, with what the model is to predict for each clip.

    This class holds prepared clips. `StreamedClips` has the same interface over shards.
    """

    is_streamed: ClassVar[bool] = False  # if so, a clip's audio is first seen when its batch is loaded
    name: str
    location: Path | str  # a Hub id is a string
    clips: Dataset
    seconds: Lengths
    targets: Sequence[str]  # normalised text, or class labels
    # Every column but the audio, before any selection. A selected Dataset reads a column row by row.
    all_columns: pa.Table
    rows: Rows | None = None  # of all_columns; None is all
    bounds: Bounds = _ANY_LENGTH  # those that apply unless the recipe sets others
    in_use: Sequence[InUse] = ()  # of its folders in the cache
    probability: float | None = None  # as the recipe gives it
    balance: Balance | None = None
    share: float | None = None  # of the run, once balance_by has been applied
    rejected: Sequence[str] = ()  # the id, or else the file and line, of rows that became no clip
    too_long: Sequence[str] = ()  # those of them that were over max_seconds
    unheard: Sequence[dict[str, Any]] = ()  # the columns of those whose audio is missing or damaged
    dropped: Sequence[dict[str, Any]] = ()  # the columns of the clips that corrections have dropped
    selection: Sequence[str] = ()  # how clips to score were chosen, in words, if some were left out
    is_reselected: bool = False  # whether the releases before these rules may have taken other clips
    overlapping: Sequence[tuple[str, str]] = ()  # each clip that was taken out, with its held-out twin
    held_out_sound: SoundIndex | None = None  # what streamed clips are checked against as they load
    split_folders: Sequence[Path] = ()  # the prepared splits that all_columns lays end to end
    max_speeds: Lengths | float = 1.0  # the highest speed perturbation at which each clip can be aligned
    crop_seconds: float | None = None  # the most of a clip that the model hears at once
    window_seconds: float | None = None  # if the model pads what it hears to windows of this length
    offsets: Counts | None = None  # the first sample of each row, where the rows are windows of clips
    joins: Joins | None = None  # if the rows are joined clips; a row has its first clip's columns

    @property
    def unjoined(self) -> "ClipSet":
        return self.joins.corpus if self.joins else self

    @property
    def clip_counts(self) -> Counts:
        """The number of clips in each row."""
        return np.diff(self.joins.edges) if self.joins else np.broadcast_to(1, self.seconds.shape)

    @property
    def scale(self) -> float:
        """How many times as large the corpus is as these clips, which of a streamed one may be a sample."""
        return 1.0

    @property
    def known_columns(self) -> pa.Table | None:
        """The columns of the whole corpus, if they can be read without its audio."""
        return self.all_columns

    @property
    def known_targets(self) -> Iterable[str]:
        """All the targets that can be read without the audio."""
        return self.targets

    @property
    def whole_targets(self) -> Sequence[str] | None:
        """The targets of the whole corpus, unless only those of a sample are at hand."""
        return self.targets

    @property
    def model_labelled(self) -> Mask:
        is_labelled = model_labelled(self.all_columns)
        return is_labelled if self.rows is None else is_labelled[self.rows]

    @property
    def corrected_ids(self) -> list[str]:
        if BEFORE_COLUMN not in self.all_columns.column_names:
            return []
        return self.array("id").filter(self.array(BEFORE_COLUMN).is_valid()).to_pylist()

    @property
    def unusable_rows(self) -> Sequence[LeftOut]:
        """The rows that became no clip, and that no prepared folder lists."""
        return ()

    @property
    def samples(self) -> Counts:
        return np.rint(self.seconds * SAMPLE_RATE).astype(np.int64)

    @property
    def first_samples(self) -> Counts:
        return np.zeros(len(self.seconds), np.int64) if self.offsets is None else self.offsets

    @property
    def crop_samples(self) -> int | None:
        return round(self.crop_seconds * SAMPLE_RATE) if self.crop_seconds else None

    @property
    def played_seconds(self) -> Lengths:
        """The length of each clip in a batch, where a long one is cropped."""
        return np.minimum(self.seconds, self.crop_seconds) if self.crop_seconds else self.seconds

    @property
    def padded_seconds(self) -> Lengths:
        """What each row takes of a batch's budget."""
        if not self.window_seconds:
            return self.played_seconds
        return np.maximum(np.ceil(self.seconds / self.window_seconds), 1) * self.window_seconds

    @property
    def teachers(self) -> Counter[str]:
        """How many of the clips each model labelled."""
        columns = [
            name for name in (TEACHER_COLUMN, CONFIDENCE_COLUMN) if name in self.all_columns.column_names
        ]
        return count_teachers(pa.table({name: self.array(name) for name in columns}))

    def array(self, column: str) -> pa.ChunkedArray:
        values = self.all_columns[column]
        return values if self.rows is None else take(values, self.rows)

    def column(self, column: str) -> list[Any]:
        return self.array(column).to_pylist()

    def values(self, column: str) -> Iterator[Any]:
        """Yield what `column` returns, without holding it all."""
        return iterate(self.all_columns[column], self.rows)

    def keep_targets(self, targets: Iterable[str]) -> Sequence[str]:
        """Return texts in the form in which this kind of corpus holds them."""
        return list(targets)

    def group_names(self, column: str) -> list[str]:
        """Return each clip's value of a column, as a name. A corpus may lack the column altogether."""
        if column not in self.all_columns.column_names:
            return [NO_GROUP] * len(self.seconds)
        return group_names(self.array(column))

    def select(self, rows: Sequence[int] | Rows) -> Self:
        """Return these rows. No audio is read or copied."""
        rows = np.asarray(rows, np.intp)
        return replace(
            self,
            clips=self._select_audio(rows),
            seconds=self.seconds[rows],
            targets=self._select_targets(rows),
            rows=rows if self.rows is None else self.rows[rows],
            max_speeds=self.max_speeds[rows] if isinstance(self.max_speeds, np.ndarray) else self.max_speeds,
        )

    def in_windows(self) -> "ClipSet":
        """Return a row for each window of each clip, or the clips themselves if none is cropped."""
        if not self.crop_samples or self.samples.max() <= self.crop_samples:
            return self
        clips, offsets, _ = place_windows(self.samples, self.crop_samples)
        return replace(self.select(clips), seconds=self.played_seconds[clips], offsets=offsets)

    def reader(self) -> ClipReader:
        return PreparedReader(self)

    def hashes(self) -> dict[str, str]:
        """Return hashes of the clips, their targets and their audio. Stored runs depend on them."""
        # The size of a FLAC file follows its sound, and is known without reading it.
        chunks = self.clips.data.column("audio").chunks
        flac_sizes = [pc.binary_length(chunk.field("bytes")).to_numpy() for chunk in chunks]
        return {
            "clips": short_hash(json.dumps(self.column("id")).encode()),
            "transcripts": short_hash(json.dumps(self.targets).encode()),
            "audio": short_hash(np.concatenate([self.seconds, *flac_sizes]).astype("<f8").tobytes()),
        }

    def for_holding_out(self) -> Self:
        """Return the clips that dev may be chosen from, with their lengths known."""
        return self

    def may_hold_out(self) -> Mask:
        return np.ones(len(self.seconds), bool)

    def unmeasured_rows(self) -> pa.Table | None:
        """Return the columns of the corpus's further clips, whose speakers a dev split must not share."""
        return None

    def held_out_caveat(self) -> str:
        """Return what the log must add to how dev was chosen."""
        return ""

    def without(self, rows: Rows) -> Self:
        return self.select(np.delete(np.arange(len(self.seconds)), rows))

    def as_prepared(self) -> "ClipSet | None":
        """Return the clips with their audio at hand, as evaluation needs it, or None if none has any."""
        return self

    def _select_audio(self, rows: Rows) -> Dataset:
        return self.clips.select(rows, keep_in_memory=True)

    def _select_targets(self, rows: Rows) -> Sequence[str]:
        if isinstance(self.targets, MappedTexts):
            return self.targets.select(rows)
        return np.array(self.targets, object)[rows].tolist() if self.targets else []


AnyClipSet = TypeVar("AnyClipSet", bound=ClipSet)


def short_hash(content: bytes) -> str:
    return digest_bytes(content)[:16]
