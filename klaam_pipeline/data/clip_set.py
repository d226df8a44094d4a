"""One split of one corpus, as training and evaluation use it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset

from klaam_pipeline.audio import SAMPLE_RATE
from klaam_pipeline.clips.groups import group_names
from klaam_pipeline.clips.teachers import CONFIDENCE_COLUMN, TEACHER_COLUMN, count_teachers
from klaam_pipeline.config.selection import Balance
from klaam_pipeline.sampling.bucketing import Lengths, Rows
from klaam_pipeline.sampling.windows import Counts, place_windows
from klaam_pipeline.segment import NO_GROUP


@dataclass(frozen=True, kw_only=True)
class ClipSet:
    """One split of one corpus, with what the model is to predict for each clip."""

    name: str
    location: Path | str  # a Hub id is a string
    clips: Dataset
    seconds: Lengths
    targets: list[str]  # normalised text, or class labels
    # Every column but the audio, before any selection. A selected Dataset reads a column row by row.
    all_columns: pa.Table
    rows: Rows | None = None  # of all_columns; None is all
    probability: float | None = None  # as the recipe gives it
    balance: Balance | None = None
    share: float | None = None  # of the run, once balance_by has been applied
    rejected: Sequence[str] = ()  # the id, or else the file and line, of rows that became no clip
    too_long: Sequence[str] = ()  # those of them that were over max_seconds
    max_speeds: Lengths | float = 1.0  # the highest speed perturbation at which each clip can be aligned
    crop_seconds: float | None = None  # the most of a clip that the model hears at once
    offsets: Counts | None = None  # the first sample of each row, where the rows are windows of clips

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
    def teachers(self) -> Counter[str]:
        """How many of the clips each model labelled."""
        columns = [
            name for name in (TEACHER_COLUMN, CONFIDENCE_COLUMN) if name in self.all_columns.column_names
        ]
        return count_teachers(pa.table({name: self.array(name) for name in columns}))

    def array(self, column: str) -> pa.ChunkedArray:
        values = self.all_columns[column]
        return values if self.rows is None else values.take(self.rows)

    def column(self, column: str) -> list[Any]:
        return self.array(column).to_pylist()

    def group_names(self, column: str) -> list[str]:
        """Return each clip's value of a column, as a name. A corpus may lack the column altogether."""
        if column not in self.all_columns.column_names:
            return [NO_GROUP] * len(self.seconds)
        return group_names(self.array(column))

    def select(self, rows: Sequence[int] | Rows) -> "ClipSet":
        """Return these rows. No audio is read or copied."""
        rows = np.asarray(rows, np.intp)
        return replace(
            self,
            clips=self.clips.select(rows, keep_in_memory=True),
            seconds=self.seconds[rows],
            targets=[self.targets[row] for row in rows.tolist()] if self.targets else [],
            rows=rows if self.rows is None else self.rows[rows],
            max_speeds=self.max_speeds[rows] if isinstance(self.max_speeds, np.ndarray) else self.max_speeds,
        )

    def in_windows(self) -> "ClipSet":
        """Return a row for each window of each clip, or the clips themselves if none is cropped."""
        if not self.crop_samples or self.samples.max() <= self.crop_samples:
            return self
        clips, offsets, _ = place_windows(self.samples, self.crop_samples)
        return replace(self.select(clips), seconds=self.played_seconds[clips], offsets=offsets)
