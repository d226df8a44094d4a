"""A linear layer and a dropout that are faster on a CPU."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_MIN_WEIGHTS = 2**18  # below this, setting up oneDNN's kernel takes longer than the multiplication
_LEVELS = 2**16  # the probability is rounded to a multiple of 1 / _LEVELS


def _is_amd_with_avx512() -> bool:
    with suppress(OSError), Path("/proc/cpuinfo").open() as description:
        is_amd = "AuthenticAMD" in description.read(200)
        return is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return False


_MKL_IS_SLOW = torch.backends.mkldnn.is_available() and _is_amd_with_avx512()


def prefers_onednn(inputs: Tensor, weight: Tensor) -> bool:
    """Return whether oneDNN multiplies these two faster than torch's default does."""
    return (
        _MKL_IS_SLOW
        and inputs.device.type == "cpu"
        and inputs.dtype == weight.dtype == torch.float32
        and weight.numel() >= _MIN_WEIGHTS
        and not (torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling())
    )


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `nn.functional.linear` with the faster library."""
    multiply = _OneDnnLinear.apply if prefers_onednn(inputs, weight) else nn.functional.linear
    return multiply(inputs, weight, bias)


class Linear(nn.Linear):
    """`nn.Linear` with the faster library."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class _OneDnnLinear(torch.autograd.Function):
    """A linear layer in oneDNN. Plain autograd through to_mkldnn would hold each input twice."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return torch.ops.mkldnn._linear_pointwise(inputs.contiguous(), weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        inputs_need_gradient, _, bias_needs_gradient = ctx.needs_input_grad
        inputs_gradient, weight_gradient, bias_gradient = torch.ops.aten.mkldnn_linear_backward(
            inputs.to_mkldnn(), gradient.to_mkldnn(), weight, ctx.needs_input_grad
        )
        return (
            inputs_gradient.to_dense() if inputs_need_gradient else None,
            weight_gradient,
            bias_gradient if bias_needs_gradient else None,
        )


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
