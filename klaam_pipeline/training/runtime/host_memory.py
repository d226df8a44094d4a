"""Measure RAM: how much is free, and how much a computation takes."""

import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# A container's limit, under cgroup 2 and 1.
_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def free_bytes() -> int:
    """Return this rank's share of the RAM that the machine, its container and `ulimit -v` leave free."""
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    process = psutil.Process()
    used = process.memory_info()
    bounds = [psutil.virtual_memory().available // local_ranks]
    for file in _LIMIT_FILES:
        with suppress(OSError, ValueError):  # no such file, or "max"
            container_limit = int(Path(file).read_text())
            bounds.append(container_limit // local_ranks - used.rss)
    if hasattr(process, "rlimit"):
        address_space_limit, _ = process.rlimit(psutil.RLIMIT_AS)
        if address_space_limit > 0:
            bounds.append(address_space_limit - used.vms)
    return int(min(bounds))


def peak_bytes(compute: Callable[[], None]) -> int:
    """Return the most memory that the tensors made by `compute` hold at once."""
    with _LiveTensors() as live_tensors:
        compute()
    return live_tensors.peak_bytes


class _LiveTensors(TorchDispatchMode):
    """Follows each new tensor from the operation that makes it until it is freed."""

    def __init__(self) -> None:
        super().__init__()
        self.peak_bytes = 0
        self._bytes_by_address: dict[int, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        input_addresses = {storage.data_ptr() for storage in _storages([args, kwargs])}
        for storage in _storages(result):
            address = storage.data_ptr()
            if address in input_addresses:  # a view
                continue
            self._bytes_by_address[address] = storage.nbytes()
            weakref.finalize(storage, self._bytes_by_address.pop, address, None)
            self.peak_bytes = max(self.peak_bytes, sum(self._bytes_by_address.values()))
        return result


def _storages(tree: Any) -> list[torch.UntypedStorage]:
    """Return the storages in `tree`. oneDNN's tensors show none, and last for one matrix multiplication."""
    tensors = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))
    return [tensor.untyped_storage() for tensor in tensors if not tensor.is_mkldnn]
