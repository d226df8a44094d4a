"""Splitting and scoring clips with a model that is handed in, so that this package needs no torch."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from statistics import median
from typing import NamedTuple, Protocol

from klaam_pipeline.audio import SAMPLE_RATE, Samples
from klaam_pipeline.errors import InputError
from klaam_pipeline.prepare.slicing import Bounds, Clip
from klaam_pipeline.segment import Reason, Rejection

_SCORED_AT_ONCE = 64
_POOR_MEDIAN_SCORE = 0.2  # of a recording; see docs/guides/labelling.md
_MAX_NAMED = 10  # recordings in a note


class UnalignableError(InputError):
    """A text that cannot be aligned with its audio at all."""


class Piece(NamedTuple):
    """A part of a long clip, with its words."""

    start: float  # seconds into the clip
    end: float
    text: str


class ClipAligner(Protocol):
    """What ModelPass needs of a forced aligner."""

    name: str
    dtype: str

    def split(self, samples: Samples, text: str, bounds: Bounds) -> list[Piece]: ...

    def score(self, clips: Sequence[Samples], texts: Sequence[str]) -> list[float]: ...


@dataclass(frozen=True)
class ModelPass:
    """A pass over cut clips that splits the long ones, and rejects those that score under `min_score`."""

    aligner: ClipAligner
    min_score: float = 0.0

    def __post_init__(self) -> None:
        if not 0 <= self.min_score <= 1:
            raise InputError(f"min_align_score is {self.min_score:g}; give a number from 0 to 1")

    def refine(self, results: Iterable[Clip | Rejection], bounds: Bounds) -> Iterator[Clip | Rejection]:
        """Turn clips of any length into clips within `bounds`, each with an alignment score."""
        pieces = chain.from_iterable(self._split_if_long(result, bounds) for result in results)
        while batch := list(islice(pieces, _SCORED_AT_ONCE)):
            yield from (result for result in batch if isinstance(result, Rejection))
            clips = [result for result in batch if isinstance(result, Clip)]
            texts = [clip.segment.references[0] for clip in clips]
            scores = self.aligner.score([clip.samples for clip in clips], texts)
            for clip, score in zip(clips, scores, strict=True):
                if score < self.min_score:
                    yield clip.segment.reject(Reason.MISALIGNED, describe_low_score(score, self.min_score))
                else:
                    yield replace(clip, align_score=score)

    def _split_if_long(self, clip: Clip | Rejection, bounds: Bounds) -> Iterator[Clip | Rejection]:
        if isinstance(clip, Rejection) or clip.seconds <= bounds.max_seconds:
            yield clip
            return
        whole = clip.segment
        try:
            pieces = self.aligner.split(clip.samples, whole.references[0], bounds)
        except UnalignableError as error:
            yield whole.reject(Reason.MISALIGNED, f"is over max_seconds, and cannot be split: {error}")
            return
        for number, piece in enumerate(pieces, start=1):
            start = round(whole.start + piece.start, 6)
            end = round(whole.start + piece.end, 6)
            segment = replace(
                whole, id=f"{whole.id}_part{number}", start=start, end=end, references=(piece.text,)
            )
            # A copy, or else each piece that waits to be scored would keep the whole clip in memory.
            samples = clip.samples[round(piece.start * SAMPLE_RATE) : round(piece.end * SAMPLE_RATE)].copy()
            fault = bounds.fault(len(samples) / SAMPLE_RATE)
            yield (
                segment.reject(*fault)
                if fault
                else replace(clip, segment=segment, end=end, samples=samples, flac=None)
            )


def describe_low_score(score: float, min_score: float) -> str:
    return f"has an align_score of {score:g}, under min_align_score ({min_score:g}); check its text and times"


def describe_scores(recordings: Sequence[str], scores: Sequence[float]) -> list[str]:
    """Return notes on the alignment scores, from the recording and the score of each clip."""
    ordered = sorted(scores)
    notes = [f"align_score: median {median(ordered):.2f}, tenth percentile {ordered[len(ordered) // 10]:.2f}"]
    by_recording = defaultdict(list)
    for recording, score in zip(recordings, scores, strict=True):
        by_recording[recording].append(score)
    misaligned = [
        recording
        for recording, clip_scores in by_recording.items()
        if len(clip_scores) > 2 and median(clip_scores) < _POOR_MEDIAN_SCORE
    ]
    if misaligned:
        names = ", ".join(misaligned[:_MAX_NAMED])
        if len(misaligned) > _MAX_NAMED:
            names += f" and {len(misaligned) - _MAX_NAMED:,} more"
        notes.append(f"Recordings in which most clips fit badly: {names}. If their times are off, use align")
    return notes
