"""Computing the emissions of recordings of any length, cut at pauses and else in overlapping windows."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby, pairwise

import numpy as np

from klaam_pipeline.audio import SAMPLE_RATE, AudioError, Samples
from klaam_pipeline.errors import InputError
from klaam_pipeline.inference import speech
from klaam_pipeline.inference.acoustic_model import AcousticModel
from klaam_pipeline.inference.alphabet import BEST_TOKEN, IMPOSSIBLE, Alphabet, Frames
from klaam_pipeline.inference.read_ahead import read_ahead
from klaam_pipeline.inference.speaker_changes import find_changes

MIN_WINDOW_SECONDS = 4.0
MAX_WINDOW_SECONDS = 120.0
OVERLAP_SECONDS = 3.0  # at most a third of a window
_MIN_DEFAULT_WINDOW_SECONDS = 6.0
_MAX_DEFAULT_WINDOW_SECONDS = 20.0
_SEAM_FRAMES = 3  # that should be blank on each side of a seam
_MARGIN_SECONDS = 1.0  # of a long pause, kept with the speech on each side
_MIN_GAP_SECONDS = 1.0  # the shortest rest of a pause that is decoded apart
_PAUSE = np.empty(0, np.float32)  # stands between a recording's blocks where it is cut
_BLOCK_SAMPLES = 5 * SAMPLE_RATE
_BLOCKS_AHEAD = 48  # up to half are pauses, so this is at most 4 minutes of audio


@dataclass(frozen=True, kw_only=True)
class _Window:
    """A span of a recording that the model sees at once."""

    recording: int
    first_sample: int
    samples: Samples
    ends_in_pause: bool = False  # the next one then does not overlap it
    error: AudioError | None = None  # in an empty last window, if decoding stopped there


class EmissionStream:
    """One recording's emissions, in consecutive pieces. Once they are read, `seconds` is its length."""

    def __init__(self, windows: Iterable[tuple[_Window, Frames]], model: AcousticModel) -> None:
        self.seconds = 0.0
        self._windows = windows
        self._model = model

    def __iter__(self) -> Iterator[Frames]:
        pending: Frames | None = None  # the last window's emissions, from its seam on
        pending_first_frame = 0
        for window, emissions in self._windows:
            if window.error:
                seconds = window.first_sample / SAMPLE_RATE
                raise AudioError(
                    f"cannot be decoded past {seconds:.1f} s ({window.error})", window.error.advice
                )
            self.seconds = (window.first_sample + len(window.samples)) / SAMPLE_RATE
            first_frame = window.first_sample // self._model.frame_samples
            seam = 0
            if pending is not None:
                overlap_start = first_frame - pending_first_frame
                seam = _find_seam(pending[overlap_start:], emissions, self._model.alphabet)
                yield pending[: overlap_start + seam]
            pending = emissions[seam:]
            pending_first_frame = first_frame + seam
            if window.ends_in_pause:
                yield self._ending_a_word(pending, len(window.samples) // self._model.frame_samples - seam)
                pending = None
        if pending is not None:
            yield pending

    def _ending_a_word(self, emissions: Frames, frames: int) -> Frames:
        """Return exactly `frames` frames, the last a word's end. Convolutions give one or two too few."""
        alphabet = self._model.alphabet
        kept = emissions[: frames - 1]
        ending = np.full((frames - len(kept), alphabet.size), IMPOSSIBLE, np.float32)
        ending[:, alphabet.blank] = np.log(0.01)
        ending[:, alphabet.pause_ids[-1]] = np.log(0.99)
        return np.concatenate([kept, alphabet.best_tokens(ending) if kept.dtype == BEST_TOKEN else ending])


def choose_window_seconds(model: AcousticModel, window_seconds: float | None) -> float:
    if window_seconds is None:
        window_seconds = _default_window_seconds(model)
    if not MIN_WINDOW_SECONDS <= window_seconds <= MAX_WINDOW_SECONDS:
        raise InputError(
            f"window_seconds is {window_seconds:g}; give {MIN_WINDOW_SECONDS:g} to {MAX_WINDOW_SECONDS:g}"
        )
    return window_seconds


def stream_each(
    model: AcousticModel,
    recordings: Iterable[Iterable[Samples]],
    window_seconds: float,
    *,
    vad: bool,
    greedy: bool = False,
) -> Iterator[EmissionStream]:
    """Return a stream for each recording. Read them in order, since short recordings share batches.

    With `vad`, a recording that is longer than a window is cut at its pauses and changes of speaker. No
    audio is passed over. With `greedy`, a stream has only the best token of each frame.
    """
    size = _samples_in_whole_frames(window_seconds, model)
    overlap = _samples_in_whole_frames(min(OVERLAP_SECONDS, window_seconds / 3), model)

    if vad:
        with_pauses = (_mark_pauses(blocks, window_seconds) for blocks in recordings)
        recordings = read_ahead(with_pauses, model.reader_threads, _BLOCKS_AHEAD)

    def all_windows() -> Iterator[_Window]:
        for number, blocks in enumerate(recordings):
            yield from _cut_windows(number, blocks, size, overlap, model.frame_samples)

    emit_each = model.best_tokens_of_each if greedy else model.emit_each
    emitted = emit_each(all_windows(), lambda window: window.samples)
    by_recording = groupby(emitted, key=lambda pair: pair[0].recording)
    return (EmissionStream(windows, model) for _, windows in by_recording)


def _read_start(blocks: Iterable[Samples], samples: int) -> tuple[bool, Iterator[Samples]]:
    """Return whether a recording has more than so many samples, and all its blocks again."""
    remaining = iter(blocks)
    start: list[Samples] = []
    try:
        for block in remaining:
            start.append(block)
            if sum(map(len, start)) > samples:
                return True, chain(start, remaining)
    except AudioError as error:
        return False, chain(start, _raising(error))
    return False, iter(start)


def _raising(error: AudioError) -> Iterator[Samples]:
    yield from ()
    raise error


def _mark_pauses(blocks: Iterable[Samples], window_seconds: float) -> Iterator[Samples]:
    """Yield a recording's samples, with `_PAUSE` wherever it is to be cut."""
    is_long, blocks = _read_start(blocks, round(window_seconds * SAMPLE_RATE))
    if not is_long:
        yield from blocks
        return
    for stretch in speech.find_speech(blocks):
        cuts = _choose_cuts(stretch, window_seconds)
        for start, end in pairwise([0.0, *cuts, stretch.seconds]):
            samples = stretch.cut(start, end)  # music has no pause, and would be read ahead by the hour
            yield from (
                samples[first : first + _BLOCK_SAMPLES] for first in range(0, len(samples), _BLOCK_SAMPLES)
            )
            follows_speech = bool(stretch.runs) and not stretch.ends_in_speech
            if end < stretch.seconds or (
                follows_speech and stretch.seconds - stretch.runs[-1].end < _MARGIN_SECONDS
            ):
                yield _PAUSE


def _choose_cuts(stretch: speech.Stretch, window_seconds: float) -> list[float]:
    """Return the middle of each pause between utterances, and of a long pause both ends.

    An utterance is also cut where its speaker changes.
    """
    groups = speech.group_utterances(stretch.runs, window_seconds - 2 * speech.PAUSE_SECONDS)
    spans = speech.with_margins(groups, stretch.seconds, _MARGIN_SECONDS)
    if not spans:
        return []
    cuts = [spans[0][0]] if spans[0][0] >= _MIN_GAP_SECONDS else []
    for (_, end), (start, _) in pairwise(spans):
        cuts += [end, start] if start - end >= _MIN_GAP_SECONDS else [(end + start) / 2]
    if stretch.seconds - spans[-1][1] >= _MIN_GAP_SECONDS:
        cuts.append(spans[-1][1])
    for group in groups:
        start = group[0].start
        cuts += [start + seconds for seconds in find_changes(stretch.cut(start, group[-1].end))]
    return sorted(cuts)


def _default_window_seconds(model: AcousticModel) -> float:
    """Stay near the longest training clip, since a model does best on lengths that it was trained on."""
    seconds = model.longest_clip_seconds or _MAX_DEFAULT_WINDOW_SECONDS
    return min(max(seconds, _MIN_DEFAULT_WINDOW_SECONDS), _MAX_DEFAULT_WINDOW_SECONDS)


def _samples_in_whole_frames(seconds: float, model: AcousticModel) -> int:
    frames = round(seconds * SAMPLE_RATE / model.frame_samples)
    return frames * model.frame_samples


def _cut_windows(
    recording: int, blocks: Iterable[Samples], size: int, overlap: int, frame: int
) -> Iterator[_Window]:
    """Yield one recording's windows. `size`, `overlap` and `frame` are in samples.

    An AudioError is passed on in a window, not raised, so that the recordings after it are still read.
    """
    hop = size - overlap
    pending = np.empty(0, np.float32)
    first_sample = 0
    try:
        for block in blocks:
            if block is _PAUSE and len(pending) >= 2 * frame:
                cut = len(pending) // frame * frame
                yield _Window(
                    recording=recording, first_sample=first_sample, samples=pending[:cut], ends_in_pause=True
                )
                pending = pending[cut:]
                first_sample += cut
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


def _find_seam(before: Frames, after: Frames, alphabet: Alphabet) -> int:
    """Return the frame of their overlap at which to switch from one window to the next.

    Two windows may put a letter a frame apart, so a fixed seam would double it or lose it. The seam is the
    frame in the middle half of the overlap around which both windows are surest of a blank.
    """
    overlap = min(len(before), len(after))
    if overlap < 4 * _SEAM_FRAMES:
        return overlap // 2
    blanks = [alphabet.best_tokens(side[:overlap])["blank"] for side in (before, after)]
    blank_probability = np.exp(np.minimum(*blanks))
    blanks_nearby = np.convolve(blank_probability, np.ones(2 * _SEAM_FRAMES), "same")
    off_centre = np.abs(np.arange(overlap) / overlap - 0.5)
    return int(np.where(off_centre <= 0.25, blanks_nearby - off_centre, -np.inf).argmax())
