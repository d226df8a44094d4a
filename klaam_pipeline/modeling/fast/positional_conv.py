"""The positional convolution in the frequency domain, where 128 taps take an eighth of the multiplications.

The Fourier transforms are matrix multiplications too. Unlike an FFT, those run in half precision, put
frequency on the outer axis without a copy, and need no plan for each new shape.
"""

import math

import torch
from torch import Tensor, nn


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
