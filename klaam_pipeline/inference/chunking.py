"""Computing the emissions of recordings of any length, in overlapping windows."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from klaam_pipeline.audio import SAMPLE_RATE, AudioError, Samples
from klaam_pipeline.errors import InputError
from klaam_pipeline.inference.acoustic_model import AcousticModel
from klaam_pipeline.inference.alphabet import Emissions

MIN_WINDOW_SECONDS = 4.0
MAX_WINDOW_SECONDS = 120.0
OVERLAP_SECONDS = 3.0  # at most a third of a window
_MIN_DEFAULT_WINDOW_SECONDS = 6.0
_MAX_DEFAULT_WINDOW_SECONDS = 20.0
_SEAM_FRAMES = 3  # that should be blank on each side of a seam


@dataclass(frozen=True, kw_only=True)
class _Window:
    """A span of a recording that the model sees at once."""

    recording: int
    first_sample: int
    samples: Samples
    error: AudioError | None = None  # in an empty last window, if decoding stopped there


class EmissionStream:
    """One recording's emissions, in consecutive pieces. Once they are read, `seconds` is its length."""

    def __init__(self, windows: Iterable[tuple[_Window, Emissions]], model: AcousticModel) -> None:
        self.seconds = 0.0
        self._windows = windows
        self._model = model

    def __iter__(self) -> Iterator[Emissions]:
        pending: Emissions | None = None  # the last window's emissions, from its seam on
        pending_first_frame = 0
        for window, emissions in self._windows:
            if window.error:
                seconds = window.first_sample / SAMPLE_RATE
                raise AudioError(f"cannot be decoded past {seconds:.1f} s ({window.error})")
            self.seconds = (window.first_sample + len(window.samples)) / SAMPLE_RATE
            first_frame = window.first_sample // self._model.frame_samples
            seam = 0
            if pending is not None:
                overlap_start = first_frame - pending_first_frame
                seam = _find_seam(pending[overlap_start:], emissions, self._model.alphabet.blank)
                yield pending[: overlap_start + seam]
            pending = emissions[seam:]
            pending_first_frame = first_frame + seam
        if pending is not None:
            yield pending


def stream_each(
    model: AcousticModel, recordings: Iterable[Iterable[Samples]], window_seconds: float | None
) -> Iterator[EmissionStream]:
    """Return a stream for each recording. Read them in order, since short recordings share batches."""
    if window_seconds is None:
        window_seconds = _default_window_seconds(model)
    if not MIN_WINDOW_SECONDS <= window_seconds <= MAX_WINDOW_SECONDS:
        raise InputError(
            f"window_seconds is {window_seconds:g}; give {MIN_WINDOW_SECONDS:g} to {MAX_WINDOW_SECONDS:g}"
        )
    size = _samples_in_whole_frames(window_seconds, model)
    overlap = _samples_in_whole_frames(min(OVERLAP_SECONDS, window_seconds / 3), model)

    def all_windows() -> Iterator[_Window]:
        for number, blocks in enumerate(recordings):
            yield from _cut_windows(number, blocks, size, overlap)

    emitted = model.emit_each(all_windows(), lambda window: window.samples)
    by_recording = groupby(emitted, key=lambda pair: pair[0].recording)
    return (EmissionStream(windows, model) for _, windows in by_recording)


def _default_window_seconds(model: AcousticModel) -> float:
    """Stay near the longest training clip, since a model does best on lengths that it was trained on."""
    seconds = model.longest_clip_seconds or _MAX_DEFAULT_WINDOW_SECONDS
    return min(max(seconds, _MIN_DEFAULT_WINDOW_SECONDS), _MAX_DEFAULT_WINDOW_SECONDS)


def _samples_in_whole_frames(seconds: float, model: AcousticModel) -> int:
    frames = round(seconds * SAMPLE_RATE / model.frame_samples)
    return frames * model.frame_samples


def _cut_windows(recording: int, blocks: Iterable[Samples], size: int, overlap: int) -> Iterator[_Window]:
    """Yield one recording's windows. `size` and `overlap` are in samples.

    An AudioError is passed on in a window, not raised, so that the recordings after it are still read.
    """
    hop = size - overlap
    pending = np.empty(0, np.float32)
    first_sample = 0
    try:
        for block in blocks:
            if not np.isfinite(block).all():
                raise AudioError("it holds NaN or infinite samples")
            pending = np.concatenate([pending, block])
            while len(pending) > size:
                yield _Window(recording=recording, first_sample=first_sample, samples=pending[:size])
                pending = pending[hop:]
                first_sample += hop
    except AudioError as error:
        decoded_samples = first_sample + len(pending)
        yield _Window(recording=recording, first_sample=decoded_samples, samples=pending[:0], error=error)
    else:
        yield _Window(recording=recording, first_sample=first_sample, samples=pending)


def _find_seam(before: Emissions, after: Emissions, blank: int) -> int:
    """Return the frame of their overlap at which to switch from one window to the next.

    Two windows may put a letter a frame apart, so a fixed seam would double it or lose it. The seam is the
    frame in the middle half of the overlap around which both windows are surest of a blank.
    """
    overlap = min(len(before), len(after))
    if overlap < 4 * _SEAM_FRAMES:
        return overlap // 2
    blank_probability = np.exp(np.minimum(before[:overlap, blank], after[:overlap, blank]))
    blanks_nearby = np.convolve(blank_probability, np.ones(2 * _SEAM_FRAMES), "same")
    off_centre = np.abs(np.arange(overlap) / overlap - 0.5)
    return int(np.where(off_centre <= 0.25, blanks_nearby - off_centre, -np.inf).argmax())
