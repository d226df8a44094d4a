"""Where a preparation works, so that a kill or a full disk harms nothing and loses little."""

import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from klaam_pipeline.clips import prepared_folder
from klaam_pipeline.errors import InputError
from klaam_pipeline.files import is_partial_write

_IGNORED_NAMES = {".DS_Store"}


class Workspace:
    """A hidden folder beside the output, in which shards gather. The output changes only by a rename."""

    def __init__(self, folder: Path, fingerprint: str) -> None:
        self.folder = folder
        self._fingerprint = fingerprint
        self._hidden = folder.with_name(f".{folder.name}.klaam")
        self.shards = self._hidden / "parts"
        self._draft = self._hidden / "draft"
        self._earlier = self._hidden / "earlier"  # the output that the draft replaces
        self._lock = FileLock(folder.with_name(f".{folder.name}.lock"))

    def begin(self) -> bool:
        """Recover from an earlier kill, and return whether there is anything to cut."""
        # A finished result needs no lock, so it may lie on a disk that is only for reading.
        if self._is_current() and not self._hidden.exists():
            return False
        self._require_replaceable()
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        with self._lock:
            if self._earlier.exists() and not self.folder.exists():  # killed between the two renames
                self._earlier.rename(self.folder)
            if self._is_current():
                self._discard()
                return False
            self.shards.mkdir(parents=True, exist_ok=True)
        return True

    def finish(self, assemble: Callable[[Path], None]) -> None:
        """Have `assemble` fill an empty folder, and put that in place, unless another process has."""
        with self._lock:
            if not self._is_current():
                for stale in (self._draft, self._earlier):
                    shutil.rmtree(stale, ignore_errors=True)
                self._draft.mkdir(parents=True)
                assemble(self._draft)
                self._require_replaceable()
                if self.folder.exists():
                    self.folder.rename(self._earlier)
                self._draft.rename(self.folder)
            self._discard()

    def _discard(self) -> None:
        # Renamed first, so that a worker elsewhere finds all the shards or no folder at all.
        if self.shards.exists():
            shutil.rmtree(self._hidden / "used", ignore_errors=True)
            self.shards.rename(self._hidden / "used")
        shutil.rmtree(self._hidden, ignore_errors=True)

    def _is_current(self) -> bool:
        return (
            prepared_folder.is_prepared(self.folder)
            and prepared_folder.read_manifest(self.folder).fingerprint == self._fingerprint
        )

    def _require_replaceable(self) -> None:
        """Refuse an output folder that holds anything but an earlier preparation."""
        if not self.folder.exists():
            return
        if not self.folder.is_dir():
            raise InputError(f"{self.folder}: is a file; give a new or empty folder")
        names = {entry.name for entry in self.folder.iterdir() if not is_partial_write(entry)}
        foreign = names - _IGNORED_NAMES
        if prepared_folder.MANIFEST_NAME in names:
            foreign -= prepared_folder.FILE_NAMES
        if foreign:
            raise InputError(
                f"{self.folder}: holds {min(foreign)}, which prepare did not write; "
                "give a new or empty folder"
            )
