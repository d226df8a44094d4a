"""One split of one corpus, as training and evaluation use it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from datasets import Dataset

from klaam_pipeline.sampling.bucketing import Lengths


@dataclass(frozen=True)
class ClipSet:
    """One split of one corpus, with its text as the model sees it."""

    name: str
    clips: Dataset
    seconds: Lengths
    texts: list[str]
    probability: float | None = None
    rejected: Sequence[str] = ()  # the id, or else the file and line, of rows that became no clip
    too_long: Sequence[str] = ()  # those of them that were over max_seconds
    max_speeds: Lengths | float = 1.0  # the highest speed perturbation at which each clip can be aligned

    def select(self, rows: Sequence[int]) -> "ClipSet":
        """Return these rows. No audio is read or copied."""
        return replace(
            self,
            clips=self.clips.select(rows, keep_in_memory=True),
            seconds=self.seconds[rows],
            texts=[self.texts[row] for row in rows],
        )
