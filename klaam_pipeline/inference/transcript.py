"""A transcript with word times."""

from dataclasses import dataclass

from klaam_pipeline.segment import Word


@dataclass(frozen=True)
class Transcript:
    words: tuple[Word, ...]
    seconds: float  # of the recording

    @property
    def text(self) -> str:
        return " ".join(word.text for word in self.words)
