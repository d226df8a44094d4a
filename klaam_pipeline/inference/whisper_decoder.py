"""Transcribing recordings of any length with Whisper, a window of speech at a time."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from klaam_pipeline.audio import SAMPLE_RATE, AudioError, Samples
from klaam_pipeline.config.options import DecodingOptions
from klaam_pipeline.errors import InputError
from klaam_pipeline.inference import speech
from klaam_pipeline.inference.inventions import without_loops
from klaam_pipeline.inference.speech import Run, Stretch
from klaam_pipeline.inference.transcript import Transcript
from klaam_pipeline.inference.whisper_times import keep_within_speech, spread_over_speech
from klaam_pipeline.scoring.protocols import ScoringRules
from klaam_pipeline.segment import Word

if TYPE_CHECKING:
    from klaam_pipeline.inference.whisper import WhisperOutput

MAX_PAUSE_SECONDS = 2.0  # inside one window; Whisper invents words in a longer silence
_MARGIN_SECONDS = 0.25
_MIN_WINDOW_SECONDS = 4.0
_QUIET_SAMPLES = 1_600  # the span whose loudness decides where speech without a pause is cut
_CTC_OPTIONS = ("lm", "lm_weight", "word_bonus", "unknown_penalty", "fast_path")


@dataclass(frozen=True)
class WhisperTranscript(Transcript):
    """A transcript, with what Whisper gave for each window."""

    outputs: tuple[WhisperOutput, ...] = field(repr=False)
    is_arabic: bool = True  # whether that is the language that was set
    loop_starts: tuple[float, ...] = ()  # in seconds, of the windows whose text was cut down


@dataclass
class _Progress:
    """What is known so far of one recording."""

    samples: int = 0
    outputs: list[WhisperOutput] = field(default_factory=list)
    words: list[Word] = field(default_factory=list)
    loop_starts: list[float] = field(default_factory=list)
    error: AudioError | None = None

    def result(self, is_arabic: bool) -> Transcript | AudioError:
        seconds = self.samples / SAMPLE_RATE
        if self.error:
            return AudioError(f"cannot be decoded past {seconds:.1f} s ({self.error})", self.error.advice)
        outputs = tuple(self.outputs)
        return WhisperTranscript(tuple(self.words), seconds, outputs, is_arabic, tuple(self.loop_starts))


class WhisperDecoder:
    """Whisper, with the methods of `Decoder` that need no CTC."""

    def __init__(self, name: str, options: DecodingOptions) -> None:
        for option in _CTC_OPTIONS:
            if getattr(options, option) not in (None, False):
                raise InputError(f"{name}: is a Whisper model, and {option} needs a CTC model; leave it out")
        from klaam_pipeline.inference.whisper import WhisperModel  # it imports torch

        self.model = WhisperModel(name, options)
        # Any Whisper writes digits and marks, so an untouched one is scored as its fine-tuned copies are.
        self.rules = ScoringRules.recorded_in({"normalization": "written", **self.model.recorded}).for_scoring
        longest = self.model.window_samples / SAMPLE_RATE
        fitting = longest * self.model.share_for_text  # or else fast speech would lose its last words
        self.window_seconds = fitting if options.window_seconds is None else options.window_seconds
        if not _MIN_WINDOW_SECONDS <= self.window_seconds <= longest:
            raise InputError(
                f"window_seconds is {self.window_seconds:g}; give {_MIN_WINDOW_SECONDS:g} to {longest:g}"
            )
        self._window_samples = int(self.window_seconds * SAMPLE_RATE)

    def transcribe_each(
        self, recordings: Iterable[Iterable[Samples]], *, vad: bool
    ) -> Iterator[Transcript | AudioError]:
        """Yield each recording's transcript, or the error that stopped its decoding."""
        unfinished: deque[_Progress] = deque()
        windows: deque[tuple[_Progress, Stretch]] = deque()

        def all_windows() -> Iterator[Samples]:
            for blocks in recordings:
                progress = _Progress()
                unfinished.append(progress)
                try:
                    for window in self._windows(blocks, progress, vad):
                        windows.append((progress, window))
                        yield window.samples
                except AudioError as error:
                    progress.error = error

        for output in self.model.transcribe_each(all_windows()):
            progress, window = windows.popleft()
            while unfinished[0] is not progress:
                yield unfinished.popleft().result(self.model.is_arabic)
            progress.outputs.append(output)
            text = without_loops(output.text, is_complete=output.is_complete)
            if text != output.text:
                progress.loop_starts.append(window.first_sample / SAMPLE_RATE)
            progress.words += _timed_words(text, output, window)
        for progress in unfinished:
            yield progress.result(self.model.is_arabic)

    def _windows(self, blocks: Iterable[Samples], progress: _Progress, vad: bool) -> Iterator[Stretch]:
        """Yield the parts of a recording that Whisper is given. With `vad` those are its speech."""
        blocks = _counted(blocks, progress)
        if not vad:
            yield from _cut_where_quiet(blocks, 0, self._window_samples)
            return
        longest = self.window_seconds - 2 * _MARGIN_SECONDS
        for stretch in speech.find_speech(blocks):
            groups = speech.pack(speech.group_utterances(stretch.runs, longest), longest, MAX_PAUSE_SECONDS)
            spans = speech.with_margins(groups, stretch.seconds, _MARGIN_SECONDS)
            for runs, (start, end) in zip(groups, spans, strict=True):
                first_sample = stretch.first_sample + round(start * SAMPLE_RATE)
                for window in _cut_where_quiet([stretch.cut(start, end)], first_sample, self._window_samples):
                    moved = [Run("", run.start - start, run.end - start) for run in runs]
                    yield replace(window, runs=moved) if len(runs) > 1 else window


def cut_into_windows(clip: Samples, window_samples: int) -> list[Samples]:
    """Return the windows in which Whisper hears a clip. Digital silence has none."""
    return [window.samples for window in _cut_where_quiet([clip], 0, window_samples)]


def _counted(blocks: Iterable[Samples], progress: _Progress) -> Iterator[Samples]:
    for block in blocks:
        progress.samples += len(block)
        yield block


def _cut_where_quiet(blocks: Iterable[Samples], first_sample: int, size: int) -> Iterator[Stretch]:
    """Yield windows that end at the quietest moment of their last third. Digital silence is passed over."""
    pending = np.empty(0, np.float32)
    for block in blocks:
        pending = np.concatenate([pending, block])
        while len(pending) > size:
            spans = size // 3 // _QUIET_SAMPLES
            tail_start = size - spans * _QUIET_SAMPLES
            loudness = np.abs(pending[tail_start:size]).reshape(spans, -1).mean(axis=1)
            cut = tail_start + int(loudness.argmin()) * _QUIET_SAMPLES + _QUIET_SAMPLES // 2
            yield from _unless_silent(pending[:cut], first_sample)
            pending = pending[cut:]
            first_sample += cut
    yield from _unless_silent(pending, first_sample)


def _unless_silent(samples: Samples, first_sample: int) -> Iterator[Stretch]:
    if len(samples) >= _QUIET_SAMPLES and samples.any():
        yield Stretch(
            first_sample=first_sample, samples=samples, runs=[Run("", 0, len(samples) / SAMPLE_RATE)]
        )


def _timed_words(text: str, output: WhisperOutput, window: Stretch) -> list[Word]:
    """Return the words of `text`, which is that of `output` without its loops."""
    texts = text.split()
    if len(output.word_spans) == len(texts):
        spans = keep_within_speech(output.word_spans, window.runs)
    else:
        spans = spread_over_speech(texts, window.runs)
    offset = window.first_sample / SAMPLE_RATE
    return [
        Word(word, round(offset + start, 3), round(offset + end, 3), round(output.confidence, 4))
        for word, (start, end) in zip(texts, spans, strict=True)
    ]
