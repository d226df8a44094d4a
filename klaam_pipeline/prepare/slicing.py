"""Cutting the segments of one recording in a single pass."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import ArrayLike

from klaam_pipeline import audio
from klaam_pipeline.audio import SAMPLE_RATE, AudioError, Samples
from klaam_pipeline.errors import InputError
from klaam_pipeline.segment import Reason, Rejection, Segment

DEFAULT_MIN_SECONDS = 0.3
DEFAULT_MAX_SECONDS = 20.0
LONGEST_CLIP_SECONDS = 3600.0
OVERRUN_SECONDS = 0.25  # a segment may end this far past its recording, and is then clamped
MARGIN_SECONDS = 0.2  # of a pause, kept on each side of a cut
SILENCE_RANGE = 2e-4  # from the lowest sample to the highest; about -80 dBFS, which allows for dither
# A transcript may have this many characters, and 100 more a second. Fast speech with diacritics has 35.
MAX_TEXT_LENGTH = 1_000
MAX_CHARACTERS_PER_SECOND = 100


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

    def widened_for_long_clips(self, lengths: ArrayLike) -> "Bounds | None":
        """Return wider bounds if most of these ready-cut clips are too long for these, and not by far."""
        seconds = np.asarray(lengths)
        usable = seconds[(seconds > self.max_seconds) & (seconds <= EVAL_BOUNDS.max_seconds)]
        if 2 * len(usable) <= len(seconds):
            return None
        return Bounds(self.min_seconds, float(math.ceil(usable.max()) + 1))  # a column's lengths are rounded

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


# Training's bounds would drop the longest clips from a test set, and change its score.
EVAL_BOUNDS = Bounds(0.0, 120.0)


def describe_widened(bounds: Bounds) -> str:
    return (
        f"Most clips come ready cut and last over 20 s, so max_seconds is {bounds.max_seconds:g} by default"
    )


@dataclass(frozen=True, kw_only=True)
class Clip:
    """A segment with its audio, at 16 kHz."""

    segment: Segment
    end: float  # seconds into the recording; the segment's end, unless it had none or was clamped
    samples: Samples
    align_score: float | None = None
    flac: bytes | None = None  # the samples, where they came encoded as clips are stored
    track: str = ""  # which audio track was read, where the recording has several
    source_rate: int | None = None  # Hz, of the recording as it is stored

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
    reference = segments[0].audio
    tracks: list[str] = []
    rates: list[int] = []
    with closing(
        audio.stream(file, reference.channel, reference.track, tracks.append, rates.append)
    ) as blocks:
        reader = _ForwardReader(blocks)
        for segment in sorted(segments, key=lambda segment: (segment.start, segment.end or math.inf)):
            result = _cut_segment(segment, reader, bounds)
            if isinstance(result, Clip):
                result = replace(result, track=tracks[0] if tracks else "", source_rate=rates[-1])
            yield result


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
    if is_complete and segment.is_timed_file:
        return _cut_segment(_until_last_word(segment, bounds), reader, bounds)
    fault = (
        _length_fault(segment, reader, bounds, len(samples), is_complete)
        or bounds.fault(len(samples) / SAMPLE_RATE)
        or _content_fault(segment, samples)
    )
    if fault:
        return segment.reject(*fault)
    end = segment.end if segment.end and is_complete else reader.decoded / SAMPLE_RATE
    return Clip(segment=segment, end=end, samples=samples)


def _until_last_word(segment: Segment, bounds: Bounds) -> Segment:
    """Return a whole file that is too long, without what follows its speech."""
    speech_end = segment.words[-1].end
    with_margin = min(speech_end + MARGIN_SECONDS, segment.start + bounds.max_seconds)
    return replace(segment, end=round(max(with_margin, speech_end), 6))


def _length_fault(
    segment: Segment, reader: _ForwardReader, bounds: Bounds, sample_count: int, is_complete: bool
) -> tuple[Reason, str] | None:
    """Return the reason and the message, if the recording ends too early or too late for the segment."""
    name = segment.audio.path.name
    decoded_seconds = reader.decoded / SAMPLE_RATE
    if is_complete and segment.end is None:
        advice = "raise that, give times, or use align"
        return Reason.TOO_LONG, f"{name} lasts over max_seconds ({bounds.max_seconds:g}); {advice}"
    if not is_complete and (reader.error or not reader.decoded):
        error = reader.error or AudioError("it is empty")
        where = f" past {decoded_seconds:.1f} s" if reader.decoded else ""
        advice = error.advice or "download it again"
        return Reason.CORRUPT_AUDIO, f"{name} cannot be decoded{where} ({error}); {advice}"
    if not sample_count or (segment.end or 0) > decoded_seconds + OVERRUN_SECONDS:
        when = f"starts at {segment.start:g}" if segment.end is None else f"ends at {segment.end:g}"
        advice = "check that the download is complete"
        return Reason.PAST_END, f"{when} s, but {name} lasts {decoded_seconds:.2f} s; {advice}"
    return None


def _content_fault(segment: Segment, samples: Samples) -> tuple[Reason, str] | None:
    """Return the reason and the message, if the samples cannot be the speech of the segment's text."""
    name = segment.audio.path.name
    sample_range = float(samples.max()) - float(samples.min())
    if not math.isfinite(sample_range):
        return Reason.CORRUPT_AUDIO, f"{name} holds NaN or infinite samples here; export it again"
    if sample_range < SILENCE_RANGE:
        advice = "check the times, or give --channel 1 if its two channels cancel when mixed"
        return Reason.SILENT, f"{name} is digital silence here; {advice}"
    seconds = len(samples) / SAMPLE_RATE
    characters = max(map(len, segment.references), default=0)
    if characters > MAX_TEXT_LENGTH + MAX_CHARACTERS_PER_SECOND * seconds:
        return Reason.MALFORMED, f"has {characters:,} characters for {seconds:g} s; check its text and times"
    return None
