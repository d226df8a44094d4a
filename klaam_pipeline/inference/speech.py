"""Finding the speech and the pauses in a stream of audio, with silero-vad."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.metadata import distribution
from itertools import pairwise

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from klaam_pipeline.audio import SAMPLE_RATE, AudioError, Samples
from klaam_pipeline.pauses import (
    late_cut_seconds,
    pause_before,
    split_at_long_pauses,
    split_to_length,
    split_where,
)
from klaam_pipeline.segment import Word

PAUSE_SECONDS = 0.3  # a pause this long ends an utterance; a shorter one only if that is too long
_MIN_UTTERANCE_SECONDS = 1.0  # a shorter one is joined to the next, unless the pause is longer than this
_FRAME_SAMPLES = 512  # silero's, with the samples of context that it takes before each
_CONTEXT_SAMPLES = 64
_CHUNK_SAMPLES = 256 * _FRAME_SAMPLES
_STRETCH_SAMPLES = 240 * SAMPLE_RATE
_SPEECH_BEGINS = 0.5  # at this probability of speech, or above
_SPEECH_ENDS = 0.35  # below this probability
_MIN_SAMPLES = SAMPLE_RATE // 10  # of speech, and of a pause
_MIN_LONE_SECONDS = 0.25  # a shorter sound between long pauses is a knock or a first note
_TARGET_PEAK = 0.5  # silero misses quiet speech, so that is turned up first
_MAX_GAIN = 30.0

Run = Word  # speech without a pause; it has no text, but is cut and grouped as words are
Span = tuple[float, float]  # seconds into a stretch


@dataclass(frozen=True, kw_only=True)
class Stretch:
    """Up to four minutes of a recording. It ends in a pause, unless its last two minutes have none."""

    first_sample: int
    samples: Samples
    runs: list[Run]  # in seconds from its start
    ends_in_speech: bool = False

    @property
    def seconds(self) -> float:
        return len(self.samples) / SAMPLE_RATE

    def cut(self, start: float, end: float) -> Samples:
        return self.samples[round(start * SAMPLE_RATE) : round(end * SAMPLE_RATE)]


def find_speech(blocks: Iterable[Samples]) -> Iterator[Stretch]:
    """Yield a recording in consecutive stretches. What precedes any damage comes before its AudioError."""
    detector = _Detector()
    pending: list[Samples] = []
    pending_samples = 0
    first_sample = 0
    failure = None
    try:
        for block in blocks:
            pending.append(block)
            pending_samples += len(block)
            while pending_samples > _STRETCH_SAMPLES:
                samples = np.concatenate(pending)
                stretch = detector.take_stretch(samples[:_STRETCH_SAMPLES], first_sample)
                yield stretch
                first_sample += len(stretch.samples)
                pending = [samples[len(stretch.samples) :]]
                pending_samples = len(pending[0])
    except AudioError as error:
        failure = error
    if pending_samples:
        samples = np.concatenate(pending)
        yield Stretch(first_sample=first_sample, samples=samples, runs=detector.find_runs(samples))
    if failure:
        raise failure


def group_utterances(runs: Sequence[Run], max_seconds: float) -> list[Sequence[Run]]:
    """Group runs between pauses. Only a single run can be longer than `max_seconds`."""

    def should_cut(first: int, index: int) -> bool:
        is_short = runs[index - 1].end - runs[first].start < _MIN_UTTERANCE_SECONDS
        return pause_before(runs, index) >= (_MIN_UTTERANCE_SECONDS if is_short else PAUSE_SECONDS)

    between_pauses = (runs[group] for group in split_where(runs, should_cut))
    return [
        part
        for group in between_pauses
        for part in split_to_length(group, _MIN_UTTERANCE_SECONDS, max_seconds)
    ]


def pack(groups: Sequence[Sequence[Run]], max_seconds: float, max_pause: float) -> list[Sequence[Run]]:
    """Join neighbouring groups for as long as they fit."""
    packed: list[Sequence[Run]] = []
    for group in groups:
        is_near = bool(packed) and group[0].start - packed[-1][-1].end <= max_pause
        if is_near and group[-1].end - packed[-1][0].start <= max_seconds:
            packed[-1] = [*packed[-1], *group]
        else:
            packed.append(group)
    return packed


def with_margins(groups: Sequence[Sequence[Run]], seconds: float, margin: float) -> list[Span]:
    """Return each group's span with up to `margin` of the pauses around it. Neighbours never overlap."""
    middles = [(before[-1].end + after[0].start) / 2 for before, after in pairwise(groups)]
    limits = [0.0, *middles, seconds]
    return [
        (max(group[0].start - margin, limits[index]), min(group[-1].end + margin, limits[index + 1]))
        for index, group in enumerate(groups)
    ]


class _Detector:
    """silero-vad's state in one recording."""

    def __init__(self) -> None:
        self._session = _load_silero()
        self._state = {name: np.zeros((1, 1, 128), np.float32) for name in ("h", "c")}
        self._probabilities: list[float] = []  # of the frames that no stretch has taken yet

    def take_stretch(self, samples: Samples, first_sample: int) -> Stretch:
        """Return the samples up to a late pause. The rest will come again, at the start of the next."""
        runs = self.find_runs(samples)
        frames = int(late_cut_seconds(runs, len(samples) / SAMPLE_RATE) * SAMPLE_RATE) // _FRAME_SAMPLES
        self._probabilities = self._probabilities[frames:]
        taken = samples[: frames * _FRAME_SAMPLES]
        seconds = len(taken) / SAMPLE_RATE
        runs = [Run("", run.start, min(run.end, seconds)) for run in runs if run.start < seconds]
        ends_in_speech = bool(runs) and runs[-1].end == seconds
        return Stretch(first_sample=first_sample, samples=taken, runs=runs, ends_in_speech=ends_in_speech)

    def find_runs(self, samples: Samples) -> list[Run]:
        for start in range(len(self._probabilities) * _FRAME_SAMPLES, len(samples), _CHUNK_SAMPLES):
            context = samples[max(start - _CONTEXT_SAMPLES, 0) : start]
            self._probabilities += self._run_model(context, samples[start : start + _CHUNK_SAMPLES]).tolist()
        return _without_lone_sounds(runs_of(self._probabilities, len(samples)))

    def _run_model(self, context: Samples, chunk: Samples) -> NDArray[np.float32]:
        """Return each frame's probability of speech. silero's own loop cannot carry on from a state."""
        gain = np.clip(_TARGET_PEAK / max(float(np.abs(chunk).max()), 1e-9), 1, _MAX_GAIN)
        padding = (_CONTEXT_SAMPLES - len(context), -len(chunk) % _FRAME_SAMPLES)
        padded = np.pad(np.concatenate([context, chunk]) * np.float32(gain), padding)
        frames = np.lib.stride_tricks.sliding_window_view(padded, _CONTEXT_SAMPLES + _FRAME_SAMPLES)
        inputs = {"input": np.ascontiguousarray(frames[::_FRAME_SAMPLES]), **self._state}
        probabilities, self._state["h"], self._state["c"] = self._session.run(
            ["speech_probs", "hn", "cn"], inputs
        )
        return probabilities.reshape(-1)


def runs_of(probabilities: Sequence[float], samples: int) -> list[Run]:
    """Return the speech in so many samples, from each frame's probability, by silero's usual thresholds."""
    spans = []
    start = None
    pause_start = None
    for frame, probability in enumerate(probabilities):
        sample = frame * _FRAME_SAMPLES
        if probability >= _SPEECH_BEGINS:
            start = sample if start is None else start
            pause_start = None
        elif start is not None and probability < _SPEECH_ENDS:
            pause_start = pause_start or sample
            if sample - pause_start >= _MIN_SAMPLES:
                spans.append((start, pause_start))
                start = None
    if start is not None:
        spans.append((start, samples))
    return [
        Run("", start / SAMPLE_RATE, end / SAMPLE_RATE) for start, end in spans if end - start > _MIN_SAMPLES
    ]


def _without_lone_sounds(runs: list[Run]) -> list[Run]:
    slices = split_at_long_pauses(runs, lambda seconds: seconds >= _MIN_UTTERANCE_SECONDS)
    groups = (runs[indices] for indices in slices)
    return [run for group in groups if group[-1].end - group[0].start >= _MIN_LONE_SECONDS for run in group]


@cache
def _load_silero() -> onnxruntime.InferenceSession:
    """Open the model that the silero-vad package holds. Importing that package would import torch."""
    file = distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k_sequence.onnx")
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(str(file), settings, providers=["CPUExecutionProvider"])
