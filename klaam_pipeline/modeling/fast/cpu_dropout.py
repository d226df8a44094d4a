"""Dropout for a CPU, where torch takes longer to draw a mask than to compute what it masks."""

import numpy as np
import torch
from torch import Tensor, nn

_LEVELS = 2**16  # the chance is rounded to a multiple of 1 / _LEVELS


def dropout(values: Tensor, chance: float) -> Tensor:
    dropped = round(chance * _LEVELS)
    if values.device.type != "cpu" or not 0 < dropped < _LEVELS or torch.compiler.is_compiling():
        return nn.functional.dropout(values, chance)
    # Seeded by torch, whose state set_seed sets and activation checkpointing restores.
    generator = np.random.SFC64(int(torch.randint(2**62, ())))
    draws = generator.random_raw(values.numel() // 4 + 1).view(np.uint16)[: values.numel()]
    kept = torch.from_numpy((draws >= dropped).view(np.uint8)).view(values.shape)
    return values * kept.to(values.dtype).mul_(_LEVELS / (_LEVELS - dropped))


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p) if self.training else input
