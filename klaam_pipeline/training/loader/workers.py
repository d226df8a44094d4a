"""Loading batches ahead of the device, in worker processes."""

import mmap
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from multiprocessing import reduction
from tempfile import TemporaryFile
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from transformers import TrainingArguments

from klaam_pipeline.training.runtime.signals import leave_signals_to_parent

_Batch = TypeVar("_Batch")

# Python 3.14 no longer forks by default, and each worker would then import torch and copy the corpora.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"


def make_loader(batches: Dataset[_Batch], plan: Iterable[Any], args: TrainingArguments) -> DataLoader[_Batch]:
    """Return a loader that yields one batch for each item of `plan`."""
    worker_options = {}
    if args.dataloader_num_workers:  # DataLoader refuses these without workers
        start_method = getattr(args, "dataloader_multiprocessing_context", None) or START_METHOD
        worker_options = {
            "prefetch_factor": args.dataloader_prefetch_factor,
            "multiprocessing_context": start_method,
            "worker_init_fn": _set_up_worker,
        }
    return _Loader(
        batches,
        sampler=plan,
        batch_size=None,
        num_workers=args.dataloader_num_workers,
        pin_memory=args.dataloader_pin_memory and args.device.type not in ("cpu", "mps"),
        **worker_options,
    )


@contextmanager
def hiding_main_script() -> Iterator[None]:
    """Keep processes that are spawned in the block from running the user's script again.

    They need nothing from it, and a script with no `__main__` guard would start training in each.
    """
    script = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = script


class _Loader(DataLoader[_Batch]):
    def __iter__(self) -> Any:
        with hiding_main_script():
            return super().__iter__()


def _set_up_worker(_number: int) -> None:
    leave_signals_to_parent()
    if sys.platform == "linux":
        reduction.ForkingPickler.register(Tensor, _send_tensor)


def _send_tensor(tensor: Tensor) -> tuple[Any, ...]:
    """Pickle a tensor as an unnamed file in memory. torch would use /dev/shm, which has 64 MB in Docker."""
    in_memory = hasattr(os, "memfd_create")  # some builds of Python lack it
    with os.fdopen(os.memfd_create("batch"), "wb") if in_memory else TemporaryFile() as file:
        if tensor.numel():
            file.write(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
        file.flush()
        handle = reduction.DupFd(file.fileno())
    return _receive_tensor, (handle, tensor.dtype, tensor.shape)


def _receive_tensor(handle: Any, dtype: torch.dtype, shape: torch.Size) -> Tensor:
    with os.fdopen(handle.detach(), "r+b") as file:
        if not shape.numel():  # an empty file cannot be mapped
            return torch.empty(shape, dtype=dtype)
        return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=dtype).view(shape)
