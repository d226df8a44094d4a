"""From the speech in a recording to labelled clips."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from klaam_pipeline.audio import SAMPLE_RATE, Samples
from klaam_pipeline.inference import speech
from klaam_pipeline.inference.decoder import AnyDecoder
from klaam_pipeline.inference.transcript import Transcript
from klaam_pipeline.inference.whisper_decoder import MAX_PAUSE_SECONDS, WhisperDecoder, WhisperTranscript
from klaam_pipeline.pauses import join_words, split_to_length
from klaam_pipeline.prepare.slicing import Bounds
from klaam_pipeline.pseudo_labels.confidence import confidence_of, transcribe_each
from klaam_pipeline.pseudo_labels.hallucinations import find_hallucination
from klaam_pipeline.scoring import edits
from klaam_pipeline.segment import Reason, Word
from klaam_pipeline.text.normalization import normalize

_MARGIN_SECONDS = 0.25  # of a pause, kept on each side of a clip
_SLACK_SECONDS = 0.002  # keeps the rounding of times from taking a clip past its bound

Owner = TypeVar("Owner")


@dataclass(frozen=True, kw_only=True)
class Piece:
    """Speech between two pauses."""

    start: float  # seconds into the recording
    samples: Samples
    speech_seconds: float  # without its pauses and margins
    starts_in_speech: bool = False
    ends_in_speech: bool = False
    channel: int | None = None  # None for the mix

    @property
    def end(self) -> float:
        return self.start + len(self.samples) / SAMPLE_RATE


@dataclass(frozen=True, kw_only=True)
class PseudoLabelledClip:
    """A span of a recording with its teacher's text, or with the reason why it is of no use."""

    start: float
    end: float
    text: str = ""
    confidence: float = 0.0
    words: Sequence[Word] = ()  # only from a CTC teacher, in seconds into the recording
    disagreement: float | None = None
    fault: tuple[Reason, str] | None = None


@dataclass(frozen=True)
class PseudoLabeller(Generic[Owner]):
    """A teacher, and perhaps a second model that checks it."""

    teacher: AnyDecoder
    checker: AnyDecoder | None
    bounds: Bounds

    def find_pieces(self, stretch: speech.Stretch, starts_in_speech: bool) -> Iterator[Piece]:
        """Yield the utterances of a stretch. Only speech without any pause can be longer than the bounds."""
        longest = min(self.bounds.max_seconds - _SLACK_SECONDS, self.teacher.window_seconds)
        margin = min(_MARGIN_SECONDS, longest / 8)
        groups = speech.group_utterances(stretch.runs, longest - 2 * margin)
        if isinstance(self.teacher, WhisperDecoder):  # a short clip would cost it as much as a long one
            groups = speech.pack(groups, longest - 2 * margin, MAX_PAUSE_SECONDS)
        for runs, (start, end) in zip(
            groups, speech.with_margins(groups, stretch.seconds, margin), strict=True
        ):
            yield Piece(
                start=stretch.first_sample / SAMPLE_RATE + start,
                samples=stretch.cut(start, end).copy(),  # or else it would keep the whole stretch in memory
                speech_seconds=sum(run.end - run.start for run in runs),
                starts_in_speech=starts_in_speech and start == 0,
                ends_in_speech=stretch.ends_in_speech and end == stretch.seconds,
            )

    def label_each(
        self, pieces: Iterable[tuple[Owner, Piece]]
    ) -> Iterator[tuple[Owner, Piece, list[PseudoLabelledClip]]]:
        """Yield each piece with its clips, in order. `Owner` is whatever the caller needs back."""
        waiting: deque[tuple[Owner, Piece]] = deque()

        def audio() -> Iterator[Samples]:
            for owner, piece in pieces:
                waiting.append((owner, piece))
                yield piece.samples

        for transcript in transcribe_each(self.teacher, audio()):
            owner, piece = waiting.popleft()
            if isinstance(transcript, WhisperTranscript):
                yield owner, piece, [self._from_whisper(piece, transcript)]
            else:
                yield owner, piece, self._from_words(piece, transcript)

    def check(self, labelled: Sequence[tuple[Piece, list[PseudoLabelledClip]]]) -> None:
        """Give each sound clip the CER of the second model's text against the teacher's, in place."""
        places = [
            (piece, clips, index)
            for piece, clips in labelled
            for index, clip in enumerate(clips)
            if not clip.fault
        ]
        if self.checker is None or not places:
            return
        audio = (_samples_of(clips[index], piece) for piece, clips, index in places)
        for (_, clips, index), other in zip(places, transcribe_each(self.checker, audio), strict=True):
            counts = edits.count_characters(
                normalize(clips[index].text, "folded"), normalize(other.text, "folded")
            )
            clips[index] = replace(clips[index], disagreement=round(counts.errors / max(counts.length, 1), 4))

    def _from_whisper(self, piece: Piece, transcript: WhisperTranscript) -> PseudoLabelledClip:
        fault = self.bounds.fault(round(piece.end - piece.start, 3))
        if (fault and fault[0] == Reason.TOO_LONG) or piece.starts_in_speech or piece.ends_in_speech:
            fault = Reason.TOO_LONG, "has no pause within max_seconds; raise that, or use a CTC teacher"
        return PseudoLabelledClip(
            start=round(piece.start, 3),
            end=round(piece.end, 3),
            text=transcript.text,
            confidence=confidence_of(transcript),
            fault=fault or find_hallucination(transcript, piece.speech_seconds),
        )

    def _from_words(self, piece: Piece, transcript: Transcript) -> list[PseudoLabelledClip]:
        """Return the piece as a clip, or if it is too long as several that are cut between words."""
        words: Sequence[Word] = transcript.words
        start, end = 0.0, piece.end - piece.start
        # A word at an edge that is not a pause may be only half a word.
        if piece.starts_in_speech and len(words) > 1:
            start, words = (words[0].end + words[1].start) / 2, words[1:]
        if piece.ends_in_speech and len(words) > 1:
            end, words = (words[-2].end + words[-1].start) / 2, words[:-1]
        if not words:
            fault = Reason.NO_TEXT, "the teacher hears no word in it"
            return [PseudoLabelledClip(start=round(piece.start, 3), end=round(piece.end, 3), fault=fault)]
        groups = [words]
        spans = [(start, end)]
        if end - start > self.bounds.max_seconds - _SLACK_SECONDS:
            margin = min(_MARGIN_SECONDS, self.bounds.max_seconds / 8)
            longest = self.bounds.max_seconds - 2 * margin - _SLACK_SECONDS
            groups = list(split_to_length(words, min(1.0, longest), longest))
            spans = [(max(first, start), last) for first, last in speech.with_margins(groups, end, margin)]
        return [
            self._clip(piece.start, group, span, confidence_of(transcript, span))
            for group, span in zip(groups, spans, strict=True)
        ]

    def _clip(
        self, offset: float, words: Sequence[Word], span: speech.Span, confidence: float
    ) -> PseudoLabelledClip:
        start, end = (round(offset + seconds, 3) for seconds in span)
        return PseudoLabelledClip(
            start=start,
            end=end,
            text=join_words(words),
            confidence=confidence,
            words=[
                replace(word, start=round(offset + word.start, 3), end=round(offset + word.end, 3))
                for word in words
            ],
            fault=self.bounds.fault(round(end - start, 3)),
        )


def _samples_of(clip: PseudoLabelledClip, piece: Piece) -> Samples:
    first = max(round((clip.start - piece.start) * SAMPLE_RATE), 0)
    return piece.samples[first : round((clip.end - piece.start) * SAMPLE_RATE)]
