"""Tell whether a file has changed, and name things by their content."""

import hashlib
import json
import os
from pathlib import Path
from typing import NamedTuple

import xxhash


class FileState(NamedTuple):
    """What every cache keys a file by. While it stays the same, so does the content."""

    size: int
    modified_ns: int
    changed_ns: int  # this also moves when a file is replaced and its date is kept


def file_state(file: Path | str | int) -> FileState | None:
    """Return the state of a path or an open descriptor, or None if there is no such file."""
    try:
        status = os.stat(file)  # noqa: PTH116, a Path for each of a million names is slow
    except (OSError, ValueError):
        return None
    return FileState(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def digest_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def digest_value(value: object) -> str:
    """Return the SHA-256 of anything that JSON holds."""
    return digest_bytes(json.dumps(value, sort_keys=True).encode())


def digest_file(file: Path) -> str:
    """Return the SHA-256 of a file, which is also what the Hub knows a large file by."""
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def short_digest(file: Path) -> str:
    """Return the start of a file's digest, by which a language model is known."""
    return digest_file(file)[:16]


def checksum_file(file: Path) -> str:
    """Return a checksum that notices damage and edits. It is several times faster than a digest."""
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, xxhash.xxh3_64).hexdigest()


def checksum_bytes(content: bytes) -> int:
    return xxhash.xxh3_64_intdigest(content)
