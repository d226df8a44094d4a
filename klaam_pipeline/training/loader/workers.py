"""Loading batches ahead of the device, and streamed blocks ahead of the batches, in other processes."""

import mmap
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import zip_longest
from multiprocessing import reduction
from multiprocessing.connection import Connection
from tempfile import TemporaryFile
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from transformers import TrainingArguments

from klaam_pipeline.corpora import hub_errors
from klaam_pipeline.data.streaming.blocks import BlockStore
from klaam_pipeline.data.streaming.corpus import FETCH_THREADS
from klaam_pipeline.errors import InputError
from klaam_pipeline.sampling.bucketing import Rows
from klaam_pipeline.sampling.schedule import PlannedBatch
from klaam_pipeline.training.runtime.stopping import leave_signals_to_parent

_Batch = TypeVar("_Batch")

# Python 3.14 no longer forks by default, and each worker would then import torch and copy the corpora.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"
_POLL_SECONDS = 0.2
_NICENESS = 10  # the present batch comes before the next window

Stores = Sequence[BlockStore | None]  # for each corpus; a prepared one has none
Jobs = deque[tuple[BlockStore, int]]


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


# It is done in a process of its own. In the trainer's or a loader worker's, the HTTP client would hold the
# GIL.
def fetching_ahead(batches: Iterable[PlannedBatch], stores: Stores) -> Iterator[PlannedBatch]:
    """Yield the batches, while the cache is filled with the blocks that they want."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    context: Any = multiprocessing.get_context(START_METHOD)
    fetcher = context.Process(target=_serve, args=(stores, receiver), daemon=True)
    with hiding_main_script():
        fetcher.start()
    receiver.close()
    wanted: Sequence[Rows] = ()
    try:
        for batch in batches:
            if not wanted or not all(map(np.array_equal, batch.wanted, wanted)):
                wanted = batch.wanted
                with suppress(BrokenPipeError):  # each batch then fetches for itself
                    sender.send(wanted)
            yield batch
    finally:
        fetcher.kill()  # the cache removes a block that is half written
        sender.close()


def _serve(stores: Stores, receiver: Connection) -> None:
    """Fetch what the trainer last asked for, as long as it lives."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(os, "nice"):  # Windows has none
        os.nice(_NICENESS)
    hub_errors.lose_patience()  # or else a batch would wait for this process first, and then for the Hub
    parent = os.getppid()
    jobs: Jobs = deque()
    threads: list[threading.Thread] = []
    with suppress(EOFError, BrokenPipeError):  # the second is how Windows tells of a closed pipe
        while os.getppid() == parent:
            if not receiver.poll(_POLL_SECONDS):
                continue
            new_jobs = _keep_and_list(stores, receiver.recv())
            jobs.clear()
            jobs.extend(new_jobs)
            threads = [thread for thread in threads if thread.is_alive()]
            for _ in range(FETCH_THREADS - len(threads)):
                threads.append(threading.Thread(target=_fetch_all, args=[jobs]))
                threads[-1].start()
    os._exit(0)  # without waiting for a Hub that may be down


def _keep_and_list(stores: Stores, wanted: Sequence[Rows]) -> list[tuple[BlockStore, int]]:
    """Keep the wanted blocks in the cache, and return them with the corpora taking turns."""
    by_corpus = []
    for store, blocks in zip(stores, wanted, strict=True):
        if store:
            store.cache.keep(map(store.key, blocks.tolist()))
            by_corpus.append([(store, block) for block in blocks.tolist()])
    return [job for jobs in zip_longest(*by_corpus) for job in jobs if job]


def _fetch_all(jobs: Jobs) -> None:
    # The batch that needs a block tries again itself, and reports the failure.
    with suppress(IndexError, InputError, OSError):
        while True:
            store, block = jobs.popleft()
            store.fetch(block, wait=False)
