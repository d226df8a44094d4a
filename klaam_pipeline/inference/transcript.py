"""The results of transcribing and of aligning: words with their times."""

from collections.abc import Iterable
from dataclasses import dataclass

from klaam_pipeline.segment import Word


def join_words(words: Iterable[Word]) -> str:
    return " ".join(word.text for word in words)


@dataclass(frozen=True)
class Transcript:
    """The words of one recording, as `Recognizer.transcribe` returns them.

    Attributes:
        words: The words in order, each with `text`, `start`, `end` and `confidence`.
        seconds: The length of the recording.
        text: The words, joined by spaces.

    Example:
        >>> transcript = recognizer.transcribe("episode.mp3")
        >>> doubtful = [word for word in transcript.words if word.confidence < 0.5]
    """

    words: tuple[Word, ...]
    seconds: float

    @property
    def text(self) -> str:
        return join_words(self.words)


@dataclass(frozen=True)
class AlignedUtterance:
    """A span of an aligned recording that is short enough to train on.

    Attributes:
        start: Seconds into the recording at which it begins, up to 0.3 s before its first word.
        end: Seconds into the recording at which it ends, up to 0.3 s after its last word.
        words: Its words, with times that count from the start of the recording.
        score: From 0 to 1, how well the text fits the audio. It is 1 where greedy decoding gives this
            text. A weak model gives correct text a low score too.
        is_spoken: False if the score is so low that the text was probably never said. Do not train on it.
        text: The words, joined by spaces.

    Example:
        >>> utterance = recognizer.align(samples, text).utterances[0]
        >>> clip = samples[round(utterance.start * 16_000) : round(utterance.end * 16_000)]
    """

    start: float
    end: float
    words: tuple[Word, ...]
    score: float
    is_spoken: bool = True

    @property
    def text(self) -> str:
        return join_words(self.words)


@dataclass(frozen=True)
class Alignment(Transcript):
    """A known transcript with times, as `Recognizer.align` returns it.

    Attributes:
        words: Every word as it was written, each with `text`, `start`, `end` and `confidence`.
        seconds: The length of the recording.
        text: The words, joined by spaces.
        utterances: The same words, grouped at pauses and line breaks. Speech that has no text lies
            outside every utterance.

    Example:
        >>> alignment = recognizer.align("lecture.mp3", text)
        >>> trusted = [utterance for utterance in alignment.utterances if utterance.score > 0.5]
    """

    utterances: tuple[AlignedUtterance, ...]
