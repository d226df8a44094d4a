"""A folder of fetched blocks that stays within a size. All ranks and workers share it."""

import os
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from klaam_pipeline.storage import locks
from klaam_pipeline.storage.atomic import naming_full_disk

_SUFFIX = ".block"
_DRAFT_SUFFIX = ".draft"
_LOCKS_FOLDER = "locks"
_LOCK_DIGITS = 3  # of a hexadecimal key, so 4,096 lock files at most


@dataclass(frozen=True)
class BlockCache:
    """The block that was wanted longest ago is the first to go. Its date says when that was."""

    folder: Path
    max_bytes: int

    def path(self, key: str) -> Path:
        return self.folder / f"{key}{_SUFFIX}"

    def add(self, key: str, size: int, write: Callable[[Path], None], *, wait: bool) -> None:
        """Have `write` fill a file of about `size` bytes, unless another process has, or is at it."""
        if self.path(key).exists():
            return
        (self.folder / _LOCKS_FOLDER).mkdir(parents=True, exist_ok=True)
        with locks.holding(self._lock_file(key), wait=wait) as is_free:
            if not is_free or self.path(key).exists():
                return
            draft = self.folder / f"{key}.{size}.{uuid.uuid4().hex}{_DRAFT_SUFFIX}"
            try:
                with locks.holding(self.folder / ".lock"):
                    self._make_room(size, key)
                    draft.touch()
                with naming_full_disk(self.folder):
                    write(draft)
                with locks.holding(self.folder / ".lock"):
                    written = draft.stat().st_size
                    draft.replace(self.path(key))
                    if written > size:  # as where a compressed tar grows more than expected
                        self._make_room(0, key)
            finally:
                draft.unlink(missing_ok=True)

    def keep(self, keys: Iterable[str]) -> None:
        """Make these the last blocks to go."""
        for key in keys:
            with suppress(FileNotFoundError):
                os.utime(self.path(key))

    def used_bytes(self) -> int:
        used = 0
        for file in self.folder.glob(f"*{_SUFFIX}"):
            with suppress(FileNotFoundError):
                used += file.stat().st_size
        return used

    def _make_room(self, size: int, own_key: str) -> None:
        used = size
        blocks = []
        for entry in os.scandir(self.folder):
            key, *details = entry.name.split(".")
            if entry.name.endswith(_DRAFT_SUFFIX):
                if self._is_locked_by_another(key, own_key):
                    used += int(details[0])
                else:  # its process was killed
                    Path(entry.path).unlink(missing_ok=True)
            elif entry.name.endswith(_SUFFIX):
                with suppress(FileNotFoundError):
                    status = entry.stat()
                    used += status.st_size
                    blocks.append((status.st_mtime_ns, key, status.st_size))
        for _, key, block_size in sorted(blocks):
            if used <= self.max_bytes:
                return
            self.path(key).unlink(missing_ok=True)
            used -= block_size

    def _is_locked_by_another(self, key: str, own_key: str) -> bool:
        """Tell whether another writer holds a block's lock, while this one holds that of `own_key`."""
        lock_file = self._lock_file(key)
        return lock_file != self._lock_file(own_key) and locks.is_held(lock_file)

    def _lock_file(self, key: str) -> Path:
        """Return a block's lock file, which is never removed, since another process may hold it.

        Blocks whose keys begin alike share one, so that the files do not pile up.
        """
        return self.folder / _LOCKS_FOLDER / key[:_LOCK_DIGITS]
