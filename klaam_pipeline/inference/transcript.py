"""A transcript with word times."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Word:
    text: str
    start: float  # seconds
    end: float
    confidence: float  # the geometric mean of its frames' probabilities


@dataclass(frozen=True)
class Transcript:
    words: tuple[Word, ...]
    seconds: float  # of the recording

    @property
    def text(self) -> str:
        return " ".join(word.text for word in self.words)
