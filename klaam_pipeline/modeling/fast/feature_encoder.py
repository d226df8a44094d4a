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
from klaam_pipeline.modeling.fast.cpu_layers import linear, prefers_onednn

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


# The Fourier transforms are matrix multiplications too. Unlike an FFT, those run in half precision, put
# frequency on the outer axis without a copy, and need no plan for each new shape.
def convolve_positions(conv: nn.Conv1d, frames: Tensor) -> Tensor:
    """Map (clips, frames, channels) to the same, by overlap-save in blocks of as many frames as taps."""
    clips, length, channels = frames.shape
    (taps,) = conv.kernel_size
    groups = conv.groups
    width = channels // groups
    blocks = math.ceil(length / taps)
    size = 2 * taps  # of each Fourier transform
    cosines, sines = _fourier_basis(size, frames.device)

    padded = nn.functional.pad(frames, (0, 0, taps // 2, (blocks + 1) * taps - length - taps // 2))
    grouped = padded.unflatten(2, (groups, width))
    windows = grouped.unfold(1, size, taps)  # (clips, blocks, groups, width, size)
    signal = windows.permute(4, 2, 0, 1, 3).reshape(size, -1)
    kernel = conv.weight.flatten(0, 1).T  # (taps, channels out x width)
    # Each is a matrix for every frequency and group. The signal is scaled down, for float16's range.
    signal_cos = (cosines / size @ signal).view(-1, clips * blocks, width)
    signal_sin = (sines / size @ signal).view(-1, clips * blocks, width)
    kernel_cos = (cosines[:, :taps] @ kernel).view(-1, width, width).mT
    kernel_sin = (sines[:, :taps] @ kernel).view(-1, width, width).mT
    mixed_cos = torch.baddbmm(signal_cos @ kernel_cos, signal_sin, kernel_sin).view(taps + 1, -1)
    mixed_sin = torch.baddbmm(signal_sin @ kernel_cos, signal_cos, kernel_sin, alpha=-1).view(taps + 1, -1)

    # All frequencies but the lowest and the highest also stand for their mirror images.
    counts = nn.functional.pad(cosines.new_full((taps - 1,), 2), (1, 1), value=1)
    output = torch.addmm(cosines[:, :taps].T * counts @ mixed_cos, sines[:, :taps].T * counts, mixed_sin)
    output = output.view(taps, groups, clips, blocks, width).permute(2, 3, 0, 1, 4)
    output = output.reshape(clips, -1, channels)[:, :length]
    if conv.bias is not None:
        output = output + conv.bias
    return output.to(frames.dtype)


def _fourier_basis(size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the cosines and sines of a real Fourier transform, each as (frequencies, size)."""
    times = torch.arange(size, device=device)
    angles = (times[: size // 2 + 1, None] * times % size) * (2 * math.pi / size)
    return angles.cos(), angles.sin()
