"""The frozen feature encoder, with its convolutions computed as matrix multiplications.

Activations are matrices with a row for each time step and a column for each channel. A strided window is then
a view, and nothing is transposed or gathered.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from klaam_pipeline.frames import convolved_frames, convolved_length
from klaam_pipeline.modeling.fast.onednn_linear import linear, prefers_onednn

_CPU_PIECE_FRAMES = 50  # a second at a time stays in the cache


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One convolution of the feature encoder, with what follows it."""

    conv: nn.Conv1d
    norm: nn.Module | None  # a LayerNorm, or in the first stage a GroupNorm with a group for each channel
    activation: Callable[[Tensor], Tensor]


class FastFeatureEncoder:
    """The feature encoder for one forward pass. It holds rearranged copies of the weights."""

    def __init__(self, stages: Sequence[Stage], dtype: torch.dtype) -> None:
        self._stages = stages
        self._dtype = dtype
        # (channels out, taps x channels in)
        self._weights = [stage.conv.weight.transpose(1, 2).flatten(1).to(dtype) for stage in stages]
        self._hop = math.prod(stage.conv.stride[0] for stage in stages)  # samples between two frames
        self._window = 1  # samples that one frame sees
        for stage in reversed(stages):
            self._window = (self._window - 1) * stage.conv.stride[0] + stage.conv.kernel_size[0]

    def count_frames(self, samples: int) -> int:
        return int(convolved_frames(samples, [self._window], [self._hop]))

    def __call__(self, waveforms: Tensor, lengths: Sequence[int]) -> Tensor:
        """Map (clips, samples) to (clips, frames, channels). Frames past a clip's end hold anything."""
        weights, biases = self._first_stage_weights(waveforms, lengths)
        if waveforms.device.type == "cpu":
            return self._run_in_pieces(waveforms, lengths, weights, biases)
        return self._run(waveforms, weights, biases)

    def _run_in_pieces(
        self, waveforms: Tensor, lengths: Sequence[int], weights: Tensor, biases: Tensor
    ) -> Tensor:
        """Encode each clip a piece at a time, and skip its padding."""
        clips, samples = waveforms.shape
        channels = len(self._weights[-1])
        output = waveforms.new_zeros((clips, self.count_frames(samples), channels), dtype=self._dtype)
        for clip, length in enumerate(lengths):
            frames = self.count_frames(length)
            for start in range(0, frames, _CPU_PIECE_FRAMES):
                end = min(start + _CPU_PIECE_FRAMES, frames)
                piece = waveforms[clip, start * self._hop : (end - 1) * self._hop + self._window]
                output[clip, start:end] = self._run(piece[None], weights[clip, None], biases[clip, None])[0]
        return output

    def _first_stage_weights(self, waveforms: Tensor, lengths: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Return weights (clips, taps, channels) and biases (clips, 1, channels), with a GroupNorm folded in.

        A channel's mean and variance over a clip follow from those of the ten samples under the kernel.
        """
        conv = self._stages[0].conv
        norm = self._stages[0].norm
        # A filter may pass a millionth of the power, and single precision would lose its variance.
        weights = conv.weight[:, 0].T.double().expand(len(waveforms), -1, -1)
        biases = torch.zeros_like(weights[:, :1]) + (0 if conv.bias is None else conv.bias)
        if isinstance(norm, nn.GroupNorm):
            means, covariances = self._window_moments(waveforms, lengths)
            variances = (covariances @ weights * weights).sum(1, keepdim=True)
            weights = weights * norm.weight * torch.rsqrt(variances + norm.eps)
            biases = norm.bias - means @ weights
        return weights.to(self._dtype), biases.to(self._dtype)

    def _window_moments(self, waveforms: Tensor, lengths: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Return the mean (clips, 1, taps) and covariance (clips, taps, taps) of each clip's windows."""
        means = []
        covariances = []
        for waveform, length in zip(waveforms, lengths, strict=True):
            windows = self._first_stage_windows(waveform[:length].double())
            mean = windows.mean(0, keepdim=True)
            centred = windows - mean
            means.append(mean)
            covariances.append(centred.T @ centred / len(windows))
        return torch.stack(means), torch.stack(covariances)

    def _first_stage_windows(self, waveforms: Tensor) -> Tensor:
        conv = self._stages[0].conv
        return waveforms.unfold(-1, conv.kernel_size[0], conv.stride[0])

    def _run(self, waveforms: Tensor, weights: Tensor, biases: Tensor) -> Tensor:
        """Encode the clips as one signal, each starting on a frame. Frames that span two are dropped."""
        clips, samples = waveforms.shape
        first_stage = self._stages[0]
        rows_per_clip = math.ceil(samples / self._hop)
        width = rows_per_clip * self._hop + first_stage.conv.kernel_size[0] - first_stage.conv.stride[0]
        padded = nn.functional.pad(waveforms.to(self._dtype), (0, width - samples))
        windows = self._first_stage_windows(padded)
        # With no name for the convolution's output, its memory is freed as soon as it is normalised.
        rows = _normalize_and_activate(
            first_stage, torch.baddbmm(biases, windows.contiguous(), weights).flatten(0, 1)
        )
        for stage, weight in zip(self._stages[1:], self._weights[1:], strict=True):
            rows = _normalize_and_activate(stage, _convolve(stage.conv, weight, rows))
        channels = rows.shape[1]
        shape = (clips, self.count_frames(samples), channels)
        return rows.as_strided(shape, (rows_per_clip * channels, channels, 1))


def _convolve(conv: nn.Conv1d, weight: Tensor, rows: Tensor) -> Tensor:
    """Convolve (time, channels) without copying it.

    A matrix's rows may not overlap, so a kernel wider than its stride takes several multiplications.
    """
    values = rows.flatten()
    hop = conv.stride[0] * rows.shape[1]
    if prefers_onednn(rows, weight):  # it takes a copy of the rows in any case
        return linear(values.unfold(0, weight.shape[1], hop), weight, conv.bias)
    output_length = convolved_length(len(rows), conv.kernel_size[0], conv.stride[0])
    factors = []
    for index, kernel_part in enumerate(weight.split(hop, dim=1)):
        windows = values[index * hop :].unfold(0, kernel_part.shape[1], hop)[:output_length]
        factors.append((windows, kernel_part.T))
    windows, taps = factors[0]
    output = windows @ taps if conv.bias is None else torch.addmm(conv.bias.to(rows.dtype), windows, taps)
    for windows, taps in factors[1:]:
        output.addmm_(windows, taps)
    return output


def _normalize_and_activate(stage: Stage, rows: Tensor) -> Tensor:
    norm = stage.norm
    if isinstance(norm, nn.LayerNorm):  # a GroupNorm is already folded into the weights
        weight = norm.weight.to(rows.dtype)
        bias = norm.bias.to(rows.dtype)
        rows = nn.functional.layer_norm(rows, norm.normalized_shape, weight, bias, norm.eps)
    return stage.activation(rows)
