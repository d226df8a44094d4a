"""Main memory: how much is left, and how much a computation takes."""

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
    """This rank's part of what the machine, its container and `ulimit -v` leave."""
    ranks, process = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), psutil.Process()
    used = process.memory_info()
    free = [psutil.virtual_memory().available // ranks]
    for file in _LIMIT_FILES:
        with suppress(OSError, ValueError):  # no such file, or "max"
            free.append(int(Path(file).read_text()) // ranks - used.rss)
    if hasattr(process, "rlimit") and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        free.append(limit - used.vms)
    return int(min(free))


def peak_bytes(compute: Callable[[], None]) -> int:
    """The most that the tensors made by `compute` hold at once."""
    with _LiveTensors() as live:
        compute()
    return live.peak


class _LiveTensors(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._sizes: dict[int, int] = {}  # by address

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        given = {storage.data_ptr() for storage in _storages([args, kwargs])}
        for storage in _storages(result):
            if (address := storage.data_ptr()) not in given:  # else it is a view
                self._sizes[address] = storage.nbytes()
                weakref.finalize(storage, self._sizes.pop, address, None)
                self.peak = max(self.peak, sum(self._sizes.values()))
        return result


def _storages(tree: Any) -> list[torch.UntypedStorage]:
    """oneDNN's own tensors show none. They last for one product."""
    tensors = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))
    return [tensor.untyped_storage() for tensor in tensors if not tensor.is_mkldnn]
