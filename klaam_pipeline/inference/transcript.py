"""The results of transcribing and of aligning: words with their times."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from klaam_pipeline.config.options import CueLimits
from klaam_pipeline.inference import subtitles
from klaam_pipeline.inference.subtitles import Passage, ShownCue
from klaam_pipeline.pauses import join_words, split_at_long_pauses
from klaam_pipeline.segment import Word


@dataclass(frozen=True)
class Transcript:
    """The words of one recording, as `Recognizer.transcribe` returns them.

    Attributes:
        words: The words in order, each with `text`, `start`, `end` and `confidence`.
        seconds: The length of the recording.
        text: The words, joined by spaces.
        channels: The transcript of each channel, by its number from 1, if they were heard one by one.
            Where two people speak at once, `words` has the phrase of one and then that of the other.

    Example:
        >>> transcript = recognizer.transcribe("episode.mp3")
        >>> doubtful = [word for word in transcript.words if word.confidence < 0.5]
    """

    words: tuple[Word, ...]
    seconds: float
    channels: Mapping[int, "Transcript"] = field(default_factory=dict, kw_only=True, repr=False, hash=False)

    @property
    def text(self) -> str:
        return join_words(self.words)

    def to_srt(self, **limits: Any) -> str:
        """Return SRT subtitles. The keywords are `max_line_length`, `max_cue_seconds` and `reading_speed`."""
        return subtitles.to_srt(self._cues(CueLimits(**limits)))

    def to_vtt(self, **limits: Any) -> str:
        """Return WebVTT subtitles. The keywords are those of `to_srt`."""
        return subtitles.to_vtt(self._cues(CueLimits(**limits)))

    def _cues(self, limits: CueLimits) -> list[ShownCue]:
        sides = self.channels.values() or [self]
        cues = (cue for side in sides for cue in subtitles.make_cues(side._passages(), limits))
        return sorted(cues, key=lambda cue: cue.start)

    def _passages(self) -> list[Passage]:
        return [Passage(self.words, 0.0, self.seconds)]


def join_channels(channels: Mapping[int, Transcript]) -> Transcript:
    """Return the transcript of a whole recording, with its channels' phrases in the order of their starts."""
    phrases = [
        side.words[run]
        for side in channels.values()
        for run in split_at_long_pauses(side.words, lambda seconds: seconds >= subtitles.CUE_PAUSE_SECONDS)
    ]
    words = tuple(word for phrase in sorted(phrases, key=lambda phrase: phrase[0].start) for word in phrase)
    return Transcript(words, max(side.seconds for side in channels.values()), channels=channels)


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

    def _passages(self) -> list[Passage]:
        # A cue stays inside its utterance, since there may be speech without text beyond it.
        return [Passage(utterance.words, utterance.start, utterance.end) for utterance in self.utterances]
