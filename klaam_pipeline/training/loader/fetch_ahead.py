"""Fetching the blocks that the schedule will come to, while training goes on."""

import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import zip_longest

import numpy as np

from klaam_pipeline.errors import InputError
from klaam_pipeline.sampling.bucketing import Rows
from klaam_pipeline.streaming.blocks import BlockStore
from klaam_pipeline.streaming.corpus import FETCH_THREADS

_STOP_SECONDS = 2.0


class Fetcher:
    """Threads that fill the cache. They begin at the first request, and so in the process that makes it."""

    def __init__(self, stores: Sequence[BlockStore | None]) -> None:
        self._stores = stores
        self._wanted: Sequence[Rows] = ()
        self._queue: deque[tuple[BlockStore, int]] = deque()
        self._threads: list[threading.Thread] = []

    def want(self, wanted: Sequence[Rows]) -> None:
        """Keep these blocks of each corpus in the cache, and fetch the missing ones, the first ones first."""
        if len(wanted) == len(self._wanted) and all(map(np.array_equal, wanted, self._wanted)):
            return
        self._wanted = wanted
        by_corpus = []
        for store, blocks in zip(self._stores, wanted, strict=True):
            if store:
                store.cache.keep(map(store.key, blocks.tolist()))
                by_corpus.append([(store, block) for block in blocks.tolist()])
        self._queue = deque(job for jobs in zip_longest(*by_corpus) for job in jobs if job)
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        for _ in range(FETCH_THREADS - len(self._threads)):
            # A daemon, since it may be waiting for a Hub that is down when the run ends.
            self._threads.append(threading.Thread(target=self._work, daemon=True))
            self._threads[-1].start()

    def stop(self) -> None:
        self._queue = deque()
        self._wanted = ()
        for thread in self._threads:
            thread.join(_STOP_SECONDS / FETCH_THREADS)

    def _work(self) -> None:
        # The batch that needs a block tries again itself, and reports the failure.
        with suppress(IndexError, InputError, OSError):
            while True:
                store, block = self._queue.popleft()
                store.fetch(block, wait=False)
