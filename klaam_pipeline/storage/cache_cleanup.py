"""Listing the cache's entries, and removing them. Anything else in its folder is left alone."""

import os
import re
import shutil
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from klaam_pipeline import terminal
from klaam_pipeline.errors import InputError, suggestion
from klaam_pipeline.run_layout import MANIFEST_NAME
from klaam_pipeline.storage import cache
from klaam_pipeline.storage.records import read_json

_REMOVED_NAME = re.compile(r"\.[0-9a-f]{32}\.removed")


@dataclass(frozen=True, kw_only=True)
class CachedFolder:
    """One entry of the cache."""

    name: str
    source: str  # the corpus of a prepared folder
    bytes: int
    last_used: float  # in seconds since 1970
    in_use: bool  # by a process, or by a run that needs it to resume


def list_folders(root: Path) -> list[CachedFolder]:
    """Return the cache's entries, with preparations that were never finished. The latest used comes last."""
    marked = [root / users.name for users in cache.users_of(root / "any").parent.glob("*")]
    entries = [folder for folder in marked if cache.is_entry(folder) and _parts(folder)]
    return sorted(map(_describe, entries), key=lambda folder: folder.last_used)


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
    """Remove an entry unless it is in use, and return whether it is gone."""
    folder = root / name
    with cache.checking_use(folder) as in_use:
        if in_use or cache.unfinished_runs(folder):
            return False
        for part in (*_parts(folder), cache.runs_of(folder), cache.users_of(folder)):
            if part.exists():  # renamed first, so that a kill leaves no half of it in place
                part.rename(root / f".{uuid.uuid4().hex}.removed")
    for removed in root.iterdir():
        if _REMOVED_NAME.fullmatch(removed.name):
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


def _parts(folder: Path) -> list[Path]:
    return [
        part for part in (folder, cache.unfinished_part(folder)) if part.is_dir() and not part.is_symlink()
    ]


def _describe(folder: Path) -> CachedFolder:
    source = ""
    with suppress(InputError, OSError):
        source = str(read_json(folder / MANIFEST_NAME, "").get("source", ""))
    parts = _parts(folder)
    return CachedFolder(
        name=folder.name,
        source=source,
        bytes=sum(map(_count_bytes, parts)),
        last_used=max(part.stat().st_mtime for part in [*parts, cache.users_of(folder)]),
        in_use=cache.is_leased(folder) or bool(cache.unfinished_runs(folder)),
    )


def _count_bytes(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):  # a run may be replacing it
                total += Path(parent, name).lstat().st_size
    return total
