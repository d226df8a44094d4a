"""Tell a call, with a speaker on each channel, from stereo whose channels carry the same speech."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain

import numpy as np

from klaam_pipeline.audio.decode import Samples
from klaam_pipeline.audio.ffmpeg import Block
from klaam_pipeline.errors import AudioError

_SPAN_SECONDS = 2
_FRAMES_PER_SECOND = 20
_BAND_BINS = 10  # 200 Hz at this frame rate, so that a room's echoes do not hide what two microphones share
_BANDS = 20
_FLOOR = 1e-3  # of a span's loudest power; noise below it would hide what the channels share
_ACTIVE = 1e-3  # of the activity of the loudest span, in either channel
_MIN_LIKENESS = 0.35  # two voices reach about 0.3 in a short call, and one under loud stereo music 0.4
_BRIEF_SHARE = 0.15  # speech that both channels carry for only this much of the sound still counts,
_BRIEF_MARGIN = 0.25  # if it is this much more alike
_OPPOSITE_PHASE = -0.5
_ENOUGH_SPANS = 60  # ordinary stereo is known after two minutes


@dataclass(frozen=True, kw_only=True)
class _Span:
    """Two seconds of both channels."""

    products: Samples  # (2, 2): each channel's mean power, and off the diagonal their mean product
    activity: Samples  # (2,): the power that comes and goes in each channel, as hiss and hum do not
    likeness: float  # how alike their spectra change, up to 1, whatever their level, phase and small delays


def channels_to_hear(blocks: Iterable[Block]) -> list[int | None]:
    """Return the channels, from 1, that give each word once. None stands for the mix of all."""
    spans: list[_Span] = []
    with suppress(AudioError):  # transcribing meets it again, and names it
        for samples, rate in _stereo_spans(blocks):
            spans.append(_measure(samples, rate))
            if len(spans) == _ENOUGH_SPANS and min(_likeness_by_channel(spans)) >= _MIN_LIKENESS:
                break
    if not spans:
        return [None]
    if max(_likeness_by_channel(spans)) < _MIN_LIKENESS:
        return [1, 2]
    (left, both), (_, right) = np.sum([span.products for span in spans], axis=0)
    if both < _OPPOSITE_PHASE * np.sqrt(left * right):  # a mix would cancel them
        return [1 if left >= right else 2]
    return [None]


def _likeness_by_channel(spans: list[_Span]) -> list[float]:
    """Return the usual likeness while each channel sounds. One that never does has nothing of its own."""
    likeness = np.array([span.likeness for span in spans])
    order = likeness.argsort()
    activity = np.array([span.activity for span in spans])[order]
    usual = []
    for weights in np.where(activity > _ACTIVE * activity.max(), activity, 0).T:  # loud spans count more
        so_far = weights.cumsum()
        median, high = likeness[order][so_far.searchsorted(so_far[-1] * np.array([0.5, 1 - _BRIEF_SHARE]))]
        usual.append(max(median, high - _BRIEF_MARGIN) if weights.any() else 1.0)
    return usual


def _stereo_spans(blocks: Iterable[Block]) -> Iterator[Block]:
    """Yield a recording in spans, for as long as it has two channels and its first rate."""
    remaining = iter(blocks)
    first = next(remaining, None)
    if first is None:
        return
    rate = first[1]
    size = _SPAN_SECONDS * rate
    pending: list[Samples] = []
    count = 0
    for samples, block_rate in chain([first], remaining):
        if len(samples) != 2 or block_rate != rate or rate < _FRAMES_PER_SECOND:
            break
        pending.append(samples)
        count += samples.shape[1]
        while count >= size:
            joined = np.concatenate(pending, axis=1)
            yield joined[:, :size], rate
            pending = [joined[:, size:]]
            count -= size
    if 2 * count >= rate:
        yield np.concatenate(pending, axis=1), rate


def _measure(samples: Samples, rate: int) -> _Span:
    samples = np.nan_to_num(samples, posinf=0, neginf=0)
    samples = samples - samples.mean(axis=1, keepdims=True)
    size = rate // _FRAMES_PER_SECOND
    frames = samples[:, : samples.shape[1] // size * size].reshape(2, -1, size)
    top = _BANDS * _BAND_BINS
    power = np.abs(np.fft.rfft(frames * np.hanning(size))[..., :top]) ** 2
    bands = np.add.reduceat(power, np.arange(0, power.shape[-1], _BAND_BINS), axis=-1)  # (2, frames, bands)
    levels = np.log(bands + _FLOOR * bands.max(axis=(1, 2), keepdims=True) + 1e-20)
    left, right = (levels - levels.mean(axis=1, keepdims=True)).reshape(2, -1)
    scale = np.linalg.norm(left) * np.linalg.norm(right)
    loudness = (frames**2).mean(axis=-1)
    return _Span(
        products=samples @ samples.T / samples.shape[1],
        activity=np.maximum(loudness.mean(axis=-1) - 2 * np.quantile(loudness, 0.1, axis=-1), 0),
        likeness=float(left @ right / max(scale, 1e-6)),
    )
