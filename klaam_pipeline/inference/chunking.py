"""Recordings of any length to emissions, through overlapping windows."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from klaam_pipeline.audio import SAMPLE_RATE, AudioError, Samples
from klaam_pipeline.errors import InputError
from klaam_pipeline.inference.acoustic_model import AcousticModel
from klaam_pipeline.inference.alphabet import Emissions

WINDOW_SECONDS = 20.0
MIN_WINDOW_SECONDS, MAX_WINDOW_SECONDS = 4.0, 120.0
OVERLAP_SECONDS = 3.0  # at most a third of a window
_SEAM_FRAMES = 3  # that should be blank on each side of a seam


@dataclass(frozen=True)
class _Window:
    recording: int
    first: int  # sample
    samples: Samples
    fault: AudioError | None = None


class Stream:
    """One recording's emissions, piece after piece. Once they are read, `seconds` is its length."""

    def __init__(self, windows: Iterable[tuple[_Window, Emissions]], model: AcousticModel) -> None:
        self.seconds = 0.0
        self._windows, self._model = windows, model

    def __iter__(self) -> Iterator[Emissions]:
        held, held_from = None, 0
        for window, emissions in self._windows:
            if window.fault:
                raise AudioError(
                    f"cannot be decoded past {window.first / SAMPLE_RATE:.1f} s ({window.fault})"
                )
            self.seconds = (window.first + len(window.samples)) / SAMPLE_RATE
            first = window.first // self._model.frame_samples
            seam = 0
            if held is not None:
                seam = _find_seam(held[first - held_from :], emissions, self._model.alphabet.blank)
                yield held[: first - held_from + seam]
            held, held_from = emissions[seam:], first + seam
        if held is not None:
            yield held


def stream_each(
    model: AcousticModel, recordings: Iterable[Iterable[Samples]], window_seconds: float | None
) -> Iterator[Stream]:
    """A stream for each recording, to be read in turn. Short recordings share batches."""
    if window_seconds is None:  # a model does best on the lengths that it was trained on
        window_seconds = min(max(model.longest_clip_seconds or WINDOW_SECONDS, 6.0), WINDOW_SECONDS)
    if not MIN_WINDOW_SECONDS <= window_seconds <= MAX_WINDOW_SECONDS:
        raise InputError(
            f"window_seconds is {window_seconds:g}; give {MIN_WINDOW_SECONDS:g} to {MAX_WINDOW_SECONDS:g}"
        )
    frame = model.frame_samples
    size, overlap = (
        round(seconds * SAMPLE_RATE / frame) * frame
        for seconds in (window_seconds, min(OVERLAP_SECONDS, window_seconds / 3))
    )
    windows = (w for number, blocks in enumerate(recordings) for w in _windows(number, blocks, size, overlap))
    emitted = model.emit_each(windows, lambda window: window.samples)
    return (Stream(own, model) for _, own in groupby(emitted, key=lambda pair: pair[0].recording))


def _windows(recording: int, blocks: Iterable[Samples], size: int, overlap: int) -> Iterator[_Window]:
    held, first = np.empty(0, np.float32), 0
    try:
        for block in blocks:
            if not np.isfinite(block).all():
                raise AudioError("it holds NaN or infinite samples")
            held = np.concatenate([held, block])
            while len(held) > size:
                yield _Window(recording, first, held[:size])
                held, first = held[size - overlap :], first + size - overlap
    except AudioError as error:
        yield _Window(recording, first + len(held), held[:0], error)
    else:
        yield _Window(recording, first, held)


def _find_seam(before: Emissions, after: Emissions, blank: int) -> int:
    """Where in their overlap to pass from one window to the next.

    Two windows may put a letter a frame apart, so a fixed seam would double it or lose it. This is the
    place, well inside both, around which both are surest that nothing is said.
    """
    shared = min(len(before), len(after))
    if shared < 4 * _SEAM_FRAMES:
        return shared // 2
    silence = np.exp(np.minimum(before[:shared, blank], after[:shared, blank]))
    around = np.convolve(silence, np.ones(2 * _SEAM_FRAMES), "same")
    off_centre = np.abs(np.arange(shared) / shared - 0.5)
    return int(np.where(off_centre <= 0.25, around - off_centre, -np.inf).argmax())
