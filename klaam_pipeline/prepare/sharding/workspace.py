"""Where a preparation works, so that a kill or a full disk harms nothing and loses little."""

import logging
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from klaam_pipeline.errors import InputError
from klaam_pipeline.prepare import prepared_folder
from klaam_pipeline.run_layout import MANIFEST_NAME, REJECTED_NAME
from klaam_pipeline.storage import locks, outputs
from klaam_pipeline.storage.atomic import is_partial_write
from klaam_pipeline.storage.cache import unfinished_part

logger = logging.getLogger(__name__)


class Workspace:
    """A hidden folder beside the output, in which shards gather. The output changes only at the end."""

    def __init__(self, folder: Path, fingerprint: str, *, overwrite: bool = False) -> None:
        self.folder = folder
        self._fingerprint = fingerprint
        self._overwrite = overwrite
        self._hidden = unfinished_part(folder)
        self.shards = self._hidden / "parts"
        self._draft = self._hidden / "draft"
        self._earlier = self._hidden / "earlier"  # the output that the draft replaces
        self._lock_file = folder.with_name(f".{folder.name}.lock")
        # Each process holds a lock of its own while it works here, named for its settings.
        self._processes = self._hidden / "processes"
        self._presence: locks.Lock | None = None

    @contextmanager
    def entered(self) -> Iterator[bool]:
        """Recover from an earlier kill, and yield whether there is anything to cut."""
        try:
            yield self._begin()
        finally:
            self._leave()

    def finish(self, assemble: Callable[[Path], None]) -> None:
        """Have `assemble` fill an empty folder, and put that in place, unless another process has."""
        with locks.holding(self._lock_file):
            if not self._is_current():
                for stale in (self._draft, self._earlier):
                    shutil.rmtree(stale, ignore_errors=True)
                self._draft.mkdir(parents=True)
                assemble(self._draft)
                prepared_folder.require_replaceable(self.folder, overwrite=self._overwrite)
                if self._holds_other_files():
                    self._move_files()
                else:
                    if self.folder.exists():
                        self.folder.rename(self._earlier)
                    self._draft.rename(self.folder)
            self._discard()

    def _holds_other_files(self) -> bool:
        ours = {*prepared_folder.written_files(self.folder), self.folder / outputs.LEDGER_NAME}
        ours |= {file.parent for file in ours}
        return any(entry not in ours and not is_partial_write(entry) for entry in self.folder.rglob("*"))

    def _move_files(self) -> None:
        """Replace the preparation file by file, so that the folder's other files are never touched."""
        earlier = prepared_folder.written_files(self.folder)
        for file in earlier:  # the manifest is the first to go, and the last to come
            file.unlink()
        for split_folder in {file.parent for file in earlier} - {self.folder}:
            with suppress(OSError):
                split_folder.rmdir()
        (self._draft / outputs.LEDGER_NAME).unlink()
        files = filter(Path.is_file, self._draft.rglob("*"))
        for file in sorted(files, key=lambda file: file.name == MANIFEST_NAME):
            target = self.folder / file.relative_to(self._draft)
            target.parent.mkdir(exist_ok=True)
            move = outputs.publish if file.name == REJECTED_NAME else Path.replace
            move(file, target)

    def _leave(self) -> None:
        if self._presence:
            self._presence.release()

    def _begin(self) -> bool:
        # A finished result needs no lock, so it may lie on a disk that is only for reading.
        if not self._hidden.exists() and self._is_current():
            return False
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        with locks.holding(self._lock_file):
            self._require_no_other_settings()
            if self._earlier.exists() and not self.folder.exists():  # killed between the two renames
                self._earlier.rename(self.folder)
            if self._is_current():
                self._discard()
                return False
            prepared_folder.require_replaceable(self.folder, overwrite=self._overwrite)
            if self._has_same_fingerprint():
                logger.warning("%s; preparing it again", prepared_folder.find_damage(self.folder))
            self.shards.mkdir(parents=True, exist_ok=True)
            self._processes.mkdir(exist_ok=True)
            self._presence = locks.take(self._processes / f"{self._fingerprint}.{uuid.uuid4().hex}")
        return True

    def _require_no_other_settings(self) -> None:
        for file in self._processes.glob("*"):
            if not file.name.startswith(self._fingerprint) and locks.is_held(file):
                raise InputError(
                    f"{self.folder}: another process is preparing it, with other settings or another "
                    "corpus; wait for that one, or give another output_dir"
                )

    def _discard(self) -> None:
        # Renamed first, so that a worker elsewhere finds all the shards or no folder at all.
        if self.shards.exists():
            shutil.rmtree(self._hidden / "used", ignore_errors=True)
            self.shards.rename(self._hidden / "used")
        self._leave()
        shutil.rmtree(self._hidden, ignore_errors=True)

    def _is_current(self) -> bool:
        return self._has_same_fingerprint() and prepared_folder.find_damage(self.folder) is None

    def _has_same_fingerprint(self) -> bool:
        return (
            prepared_folder.is_prepared(self.folder)
            and prepared_folder.read_manifest(self.folder).fingerprint == self._fingerprint
        )
