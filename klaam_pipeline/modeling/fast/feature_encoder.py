"""The frozen convolutions, as matrix products on rows of channels.

With time as the outer axis a strided window is a view, and nothing is transposed or gathered.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from klaam_pipeline.frames import convolved_frames
from klaam_pipeline.modeling.fast.onednn_linear import linear, prefers_onednn

_CPU_PIECE_FRAMES = 50  # a second at a time stays in the cache


@dataclass(frozen=True)
class Stage:
    conv: nn.Conv1d
    norm: nn.Module | None  # a LayerNorm, or in the first stage a GroupNorm with a group for each channel
    activation: Callable[[Tensor], Tensor]


class FastFeatureEncoder:
    """For one forward pass, since it holds rearranged copies of the weights."""

    def __init__(self, stages: Sequence[Stage], dtype: torch.dtype) -> None:
        self._stages, self._dtype = stages, dtype
        # (channels out, taps x channels in)
        self._weights = [stage.conv.weight.transpose(1, 2).flatten(1).to(dtype) for stage in stages]
        self._hop = math.prod(stage.conv.stride[0] for stage in stages)  # samples a frame
        self._window = 1  # samples that one frame sees
        for stage in reversed(stages):
            self._window = (self._window - 1) * stage.conv.stride[0] + stage.conv.kernel_size[0]

    def count_frames(self, samples: int) -> int:
        return int(convolved_frames(samples, [self._window], [self._hop]))

    def __call__(self, waves: Tensor, lengths: Sequence[int]) -> Tensor:
        """(clips, samples) to (clips, frames, channels). Frames past a clip's end hold anything."""
        weights, biases = self._first_stage(waves, lengths)
        if waves.device.type == "cpu":
            return self._run_in_pieces(waves, lengths, weights, biases)
        return self._run(waves, weights, biases)

    def _run_in_pieces(
        self, waves: Tensor, lengths: Sequence[int], weights: Tensor, biases: Tensor
    ) -> Tensor:
        shape = len(waves), self.count_frames(waves.shape[1]), len(self._weights[-1])
        output = waves.new_zeros(shape, dtype=self._dtype)
        for clip, frames in enumerate(map(self.count_frames, lengths)):
            for first in range(0, frames, _CPU_PIECE_FRAMES):
                last = min(first + _CPU_PIECE_FRAMES, frames)
                piece = waves[clip, first * self._hop : (last - 1) * self._hop + self._window]
                output[clip, first:last] = self._run(piece[None], weights[clip, None], biases[clip, None])[0]
        return output

    def _first_stage(self, waves: Tensor, lengths: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Weights (clips, taps, channels) and biases (clips, 1, channels), with any GroupNorm folded in.

        A channel's mean and variance over a clip follow from those of the ten samples under the kernel.
        """
        conv, norm = self._stages[0].conv, self._stages[0].norm
        # A filter may pass a millionth of the power, and single precision would lose its variance.
        weights = conv.weight[:, 0].T.double().expand(len(waves), -1, -1)
        biases = torch.zeros_like(weights[:, :1]) + (0 if conv.bias is None else conv.bias)
        if isinstance(norm, nn.GroupNorm):
            taps = (self._taps(wave[:length].double()) for wave, length in zip(waves, lengths, strict=True))
            means, covariances = map(torch.stack, zip(*map(_moments, taps), strict=True))
            variances = (covariances @ weights * weights).sum(1, keepdim=True)
            weights = weights * norm.weight * torch.rsqrt(variances + norm.eps)
            biases = norm.bias - means @ weights
        return weights.to(self._dtype), biases.to(self._dtype)

    def _taps(self, waves: Tensor) -> Tensor:
        conv = self._stages[0].conv
        return waves.unfold(-1, conv.kernel_size[0], conv.stride[0])

    def _run(self, waves: Tensor, weights: Tensor, biases: Tensor) -> Tensor:
        """The clips become one signal, each starting on a frame. Frames that span two are dropped."""
        (clips, samples), first = waves.shape, self._stages[0]
        slots = math.ceil(samples / self._hop)
        width = slots * self._hop + first.conv.kernel_size[0] - first.conv.stride[0]
        taps = self._taps(nn.functional.pad(waves.to(self._dtype), (0, width - samples)))
        rows = _finish(first, torch.baddbmm(biases, taps.contiguous(), weights).flatten(0, 1))
        for stage, weight in zip(self._stages[1:], self._weights[1:], strict=True):
            rows = _finish(stage, _convolve(stage.conv, weight, rows))
        channels = rows.shape[1]
        return rows.as_strided((clips, self.count_frames(samples), channels), (slots * channels, channels, 1))


def _moments(taps: Tensor) -> tuple[Tensor, Tensor]:
    mean = taps.mean(0, keepdim=True)
    centred = taps - mean
    return mean, centred.T @ centred / len(taps)


def _convolve(conv: nn.Conv1d, weight: Tensor, rows: Tensor) -> Tensor:
    """A matrix's rows may not overlap, so a kernel wider than its stride takes several products."""
    (kernel,), (stride,), channels = conv.kernel_size, conv.stride, rows.shape[1]
    count, hop = (len(rows) - kernel) // stride + 1, stride * channels
    if prefers_onednn(rows, weight):  # it takes a copy of the rows in any case
        return linear(rows.flatten().unfold(0, weight.shape[1], hop), weight, conv.bias)
    (window, taps), *others = (
        (rows.flatten()[number * hop :].unfold(0, part.shape[1], hop)[:count], part.T)
        for number, part in enumerate(weight.split(hop, dim=1))
    )
    output = window @ taps if conv.bias is None else torch.addmm(conv.bias.to(rows.dtype), window, taps)
    for window, taps in others:
        output.addmm_(window, taps)
    return output


def _finish(stage: Stage, rows: Tensor) -> Tensor:
    if isinstance(norm := stage.norm, nn.LayerNorm):
        weight, bias = norm.weight.to(rows.dtype), norm.bias.to(rows.dtype)
        rows = nn.functional.layer_norm(rows, norm.normalized_shape, weight, bias, norm.eps)
    return stage.activation(rows)
