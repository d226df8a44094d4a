"""Matrix products by oneDNN, for the CPUs on which torch's default, MKL, is slower."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

_LEAST_WEIGHTS = 2**18  # below this, setting up oneDNN's kernel takes longer than the product


def _is_amd_with_avx512() -> bool:
    with suppress(OSError), Path("/proc/cpuinfo").open() as description:
        return "AuthenticAMD" in description.read(200) and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return False


_MKL_IS_SLOW = torch.backends.mkldnn.is_available() and _is_amd_with_avx512()


def prefers_onednn(rows: Tensor, weight: Tensor) -> bool:
    return (
        _MKL_IS_SLOW
        and rows.device.type == "cpu"
        and rows.dtype == weight.dtype == torch.float32
        and weight.numel() >= _LEAST_WEIGHTS
        and not (torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling())
    )


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = _Product.apply if prefers_onednn(rows, weight) else nn.functional.linear
    return product(rows, weight, bias)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class _Product(torch.autograd.Function):
    """Autograd through to_mkldnn would hold each input twice."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return torch.ops.mkldnn._linear_pointwise(rows.contiguous(), weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), needed = ctx.saved_tensors, ctx.needs_input_grad
        of_rows, of_weight, of_bias = torch.ops.aten.mkldnn_linear_backward(
            rows.to_mkldnn(), gradient.to_mkldnn(), weight, needed
        )
        return of_rows.to_dense() if needed[0] else None, of_weight, of_bias if needed[2] else None
