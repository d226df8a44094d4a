"""Choosing and applying the floating-point type that a model computes in."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """Return the type that `--dtype` names. auto is the half precision that the hardware has, if any."""
    if name != "auto":
        return getattr(torch, name)
    if has_native_bfloat16(device):
        return torch.bfloat16
    has_tensor_cores = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0)
    return torch.float16 if has_tensor_cores else torch.float32


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def has_native_bfloat16(device: torch.device) -> bool:
    """Return whether bfloat16 is faster than float32 on `device`. Where it is emulated, it is slower."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    return torch.cpu._is_avx512_bf16_supported()  # every CPU with AMX has it too


@contextmanager
def computing_in(dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    """Compute in half precision under autocast, or in true float32, with neither autocast nor TF32."""
    if dtype != torch.float32:
        with torch.autocast(device.type, dtype):
            yield
        return
    with torch.autocast(device.type, enabled=False), without_tf32():
        yield


@contextmanager
def without_tf32() -> Iterator[None]:
    """Switch TF32 off, which rounds float32 to 10 bits and which cuDNN uses by default."""
    operations = [torch.backends.cuda.matmul, torch.backends.cudnn.conv]  # type: ignore[attr-defined]
    previous = [operation.fp32_precision for operation in operations]
    for operation in operations:
        operation.fp32_precision = "ieee"
    try:
        yield
    finally:
        for operation, precision in zip(operations, previous, strict=True):
            operation.fp32_precision = precision


@torch.no_grad()
def zero_key_biases(model: nn.Module) -> None:
    """Zero the bias of the attention keys, which changes no result and makes half precision accurate.

    The bias adds the same to all of a query's scores, so softmax ignores it and it can grow freely in
    training. In base-960h's top layer it lifts the scores to 18,000, where the rounding of bfloat16 is larger
    than their differences.
    """
    for name, parameter in model.named_parameters():
        if name.endswith((".attention.k_proj.bias", ".attention.k_proj.base_layer.bias")):  # under LoRA
            parameter.zero_()


def round_matrices(model: nn.Module, dtype: torch.dtype) -> None:
    """Store the linear layers in `dtype`, for inference. Autocast would convert them in every pass."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) or name.endswith(("pointwise_conv1", "pointwise_conv2")):
            module.to(dtype)


def release_checkpoint(model: nn.Module) -> None:
    """Copy the weights that are still float32, since any of them keeps the whole file mapped in memory."""
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_cpu and tensor.dtype == torch.float32:
            tensor.data = tensor.data.clone()


@contextmanager
def rounded_matrices(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Apply `round_matrices` inside the `with` block, and restore the exact weights after it."""
    exact_weights = [(parameter, parameter.data) for parameter in model.parameters()]
    round_matrices(model, dtype)
    try:
        yield
    finally:
        for parameter, data in exact_weights:
            parameter.data = data
