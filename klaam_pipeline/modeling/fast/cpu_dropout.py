"""Dropout for a CPU, where torch takes longer to draw a mask than to compute what it masks."""

import numpy as np
import torch
from torch import Tensor, nn

_LEVELS = 2**16  # the probability is rounded to a multiple of 1 / _LEVELS


def dropout(values: Tensor, probability: float) -> Tensor:
    """Apply dropout, on a CPU with a mask made from 16 random bits for each value."""
    threshold = round(probability * _LEVELS)
    if values.device.type != "cpu" or not 0 < threshold < _LEVELS or torch.compiler.is_compiling():
        return nn.functional.dropout(values, probability)
    # Seeded by torch, whose state set_seed sets and activation checkpointing restores.
    generator = np.random.SFC64(int(torch.randint(2**62, ())))
    draws = generator.random_raw(values.numel() // 4 + 1).view(np.uint16)[: values.numel()]
    kept = torch.from_numpy((draws >= threshold).view(np.uint8)).view(values.shape)
    return values * kept.to(values.dtype).mul_(_LEVELS / (_LEVELS - threshold))


class Dropout(nn.Dropout):
    """`nn.Dropout` with the faster mask."""

    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p) if self.training else input
