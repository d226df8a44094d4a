"""Choosing a device, and copying to it without waiting."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from klaam_pipeline.errors import InputError, OutOfMemoryError

logger = logging.getLogger(__name__)

_DEVICE_FILES = Path("/dev")
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA_VENDOR = "0x10de"
_DISPLAY_CLASS = "0x03"
# Allocations that fail outside torch's allocator raise a plain RuntimeError.
_OUT_OF_MEMORY_PHRASES = ("out of memory", "_ALLOC_FAILED", "can't allocate memory")


def choose_device(name: str | None) -> torch.device:
    """Return the device called `name`, or by default a GPU if one is usable."""
    if name is None:
        return find_accelerator("--device cpu") or torch.device("cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"device is {name!r}, which this machine lacks; give cpu or cuda:0") from error


def find_accelerator(cpu_flag: str) -> torch.device | None:
    """Return the GPU that torch can use. Warn if there is none although the machine has an NVIDIA card."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None and _has_nvidia_card():
        logger.warning(
            "This machine has an NVIDIA GPU, but the CPU is used: %s. Give %s if that is intended",
            _why_cuda_is_unusable(),
            cpu_flag,
        )
    return accelerator


def inference_batch_seconds(device: torch.device) -> float:
    """Return the default seconds of audio in a batch without gradients. More is no faster on a CPU."""
    return 20.0 if device.type == "cpu" else 240.0


def describe_device(device: torch.device) -> str:
    """Return the device with its GPU model or its number of threads, for logs."""
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    if device.type == "cpu":
        threads = torch.get_num_threads()
        return "cpu (1 thread)" if threads == 1 else f"cpu ({threads} threads)"
    return str(device)


def disable_cudnn_attention() -> None:
    """Keep torch from cuDNN's attention, which takes up to a second to plan for each new batch shape."""
    torch.backends.cuda.enable_cudnn_sdp(False)


def limit_mps_memory(device: torch.device) -> None:
    """Make a Mac's GPU run out of memory before it swaps. By default it takes 1.7 times what fits."""
    if device.type == "mps" and "PYTORCH_MPS_HIGH_WATERMARK_RATIO" not in os.environ:
        torch.mps.set_per_process_memory_fraction(1.0)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is a failed allocation, in torch or in a CUDA library."""
    if isinstance(error, torch.OutOfMemoryError):
        return True
    return any(phrase in str(error) for phrase in _OUT_OF_MEMORY_PHRASES)


def upload(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy to `device` without waiting for the work that is queued there."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def to_device(batch: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """Upload a batch's tensors, and leave its other values as they are."""
    return {
        key: upload(value, device) if isinstance(value, Tensor) else value for key, value in batch.items()
    }


def _has_nvidia_card() -> bool:
    """Look for a card in the device files, as in a container, and on the PCI bus, as without a driver."""
    if any(_DEVICE_FILES.glob("nvidia[0-9]*")):
        return True
    return any(
        vendor.read_text().strip() == _NVIDIA_VENDOR
        and vendor.with_name("class").read_text().startswith(_DISPLAY_CLASS)
        for vendor in _PCI_DEVICES.glob("*/vendor")
    )


def _why_cuda_is_unusable() -> str:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is built without CUDA; install a build with it"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        cause = str(error).partition(". ")[0].rstrip(".")
    else:
        cause = "no device is available"
    return (
        f'CUDA says "{cause}"; check CUDA_VISIBLE_DEVICES, and that nvidia-smi shows a driver for CUDA '
        f"{torch.version.cuda}, which this torch is built for"
    )


@contextmanager
def explaining_out_of_memory(device: torch.device, advice: str) -> Iterator[None]:
    """Turn torch's out-of-memory errors into an OutOfMemoryError that gives `advice`."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise OutOfMemoryError(f"{device}: ran out of memory; {advice}") from error


def count_reader_threads(device: torch.device) -> int:
    """Return how many recordings to read at once. A thread finds speech at about 400 times real time."""
    cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return 2 if device.type == "cpu" else min(max(cores - 1, 2), 8)
