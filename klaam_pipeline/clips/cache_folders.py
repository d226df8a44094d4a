"""Listing what is kept below cache_dir, and removing it."""

import os
import shutil
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from klaam_pipeline import terminal
from klaam_pipeline.clips import leases, prepared_folder
from klaam_pipeline.clips.sharding.workspace import hidden_folder, is_being_prepared
from klaam_pipeline.errors import InputError, suggestion

_UNFINISHED_SUFFIX = ".klaam"
_REMOVED_SUFFIX = ".removed"


@dataclass(frozen=True, kw_only=True)
class CachedFolder:
    """One folder of the cache."""

    name: str
    source: str  # the corpus of a prepared folder
    bytes: int
    last_used: float  # in seconds since 1970
    in_use: bool


def list_folders(root: Path) -> list[CachedFolder]:
    """Return the cache's folders, with preparations that were never finished. The latest used comes last."""
    names = {entry.name for entry in root.glob("*") if entry.is_dir() and not entry.name.startswith(".")}
    names |= {
        entry.name[1:].removesuffix(_UNFINISHED_SUFFIX) for entry in root.glob(f".*{_UNFINISHED_SUFFIX}")
    }
    return sorted((_describe(root / name) for name in names), key=lambda folder: folder.last_used)


def choose(root: Path, names: Sequence[str], unused_days: float | None) -> list[CachedFolder]:
    """Return the folders that are named, and those that have not been used for so many days."""
    folders = list_folders(root)
    known = [folder.name for folder in folders]
    wanted = {Path(name).name if Path(name).parent.resolve() == root.resolve() else name for name in names}
    for name in sorted(wanted.difference(known)):
        raise InputError(f"{root}: has no folder {name}; {suggestion(name, known)}")
    if unused_days is not None and not unused_days >= 0:
        raise InputError(f"unused_days is {unused_days:g}; give 0 or more")
    before = -1.0 if unused_days is None else time.time() - unused_days * 86_400
    return [folder for folder in folders if folder.name in wanted or folder.last_used <= before]


def remove(root: Path, name: str) -> bool:
    """Remove a folder unless it is in use, and return whether it is gone."""
    folder = root / name
    with leases.checking_use(folder) as in_use:
        if in_use or is_being_prepared(folder):
            return False
        for part in (folder, hidden_folder(folder), leases.users_of(folder)):
            if part.is_symlink():
                part.unlink()
            elif part.exists():  # renamed first, so that a kill leaves no half of it in place
                part.rename(root / f".{uuid.uuid4().hex}{_REMOVED_SUFFIX}")
    for removed in root.glob(f".*{_REMOVED_SUFFIX}"):
        shutil.rmtree(removed, ignore_errors=True)
    return True


def describe(root: Path, folders: Sequence[CachedFolder]) -> str:
    """Return the table that `klaam-pipeline cache` prints."""
    if not folders:
        return f"{root}: is empty"
    rows = [
        (
            folder.name,
            terminal.size(folder.bytes),
            "in use" if folder.in_use else f"{datetime.fromtimestamp(folder.last_used):%Y-%m-%d %H:%M}",
            folder.source,
        )
        for folder in folders
    ]
    total = terminal.size(sum(folder.bytes for folder in folders))
    return f"{terminal.table(['folder', 'size', 'last used', 'corpus'], rows)}\n{root}: holds {total}"


def _describe(folder: Path) -> CachedFolder:
    source = ""
    with suppress(InputError, OSError):
        source = prepared_folder.read_manifest(folder).source
    parts = [part for part in (folder, hidden_folder(folder)) if part.exists()]
    users = leases.users_of(folder)
    return CachedFolder(
        name=folder.name,
        source=source,
        bytes=sum(map(_count_bytes, parts)),
        last_used=max((part.stat().st_mtime for part in [*parts, users] if part.exists()), default=0.0),
        in_use=any(map(leases.is_held, users.glob("*"))) or is_being_prepared(folder),
    )


def _count_bytes(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):  # a run may be replacing it
                total += Path(parent, name).lstat().st_size
    return total
