"""Laying clips out in one of Whisper's windows: their speed, the pauses between them, and their times."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
from numpy.random import Generator

from klaam_pipeline.audio import SAMPLE_RATE, Samples, change_speed
from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.data.readers import Captions, ClipReader, Cue, Example, StoredAudio
from klaam_pipeline.frames import DecoderWindow
from klaam_pipeline.prepare.prepared_folder import decode_clip
from klaam_pipeline.sampling.bucketing import Rows

if TYPE_CHECKING:
    from klaam_pipeline.data.packing import PackedClips

SILENCE_ID = "(silence)"
_PAUSE_SHARE = 0.5  # of the places before a clip
_MAX_PAUSE_SAMPLES = SAMPLE_RATE
_QUIET_SAMPLES = 800  # the span in which a clip's noise floor is measured
_SILENCE_LEVELS_DB = (-100.0, -30.0)  # below full scale
_MAX_NOISE_SLOPE = 2.0  # power falls as frequency to this power: 0 is white noise, and 2 brown


@dataclass(frozen=True, kw_only=True)
class WindowLayout:
    """How a run's windows are made. Each pass draws their pauses, timestamps and prompts anew."""

    window: DecoderWindow
    speeds: Sequence[float]
    timestamp_share: float
    prompt_share: float
    silence_share: float

    @classmethod
    def of(cls, recipe: Recipe, window: DecoderWindow) -> "WindowLayout":
        return cls(
            window=window,
            speeds=recipe.speed_perturbation or [1.0],
            timestamp_share=recipe.timestamp_share,
            prompt_share=recipe.prompt_share,
            silence_share=recipe.silence_share,
        )

    def fill(
        self, seconds: Sequence[float], texts: Sequence[str], rng: Generator, single_clip_share: float = 0.0
    ) -> list[int]:
        """Return the edges of windows that take the clips in this order, each as many as fit."""
        edges = []
        seconds_left = 0.0
        tokens_left = 0
        for place, (length, text) in enumerate(zip(seconds, texts, strict=True)):
            tokens = self.window.count_timed_tokens(text)
            if length > seconds_left or tokens > tokens_left:
                edges.append(place)
                is_single = rng.random() < single_clip_share
                seconds_left = 0.0 if is_single else self.window.seconds * min(*self.speeds, 1)
                tokens_left = self.window.text_tokens
            seconds_left -= length
            tokens_left -= tokens
        return [*edges, len(texts)]

    def lay_out(self, clips: Sequence[Example], previous_text: str, rng: Generator) -> Example:
        """Return a window with these clips. Pauses take only the room that the clips leave."""
        has_times = rng.random() < self.timestamp_share
        prompt = previous_text if rng.random() < self.prompt_share else ""
        if not clips:
            noise = _draw_silence(self.window.samples, rng)
            captions = Captions(has_times=has_times)
            return Example(SILENCE_ID, noise, captions, clips=0, pause_samples=len(noise))

        speech = [clip.samples for clip in clips]
        speed = rng.choice(self.speeds)
        if sum(map(len, speech)) / speed <= self.window.samples:
            speech = [change_speed(samples, speed) for samples in speech]
        pauses = _draw_pauses(len(clips), self.window.samples - sum(map(len, speech)), rng)
        parts = []
        cues = []
        end = 0
        for clip, samples, pause in zip(clips, speech, pauses, strict=True):
            if pause:
                # Noise, not zeros, or the model would learn to write timestamps only at digital silence.
                parts.append(_draw_noise(pause, _noise_floor(samples), rng))
            parts.append(samples)
            start = end + pause
            end = start + len(samples)
            cues.append(Cue(str(clip.target), start / SAMPLE_RATE, end / SAMPLE_RATE))
        captions = Captions(cues=tuple(cues), has_times=has_times, prompt=prompt)
        return Example(clips[0].id, np.concatenate(parts), captions, len(clips), pause_samples=sum(pauses))

    def pack_batch(self, clips: Sequence[Example], rng: Generator) -> list[Example]:
        """Pack the clips of a streamed batch, into at most as many windows as there are clips."""
        seconds = [len(clip.samples) / SAMPLE_RATE for clip in clips]
        edges = self.fill(seconds, [str(clip.target) for clip in clips], rng)
        groups = [clips[start:end] for start, end in pairwise(edges)]
        if len(groups) < len(clips) and rng.random() < self.silence_share * len(groups):
            groups.append([])
        return [self.lay_out(group, "", rng) for group in groups]


class WindowReader(ClipReader):
    """Reads the windows of a prepared corpus."""

    def __init__(self, corpus: "PackedClips") -> None:
        self._layout = corpus.layout
        self._audio = StoredAudio(corpus)
        self._ids = corpus.clips.select_columns("id")
        self._is_silent = corpus.clip_counts == 0
        self._texts = np.array(corpus.unjoined.targets, np.dtypes.StringDType())
        self._previous_texts = np.array(corpus.previous_texts, np.dtypes.StringDType())

    def ids(self, rows: Rows, blocks: Rows) -> list[str]:
        first_ids = self._ids[rows.tolist()]["id"]
        return [SILENCE_ID if self._is_silent[row] else id for row, id in zip(rows, first_ids, strict=True)]

    def read(self, rows: Rows, blocks: Rows, rngs: Sequence[Generator]) -> Iterator[Example]:
        for row, rng in zip(rows.tolist(), rngs, strict=True):
            stored = zip(self._audio.clips_of(row), self._texts[self._audio.members(row)], strict=True)
            clips = [Example(id, decode_clip(id, flac), text) for (id, flac), text in stored]
            yield self._layout.lay_out(clips, self._previous_texts[row], rng)


def _draw_pauses(count: int, spare_samples: int, rng: Generator) -> list[int]:
    longest = min(max(spare_samples, 0) // count, _MAX_PAUSE_SAMPLES)
    lengths = rng.integers(longest + 1, size=count)
    return np.where(rng.random(count) < _PAUSE_SHARE, lengths, 0).tolist()


def _draw_silence(window_samples: int, rng: Generator) -> Samples:
    """Return from a second to a whole window of faint noise."""
    length = int(rng.integers(SAMPLE_RATE, window_samples + 1))
    return _draw_noise(length, 10 ** (rng.uniform(*_SILENCE_LEVELS_DB) / 20), rng)


def _draw_noise(length: int, level: float, rng: Generator) -> Samples:
    """Return noise of a random colour, whose root mean square is `level`."""
    if length < 2:
        return np.zeros(length, np.float32)
    spectrum = np.fft.rfft(rng.normal(size=length))
    spectrum /= np.arange(1, len(spectrum) + 1) ** (rng.uniform(0, _MAX_NOISE_SLOPE) / 2)
    spectrum[0] = 0
    noise = np.fft.irfft(spectrum, length)
    return (noise * level / noise.std()).astype(np.float32)


def _noise_floor(samples: Samples) -> float:
    """Return the root mean square of a clip's quietest moment."""
    spans = np.array_split(samples, max(len(samples) // _QUIET_SAMPLES, 1))
    return float(min(span.std() for span in spans))
