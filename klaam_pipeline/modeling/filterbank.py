"""w2v-BERT's log-mel features. transformers computes them one window at a time, which starves a GPU."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from transformers import SeamlessM4TFeatureExtractor

from klaam_pipeline.audio import Samples

# These are fixed in SeamlessM4TFeatureExtractor.
WINDOW_SAMPLES = 400
HOP_SAMPLES = 160
_FFT_SIZE = 512
_PREEMPHASIS = 0.97
_PCM_SCALE = 2**15
_VARIANCE_EPSILON = 1e-7


class Filterbank:
    """The features of SeamlessM4TFeatureExtractor, computed for all of a clip's windows at once."""

    def __init__(self, extractor: SeamlessM4TFeatureExtractor) -> None:
        self._window = torch.tensor(extractor.window * _PCM_SCALE, dtype=torch.float64)
        self._mel_filters = torch.tensor(extractor.mel_filters, dtype=torch.float32)
        self._stride = extractor.stride  # windows that are stacked into one frame
        self._padding_value = extractor.padding_value

    def __call__(self, clips: Sequence[Samples]) -> tuple[Tensor, list[int]]:
        """Return the padded (clips, frames, stride x mel bins), and each clip's number of whole frames."""
        # In single precision, a loud band's rounding would show in the empty ones.
        spectra = [self._log_mel(torch.as_tensor(clip, dtype=torch.float64)) for clip in clips]
        longest = max(map(len, spectra))
        mel_bins = spectra[0].shape[1]
        frames = (longest + longest % 2) // self._stride  # the extractor pads to an even number of windows
        padded = torch.full((len(clips), longest + 1, mel_bins), float(self._padding_value))
        for row, spectrum in zip(padded, spectra, strict=True):
            row[: len(spectrum)] = spectrum
        stacked = padded[:, : frames * self._stride].reshape(len(clips), frames, -1)
        return stacked, [len(spectrum) // self._stride for spectrum in spectra]

    def _log_mel(self, clip: Tensor) -> Tensor:
        """Return (windows, mel bins), with each bin normalised over the clip."""
        # The window's first weight is 0, so pre-emphasis can be applied to the whole clip at once.
        emphasized = clip - _PREEMPHASIS * nn.functional.pad(clip[:-1], (1, 0))
        offsets = clip.unfold(0, WINDOW_SAMPLES, HOP_SAMPLES).mean(1, keepdim=True)
        windows = emphasized.unfold(0, WINDOW_SAMPLES, HOP_SAMPLES) - (1 - _PREEMPHASIS) * offsets
        spectrum = torch.fft.rfft(windows.mul_(self._window), _FFT_SIZE)
        power = spectrum.real.square().addcmul_(spectrum.imag, spectrum.imag)
        log_mel = (power.float() @ self._mel_filters).clamp_(min=torch.finfo(torch.float32).eps).log_()
        # The first window is subtracted first, so that a constant bin comes out as exactly 0.
        centred = log_mel - log_mel[0]
        centred -= centred.mean(0)
        variance = centred.square().sum(0) / (len(centred) - 1)
        return centred.mul_(torch.rsqrt(variance + _VARIANCE_EPSILON))
