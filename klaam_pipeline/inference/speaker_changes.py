"""Finding where one speaker follows another without a pause, by the Bayesian information criterion (BIC).

A model normalises and attends over its whole window, so it hears a voice worse beside another voice.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from klaam_pipeline.audio import SAMPLE_RATE, Samples

_FRAME_SAMPLES = 400
_HOP_SAMPLES = 160
_MEL_BANDS = 32
_CEPSTRA = 20  # the first is the level
_STEP_FRAMES = 5  # between the places that are tried
_MIN_TURN_STEPS = 14  # 0.7 s; less gives no usable covariance
_PENALTY_WEIGHT = 1.6  # at the textbook's 1, a single reader is cut every few seconds
_NEARBY_FRAMES = 10  # a cut moves this far to the quietest moment, to spare a word
_VARIANCE_FLOOR = 1e-3  # for digital silence and steady tones
_SEARCH_SAMPLES = 20 * SAMPLE_RATE  # searched at once, which bounds the memory
_UNSETTLED_SAMPLES = SAMPLE_RATE  # a change this near a search's end may be misplaced, so the next finds it

Floats = NDArray[np.float64]


def find_changes(samples: Samples) -> list[float]:
    """Return the seconds at which the voice or the microphone clearly changes, in order."""
    changes: list[int] = []
    start = 0
    while True:
        found = [start + sample for sample in _search(samples[start : start + _SEARCH_SAMPLES])]
        end = start + _SEARCH_SAMPLES
        if end >= len(samples):
            return [sample / SAMPLE_RATE for sample in changes + found]
        settled = [sample for sample in found if sample < end - _UNSETTLED_SAMPLES]
        changes += settled
        start = max([start + _SEARCH_SAMPLES // 2, *settled])


def _search(samples: Samples) -> list[int]:
    """Return the sample of each change."""
    if len(samples) < 2 * _MIN_TURN_STEPS * _STEP_FRAMES * _HOP_SAMPLES:
        return []
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(samples, _FRAME_SAMPLES // 2), _FRAME_SAMPLES)
    spectra = np.fft.rfft(frames[::_HOP_SAMPLES] * np.hanning(_FRAME_SAMPLES))
    log_mel = np.log((spectra.real**2 + spectra.imag**2) @ _mel_filters() + 1e-10)
    cosines = np.cos(np.outer(np.arange(_MEL_BANDS) + 0.5, np.arange(_CEPSTRA)) * np.pi / _MEL_BANDS)
    steps = _split(_running_moments(log_mel @ cosines))
    level = np.convolve(np.logaddexp.reduce(log_mel, axis=1), np.ones(_STEP_FRAMES), "same")
    earliest = (step * _STEP_FRAMES - _NEARBY_FRAMES for step in steps)
    return [
        (first + int(level[first:][: 2 * _NEARBY_FRAMES + 1].argmin())) * _HOP_SAMPLES for first in earliest
    ]


@cache
def _mel_filters() -> Floats:
    edges = np.geomspace(700, 700 + SAMPLE_RATE / 2, _MEL_BANDS + 2) - 700
    hertz = np.fft.rfftfreq(_FRAME_SAMPLES, 1 / SAMPLE_RATE)
    return np.stack([np.interp(hertz, edges[band : band + 3], [0, 1, 0]) for band in range(_MEL_BANDS)], 1)


def _running_moments(cepstra: Floats) -> Floats:
    """Return the sum of the outer products of (1, *cepstra) before each step, and after the last.

    The difference of two such matrices holds the count, sum and squares of the frames between them.
    """
    whole_steps = cepstra[: len(cepstra) // _STEP_FRAMES * _STEP_FRAMES]
    steps = np.insert(whole_steps, 0, 1, axis=1).reshape(-1, _STEP_FRAMES, 1 + _CEPSTRA)
    return np.insert(steps.transpose(0, 2, 1) @ steps, 0, 0, axis=0).cumsum(axis=0)


def _split(moments: Floats) -> list[int]:
    """Return the step at which two Gaussians fit best, if they fit clearly better than one, and so on."""
    candidates = moments[_MIN_TURN_STEPS:-_MIN_TURN_STEPS]
    if not len(candidates):
        return []
    whole = moments[-1:] - moments[0]
    gains = _cost(whole) - _cost(candidates - moments[0]) - _cost(moments[-1] - candidates)
    parameters = _CEPSTRA + _CEPSTRA * (_CEPSTRA + 1) / 2
    if not gains.max() > _PENALTY_WEIGHT * parameters / 2 * np.log(whole[0, 0, 0]):
        return []
    step = _MIN_TURN_STEPS + int(gains.argmax())
    return [*_split(moments[: step + 1]), step, *(step + later for later in _split(moments[step:]))]


def _cost(moments: Floats) -> Floats:
    """Return the negative log-likelihood of each span's frames under its own Gaussian, less a constant."""
    counts = moments[:, 0, 0]
    floor = np.diag([0, *[_VARIANCE_FLOOR] * _CEPSTRA])
    # With the row and column of means, the determinant is that of the covariance.
    _, log_determinants = np.linalg.slogdet(moments / counts[:, None, None] + floor)
    return counts * log_determinants / 2
