"""A teacher's confidence in a clip, and the threshold that a dev set suggests for it."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from klaam_pipeline.audio import Samples
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.evaluation.evaluate import read_longest_first
from klaam_pipeline.inference.alphabet import Emissions
from klaam_pipeline.inference.chunking import stream_each
from klaam_pipeline.inference.decoder import AnyDecoder, Decoder
from klaam_pipeline.inference.speech import Span
from klaam_pipeline.inference.transcript import Transcript
from klaam_pipeline.report.pseudo_label_page import DevClip, error_curve
from klaam_pipeline.scoring import edits
from klaam_pipeline.segment import Word

_WANTED_SHARE_OF_CER = 0.75
_MIN_KEPT_SHARE = 1 / 3  # of the dev set's characters


@dataclass(frozen=True)
class CTCTranscript(Transcript):
    """A transcript with how much its model hesitated in each frame."""

    entropies: NDArray[np.float32]  # (frames,), in nats
    frame_seconds: float


def transcribe_each(teacher: AnyDecoder, clips: Iterable[Samples]) -> Iterator[Transcript]:
    """Yield each clip's transcript, with all that `confidence_of` needs."""
    recordings = ([clip] for clip in clips)
    if not isinstance(teacher, Decoder):
        for transcript in teacher.transcribe_each(recordings, vad=False):
            assert isinstance(transcript, Transcript), "the clips are decoded already"
            yield transcript
        return
    for stream in stream_each(teacher.model, recordings, teacher.window_seconds, vad=False):
        pieces = list(stream)
        yield CTCTranscript(
            words=tuple(teacher.decode_stream(pieces)),
            seconds=stream.seconds,
            entropies=np.concatenate([frame_entropies(piece) for piece in pieces]),
            frame_seconds=teacher.model.alphabet.frame_seconds,
        )


def frame_entropies(emissions: Emissions) -> NDArray[np.float32]:
    return -(np.exp(emissions) * emissions).sum(-1)


def confidence_of(transcript: Transcript, span: Span | None = None) -> float:
    """Return a number from 0 to 1 for a transcript, or for the words in a span of it.

    For a CTC model it is exp(-entropy per letter), over all frames. The letters' own probabilities would say
    nothing of a letter that was nearly written in a blank frame. For Whisper it is the geometric mean of the
    tokens' probabilities.
    """
    start, end = span or (0.0, transcript.seconds)
    words = [word for word in transcript.words if start <= (word.start + word.end) / 2 <= end]
    letters = sum(len(word.text) for word in words)
    if not letters:
        return 0.0
    if isinstance(transcript, CTCTranscript):
        first, last = (round(seconds / transcript.frame_seconds) for seconds in (start, end))
        doubt = float(transcript.entropies[first:last].sum())
    else:
        doubt = _surprisal(words)
    return round(math.exp(-doubt / letters), 4)


def _surprisal(words: Sequence[Word]) -> float:
    return -sum(len(word.text) * math.log(max(word.confidence, 1e-4)) for word in words)


def measure_dev_clips(teacher: AnyDecoder, corpus: ClipSet) -> list[DevClip]:
    """Return the confidence and the errors of each clip for which the teacher would give a label."""
    clips = []
    references = corpus.column("text")
    rows, samples = read_longest_first(corpus)
    for row, transcript in zip(rows, transcribe_each(teacher, samples), strict=True):
        counts = edits.count_characters(teacher.rules(references[row]), teacher.rules(transcript.text))
        if transcript.words and counts.length:
            clips.append((confidence_of(transcript), counts.errors, counts.length))
    return clips


def suggest_threshold(dev_clips: list[DevClip]) -> float | None:
    """Return the lowest threshold that takes a quarter off the CER, or else the best that keeps a third."""
    curve = [point for point in error_curve(dev_clips) if point.kept_share >= _MIN_KEPT_SHARE]
    if not curve:
        return None
    good = [point for point in curve if point.cer <= _WANTED_SHARE_OF_CER * curve[0].cer]
    return (good[0] if good else min(curve, key=lambda point: point.cer)).threshold
