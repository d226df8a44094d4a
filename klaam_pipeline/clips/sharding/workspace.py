"""Where a preparation works, so that a kill or a full disk harms nothing and loses little."""

import logging
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from klaam_pipeline.clips import prepared_folder
from klaam_pipeline.clips.leases import is_held
from klaam_pipeline.errors import InputError

logger = logging.getLogger(__name__)

_PROCESSES = "processes"


def hidden_folder(folder: Path) -> Path:
    """Return where a folder's shards gather until it is finished."""
    return folder.with_name(f".{folder.name}.klaam")


def is_being_prepared(folder: Path) -> bool:
    return any(map(is_held, (hidden_folder(folder) / _PROCESSES).glob("*")))


class Workspace:
    """A hidden folder beside the output, in which shards gather. The output changes only by a rename."""

    def __init__(self, folder: Path, fingerprint: str) -> None:
        self.folder = folder
        self._fingerprint = fingerprint
        self._hidden = hidden_folder(folder)
        self.shards = self._hidden / "parts"
        self._draft = self._hidden / "draft"
        self._earlier = self._hidden / "earlier"  # the output that the draft replaces
        self._lock = FileLock(folder.with_name(f".{folder.name}.lock"))
        # Each process holds a lock of its own while it works here, named for its settings.
        self._processes = self._hidden / _PROCESSES
        self._presence = FileLock(self._processes / f"{fingerprint}.{uuid.uuid4().hex}")

    @contextmanager
    def entered(self) -> Iterator[bool]:
        """Recover from an earlier kill, and yield whether there is anything to cut."""
        try:
            yield self._begin()
        finally:
            self._presence.release()

    def finish(self, assemble: Callable[[Path], None]) -> None:
        """Have `assemble` fill an empty folder, and put that in place, unless another process has."""
        with self._lock:
            if not self._is_current():
                for stale in (self._draft, self._earlier):
                    shutil.rmtree(stale, ignore_errors=True)
                self._draft.mkdir(parents=True)
                assemble(self._draft)
                prepared_folder.require_replaceable(self.folder)
                if self.folder.exists():
                    self.folder.rename(self._earlier)
                self._draft.rename(self.folder)
            self._discard()

    def _begin(self) -> bool:
        # A finished result needs no lock, so it may lie on a disk that is only for reading.
        if not self._hidden.exists() and self._is_current():
            return False
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        with self._lock:
            self._require_no_other_settings()
            if self._earlier.exists() and not self.folder.exists():  # killed between the two renames
                self._earlier.rename(self.folder)
            if self._is_current():
                self._discard()
                return False
            prepared_folder.require_replaceable(self.folder)
            if self._has_same_fingerprint():
                logger.warning("%s; preparing it again", prepared_folder.find_damage(self.folder))
            self.shards.mkdir(parents=True, exist_ok=True)
            self._processes.mkdir(exist_ok=True)
            self._presence.acquire()
        return True

    def _require_no_other_settings(self) -> None:
        for file in self._processes.glob("*"):
            if not file.name.startswith(self._fingerprint) and is_held(file):
                raise InputError(
                    f"{self.folder}: another process is preparing it, with other settings or another "
                    "corpus; wait for that one, or give another output_dir"
                )

    def _discard(self) -> None:
        # Renamed first, so that a worker elsewhere finds all the shards or no folder at all.
        if self.shards.exists():
            shutil.rmtree(self._hidden / "used", ignore_errors=True)
            self.shards.rename(self._hidden / "used")
        self._presence.release()
        shutil.rmtree(self._hidden, ignore_errors=True)

    def _is_current(self) -> bool:
        return self._has_same_fingerprint() and prepared_folder.find_damage(self.folder) is None

    def _has_same_fingerprint(self) -> bool:
        return (
            prepared_folder.is_prepared(self.folder)
            and prepared_folder.read_manifest(self.folder).fingerprint == self._fingerprint
        )
