"""Marking a folder below the cache as in use, so that `klaam-pipeline cache` leaves it alone."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

_USERS_FOLDER = ".users"


class Lease:
    """A folder is in use for as long as this object lives. The system ends the lease of a killed process."""

    def __init__(self, folder: Path) -> None:
        self._owner = os.getpid()
        self._lock = FileLock(users_of(folder) / uuid.uuid4().hex, thread_local=False)
        with suppress(OSError), _guard(folder):  # on a disk that is only for reading, nothing is removed
            users_of(folder).mkdir(exist_ok=True)
            self._lock.acquire()
            os.utime(users_of(folder))

    def release(self) -> None:
        if self._owner == os.getpid() and self._lock.is_locked:
            self._lock.release()
            file = Path(self._lock.lock_file)
            with suppress(OSError):
                file.unlink()

    def __del__(self) -> None:
        self.release()

    def __reduce__(self) -> tuple[type[tuple[()]], tuple[()]]:
        return tuple, ()  # a loader worker needs none: its parent has one


def users_of(folder: Path) -> Path:
    """Return the folder of a folder's leases. Its date is that of the last use."""
    return folder.parent / _USERS_FOLDER / folder.name


@contextmanager
def checking_use(folder: Path) -> Iterator[bool]:
    """Yield whether any process uses a folder. None can begin to inside the block."""
    with _guard(folder):
        yield any(map(is_held, users_of(folder).glob("*")))


def is_held(lock_file: Path) -> bool:
    """Tell whether a living process holds a lock."""
    try:
        with FileLock(lock_file, timeout=0):
            return False
    except Timeout:
        return True


def _guard(folder: Path) -> FileLock:
    users_of(folder).parent.mkdir(parents=True, exist_ok=True)
    return FileLock(users_of(folder).parent / ".lock")
