"""Write a file so that it appears whole or not at all."""

import errno
import json
import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def atomic_write(path: Path, publish: Callable[[Path, Path], object] = os.replace) -> Iterator[Path]:
    """Yield a temporary path to write to, and `publish` it as `path` once it is complete and on the disk."""
    temporary = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with naming_full_disk(path):
            yield temporary
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            publish(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def naming_full_disk(path: Path) -> Iterator[None]:
    """Give a full disk's error the path that was being written. The system's own has none."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise OSError(error.errno, f"the disk is full ({os.strerror(error.errno)})", str(path)) from error


def is_partial_write(path: Path) -> bool:
    """Return whether `path` is a temporary file that an interrupted `atomic_write` left behind."""
    return bool(re.fullmatch(r"\.[0-9a-f]{32}\.partial", path.name))


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, indent=2) + "\n"


def as_json_lines(rows: Iterable[dict[str, Any]]) -> str:
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def write_text(path: Path, text: str, publish: Callable[[Path, Path], object] = os.replace) -> None:
    with atomic_write(path, publish) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    write_text(path, as_json(value))
