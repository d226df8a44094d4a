"""Cutting the segments of one recording in a single pass."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from klaam_pipeline import audio
from klaam_pipeline.audio import SAMPLE_RATE, AudioError, Samples
from klaam_pipeline.errors import InputError
from klaam_pipeline.segment import Reason, Rejection, Segment

DEFAULT_MIN_SECONDS = 0.3
DEFAULT_MAX_SECONDS = 20.0
LONGEST_CLIP_SECONDS = 3600.0
OVERRUN_SECONDS = 0.25  # a segment may end this far past its recording, and is then clamped


@dataclass(frozen=True)
class Bounds:
    """The shortest and the longest clip to keep."""

    min_seconds: float = DEFAULT_MIN_SECONDS
    max_seconds: float = DEFAULT_MAX_SECONDS

    def __post_init__(self) -> None:
        if not 0 <= self.min_seconds <= self.max_seconds <= LONGEST_CLIP_SECONDS or not self.max_seconds:
            raise InputError(
                f"min_seconds is {self.min_seconds:g} and max_seconds is {self.max_seconds:g}; "
                f"they must be in that order, between 0 and {LONGEST_CLIP_SECONDS:g}"
            )

    def overridden(self, min_seconds: float | None, max_seconds: float | None) -> "Bounds":
        """Return these bounds, with those that are not None in their place."""
        return Bounds(
            self.min_seconds if min_seconds is None else min_seconds,
            self.max_seconds if max_seconds is None else max_seconds,
        )

    def fault(self, seconds: float) -> tuple[Reason, str] | None:
        """Return the reason and the message for a length that is out of bounds."""
        if seconds < self.min_seconds or seconds <= 0:
            return (
                Reason.TOO_SHORT,
                f"lasts {seconds:g} s, under min_seconds ({self.min_seconds:g}); lower that to keep it",
            )
        if seconds > self.max_seconds:
            return Reason.TOO_LONG, (
                f"lasts {seconds:g} s, over max_seconds ({self.max_seconds:g}); raise it, or split it with "
                "word times or --align_model"
            )
        return None


@dataclass(frozen=True, kw_only=True)
class Clip:
    """A segment with its audio, at 16 kHz."""

    segment: Segment
    end: float  # seconds into the recording; the segment's end, unless it had none or was clamped
    samples: Samples
    align_score: float | None = None
    flac: bytes | None = None  # the samples, where they came encoded as clips are stored

    @property
    def seconds(self) -> float:
        return len(self.samples) / SAMPLE_RATE

    @property
    def clamped(self) -> bool:
        """Whether the recording ended before the segment did."""
        # Manifests round durations to the centisecond.
        return self.segment.end is not None and self.segment.end - self.end > 0.01


class _ForwardReader:
    """A window that only moves forward over a stream of samples."""

    def __init__(self, blocks: Iterator[Samples]) -> None:
        self._blocks = blocks
        self._window = np.empty(0, np.float32)  # ends at sample `decoded`
        self.decoded = 0
        self.error: AudioError | None = None

    def read(self, first: int, last: int) -> Samples:
        """Return samples `first` to `last`, or those of them that exist. Earlier ones are forgotten."""
        pieces = [self._tail(self._window, first)]
        while self.decoded < last:
            block = self._next_block()
            if block is None:
                break
            self.decoded += len(block)
            if self.decoded > first:
                pieces.append(self._tail(block, first))
        self._window = np.concatenate(pieces)
        return self._window[: last - first]

    def _tail(self, latest: Samples, first: int) -> Samples:
        """Return the latest samples, from the recording's sample `first` on."""
        offset = self.decoded - len(latest)
        return latest[max(0, first - offset) :]

    def _next_block(self) -> Samples | None:
        try:
            return next(self._blocks, None)
        except AudioError as error:
            self.error = error
            return None


def cut(segments: Sequence[Segment], file: Path | BinaryIO, bounds: Bounds) -> Iterator[Clip | Rejection]:
    """Yield a result for each segment of a recording, in time order. The longest clip bounds the memory."""
    with closing(audio.stream(file, segments[0].audio.channel)) as blocks:
        reader = _ForwardReader(blocks)
        for segment in sorted(segments, key=lambda segment: (segment.start, segment.end or math.inf)):
            yield _cut_segment(segment, reader, bounds)


def _cut_segment(segment: Segment, reader: _ForwardReader, bounds: Bounds) -> Clip | Rejection:
    first = round(segment.start * SAMPLE_RATE)
    if segment.end is None:
        # One sample more than fits, to find out whether the recording is too long.
        sample_count = math.floor(bounds.max_seconds * SAMPLE_RATE) + 1
    else:
        sample_count = round((segment.end - segment.start) * SAMPLE_RATE)
        if fault := bounds.fault(sample_count / SAMPLE_RATE):
            return segment.reject(*fault)
    samples = reader.read(first, first + sample_count)
    is_complete = len(samples) == sample_count
    decoded_seconds = reader.decoded / SAMPLE_RATE
    name = segment.audio.path.name

    if is_complete and segment.end is None:
        message = (
            f"{name} lasts over max_seconds ({bounds.max_seconds:g}); raise that, give times, or use align"
        )
        return segment.reject(Reason.TOO_LONG, message)
    if not is_complete and (reader.error or not reader.decoded):
        where = f" past {decoded_seconds:.1f} s" if reader.decoded else ""
        message = f"{name} cannot be decoded{where} ({reader.error or 'it is empty'}); download it again"
        return segment.reject(Reason.CORRUPT_AUDIO, message)
    if not len(samples) or (segment.end or 0) > decoded_seconds + OVERRUN_SECONDS:
        when = f"starts at {segment.start:g}" if segment.end is None else f"ends at {segment.end:g}"
        message = f"{when} s, but {name} lasts {decoded_seconds:.2f} s; check that the download is complete"
        return segment.reject(Reason.PAST_END, message)
    if fault := bounds.fault(len(samples) / SAMPLE_RATE):
        return segment.reject(*fault)
    if not np.isfinite(samples).all():
        message = f"{name} holds NaN or infinite samples here; export it again"
        return segment.reject(Reason.CORRUPT_AUDIO, message)
    end = segment.end if segment.end and is_complete else decoded_seconds
    return Clip(segment=segment, end=end, samples=samples)
