"""The positional convolution through the FFT. With 128 taps that takes a thirtieth of the products."""

import math

import torch
from torch import Tensor, nn


def convolve_positions(conv: nn.Conv1d, frames: Tensor) -> Tensor:
    """(clips, frames, channels) to the same, by overlap-save on complex numbers, which autocast leaves be."""
    (clips, length, channels), (taps,), groups = frames.shape, conv.kernel_size, conv.groups
    blocks, size = math.ceil(length / taps), 2 * taps
    padded = nn.functional.pad(frames.float().mT, (taps // 2, (blocks + 1) * taps - length - taps // 2))
    signal = torch.fft.rfft(padded.unflatten(1, (groups, -1)).unfold(-1, size, taps))
    kernel = torch.fft.rfft(conv.weight.float().unflatten(0, (groups, -1)), size).conj()
    # clip, group, channel in or out, block, frequency
    mixed = torch.fft.irfft(torch.einsum("cgibf,goif->cgobf", signal, kernel), size)[..., :taps]
    return (mixed.reshape(clips, channels, -1)[..., :length].mT + conv.bias).to(frames.dtype)
