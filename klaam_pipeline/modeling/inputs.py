"""A model's input, computed with numpy alone, so that an exported model needs no torch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from klaam_pipeline.audio import Samples

# These are fixed in SeamlessM4TFeatureExtractor.
WINDOW_SAMPLES = 400
HOP_SAMPLES = 160
_FFT_SIZE = 512
_PREEMPHASIS = 0.97
_PCM_SCALE = 2**15
_VARIANCE_EPSILON = 1e-7
_WINDOWS_AT_ONCE = 128  # few enough for the processor's cache

Features = NDArray[np.float32]


def normalize_waveform(clip: Samples, variance_epsilon: float) -> None:
    """Give a clip zero mean and unit variance in place. The extractor makes several copies to do so."""
    clip -= clip.mean()
    clip /= np.sqrt(np.square(clip).mean() + variance_epsilon)


class Filterbank:
    """The features of a SeamlessM4TFeatureExtractor, or of anything that has its `SETTINGS`."""

    SETTINGS = ("window", "mel_filters", "stride", "padding_value")

    def __init__(self, extractor: Any) -> None:
        self._window = np.asarray(extractor.window, np.float64) * _PCM_SCALE
        self._stride: int = extractor.stride  # windows that are stacked into one frame
        self._padding_value = extractor.padding_value
        # Each filter is summed over its few FFT bins. A matrix product would start BLAS threads in every
        # loader worker.
        filters = np.asarray(extractor.mel_filters, np.float32).T
        is_summed = filters > 0
        is_summed[:, 0] = True  # so that no sum is empty
        mel_bins, self._fft_bins = np.nonzero(is_summed)
        self._filter_weights = filters[is_summed][:, None]
        self._filter_starts = mel_bins.searchsorted(np.arange(len(filters)))

    def __call__(self, clips: Sequence[Samples]) -> tuple[Features, list[int]]:
        """Return the padded (clips, frames, stride x mel bins), and each clip's number of whole frames."""
        # In single precision, a loud band's rounding would show in the empty ones.
        spectra = [self._log_mel(np.asarray(clip, np.float64)) for clip in clips]
        longest = max(map(len, spectra))
        mel_bins = spectra[0].shape[1]
        frames = (longest + longest % 2) // self._stride  # the extractor pads to an even number of windows
        padded = np.full((len(clips), frames * self._stride, mel_bins), self._padding_value, np.float32)
        for row, spectrum in zip(padded, spectra, strict=True):
            row[: len(spectrum)] = spectrum[: len(row)]
        return padded.reshape(len(clips), frames, -1), [len(spectrum) // self._stride for spectrum in spectra]

    def _log_mel(self, clip: NDArray[np.float64]) -> Features:
        """Return (windows, mel bins), with each bin normalised over the clip."""
        # The window's first weight is 0, so pre-emphasis can be applied to the whole clip at once.
        emphasized = clip - _PREEMPHASIS * np.pad(clip[:-1], (1, 0))
        offsets = sliding_window_view(clip, WINDOW_SAMPLES)[::HOP_SAMPLES].mean(1, keepdims=True)
        windows = sliding_window_view(emphasized, WINDOW_SAMPLES)[::HOP_SAMPLES]
        energies = np.empty((len(windows), len(self._filter_starts)), np.float32)
        for first in range(0, len(windows), _WINDOWS_AT_ONCE):
            part = slice(first, first + _WINDOWS_AT_ONCE)
            energies[part] = self._mel_energies(windows[part] - (1 - _PREEMPHASIS) * offsets[part])
        log_mel = np.log(np.maximum(energies, np.finfo(np.float32).eps))
        # The first window is subtracted first, so that a constant bin comes out as exactly 0.
        centred = log_mel - log_mel[0]
        centred -= centred.mean(0, dtype=np.float64)
        variance = np.square(centred).sum(0, dtype=np.float64) / max(len(centred) - 1, 1)
        centred /= np.sqrt(variance + _VARIANCE_EPSILON)
        return centred

    def _mel_energies(self, windows: NDArray[np.float64]) -> Features:
        spectrum = np.fft.rfft(windows * self._window, _FFT_SIZE)
        power = (np.square(spectrum.real) + np.square(spectrum.imag)).astype(np.float32)
        return np.add.reduceat(power.T[self._fft_bins] * self._filter_weights, self._filter_starts).T
