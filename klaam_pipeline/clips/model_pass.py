"""Splitting and scoring clips with a model that is handed in, so that this package needs no torch."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from statistics import median
from typing import NamedTuple, Protocol

from klaam_pipeline.audio import SAMPLE_RATE, Samples
from klaam_pipeline.clips.slicing import Bounds, Clip
from klaam_pipeline.errors import InputError
from klaam_pipeline.segment import Reason, Rejection

_SCORED_AT_ONCE = 64
_POOR_FIT = 0.2  # a recording's median score; see docs/alignment.md


class Piece(NamedTuple):
    start: float  # seconds into the clip
    end: float
    text: str


class ClipAligner(Protocol):
    name: str
    dtype: str

    def split(self, samples: Samples, text: str, bounds: Bounds) -> list[Piece]: ...

    def score(self, clips: Sequence[Samples], texts: Sequence[str]) -> list[float]: ...


@dataclass(frozen=True)
class ModelPass:
    aligner: ClipAligner
    min_score: float = 0.0

    def __post_init__(self) -> None:
        if not 0 <= self.min_score <= 1:
            raise InputError(f"min_align_score is {self.min_score:g}; give a number from 0 to 1")

    def refine(self, results: Iterable[Clip | Rejection], bounds: Bounds) -> Iterator[Clip | Rejection]:
        """Clips of any length become clips within `bounds`, each with a score."""
        fitted = (piece for result in results for piece in self._fitted(result, bounds))
        while some := list(islice(fitted, _SCORED_AT_ONCE)):
            yield from (result for result in some if isinstance(result, Rejection))
            clips = [result for result in some if isinstance(result, Clip)]
            scores = self.aligner.score([c.samples for c in clips], [c.segment.references[0] for c in clips])
            for clip, score in zip(clips, scores, strict=True):
                if score < self.min_score:
                    yield clip.segment.reject(Reason.MISALIGNED, describe_low_score(score, self.min_score))
                else:
                    yield replace(clip, align_score=score)

    def _fitted(self, clip: Clip | Rejection, bounds: Bounds) -> Iterator[Clip | Rejection]:
        if isinstance(clip, Rejection) or len(clip.samples) / SAMPLE_RATE <= bounds.max_seconds:
            yield clip
            return
        whole = clip.segment
        try:
            pieces = self.aligner.split(clip.samples, whole.references[0], bounds)
        except UnalignableError as error:
            yield whole.reject(Reason.MISALIGNED, f"is over max_seconds, and cannot be split: {error}")
            return
        for number, piece in enumerate(pieces, start=1):
            start, end = (round(whole.start + seconds, 6) for seconds in (piece.start, piece.end))
            segment = replace(
                whole, id=f"{whole.id}_part{number}", start=start, end=end, references=(piece.text,)
            )
            # A copy, or else each piece that waits to be scored would hold on to the whole.
            samples = clip.samples[round(piece.start * SAMPLE_RATE) : round(piece.end * SAMPLE_RATE)].copy()
            fault = bounds.fault(len(samples) / SAMPLE_RATE)
            yield segment.reject(*fault) if fault else Clip(segment, end, samples)


class UnalignableError(InputError):
    """A text that cannot be laid over its audio at all."""


def describe_low_score(score: float, least: float) -> str:
    return f"has an align_score of {score:g}, under min_align_score ({least:g}); check its text and times"


def describe_scores(scores: Sequence[tuple[str, float]]) -> list[str]:
    """From the recording and the score of each clip that is kept."""
    by_recording = defaultdict(list)
    for recording, score in scores:
        by_recording[recording].append(score)
    ordered = sorted(score for _, score in scores)
    notes = [f"align_score: median {median(ordered):.2f}, tenth percentile {ordered[len(ordered) // 10]:.2f}"]
    if poor := [name for name, own in by_recording.items() if len(own) > 2 and median(own) < _POOR_FIT]:
        named = ", ".join(poor[:10]) + f" and {len(poor) - 10:,} more" * (len(poor) > 10)
        notes.append(f"Recordings in which most clips fit badly: {named}. If their times are off, use align")
    return notes
