"""Decoding audio and finding its speech in other threads, while the model runs."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from queue import Full, Queue
from threading import Event, Thread
from typing import Generic, TypeVar

Item = TypeVar("Item")

_END = object()
_POLL_SECONDS = 0.2


def read_ahead(
    streams: Iterable[Iterable[Item]], threads: int, depth: int
) -> Generator[Iterator[Item], None, None]:
    """Yield an iterator for each stream. Up to `threads` streams are each read `depth` items ahead.

    Read the iterators in order. What a stream raises is raised by its iterator.
    """
    started: deque[_Reader[Item]] = deque()
    try:
        for stream in streams:
            started.append(_Reader(stream, depth))
            if len(started) >= threads:
                yield iter(started[0])
                started.popleft().stop()
        while started:
            yield iter(started[0])
            started.popleft().stop()
    finally:
        for reader in started:
            reader.stop()


class _Reader(Generic[Item]):
    """A thread that fills a short queue from one stream."""

    def __init__(self, stream: Iterable[Item], depth: int) -> None:
        self._queue: Queue[object] = Queue(depth)
        self._stopped = Event()
        self._error: BaseException | None = None
        self._thread = Thread(target=self._fill, args=(stream,), daemon=True)
        self._thread.start()

    def __iter__(self) -> Iterator[Item]:
        while (item := self._queue.get()) is not _END:
            yield item  # type: ignore[misc]
        if self._error:
            raise self._error

    def stop(self) -> None:
        """Wait for the thread, since one that is in native code when Python exits aborts the process."""
        self._stopped.set()
        self._thread.join()

    def _fill(self, stream: Iterable[Item]) -> None:
        try:
            for item in stream:
                if not self._put(item):
                    return
        except BaseException as error:
            self._error = error
        self._put(_END)

    def _put(self, item: object) -> bool:
        while not self._stopped.is_set():
            with suppress(Full):
                self._queue.put(item, timeout=_POLL_SECONDS)
                return True
        return False
