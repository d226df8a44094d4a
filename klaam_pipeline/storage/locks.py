"""Locks between processes. The system releases those of a process that is killed."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

Lock = BaseFileLock


def take(file: Path, *, wait: bool = False, timeout: float = -1) -> Lock | None:
    """Return the lock on `file`, which any thread may release, or None if another process holds it."""
    lock = FileLock(file, thread_local=False)
    try:
        lock.acquire(timeout, blocking=wait)
    except Timeout:
        return None
    return lock


@contextmanager
def holding(file: Path, *, wait: bool = True, timeout: float = -1) -> Iterator[bool]:
    """Hold a lock inside the block, and yield whether it could be taken."""
    lock = take(file, wait=wait, timeout=timeout)
    try:
        yield lock is not None
    finally:
        if lock:
            lock.release()


def is_held(file: Path) -> bool:
    """Tell whether a living process holds a lock."""
    with holding(file, wait=False) as is_free:
        return not is_free
