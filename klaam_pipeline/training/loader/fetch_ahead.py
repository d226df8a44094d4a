"""Fetching the blocks that the schedule will come to, while training goes on.

It is done in a process of its own. In the trainer's or a loader worker's, the HTTP client would hold the GIL.
"""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import zip_longest
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from klaam_pipeline.data.streaming.blocks import BlockStore
from klaam_pipeline.data.streaming.corpus import FETCH_THREADS
from klaam_pipeline.errors import InputError
from klaam_pipeline.sampling.bucketing import Rows
from klaam_pipeline.sampling.schedule import PlannedBatch
from klaam_pipeline.training.loader.workers import START_METHOD, hiding_main_script

_POLL_SECONDS = 0.2
_NICENESS = 10  # the present batch comes before the next window

Stores = Sequence[BlockStore | None]  # for each corpus; a prepared one has none
Jobs = deque[tuple[BlockStore, int]]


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
