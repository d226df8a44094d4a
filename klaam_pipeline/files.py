"""Reading text files as people save them, and writing files that are never seen half done."""

import gzip
import json
import logging
import os
import re
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from klaam_pipeline.errors import InputError

logger = logging.getLogger(__name__)

MAX_TEXT_BYTES = 2**31
_PEEK_BYTES = 2**16
# Not str.splitlines, which also breaks at U+2028 and U+0085 inside a transcript.
_LINE_BREAK = re.compile(r"\r{0,2}\n|\r")


def read_lines(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> list[str]:
    """The lines of a UTF-8, UTF-16, UTF-32 or Windows-1256 file, without their endings. It may be gzipped."""
    too_large = path.is_file() and path.stat().st_size > max_bytes
    if too_large or len(data := _read(path, max_bytes + 1)) > max_bytes:
        raise InputError(f"{path}: is over the limit of {max_bytes:,} bytes; split it")
    # Files joined with cat have a byte order mark at each seam.
    return [line.removeprefix("\ufeff") for line in _LINE_BREAK.split(decode(data, path))]


def peek_lines(path: Path) -> list[str]:
    """The first lines of any file, good enough to tell its kind by. Nothing is refused."""
    try:
        data = _read(path, _PEEK_BYTES)
    except InputError:
        return []
    text = data.decode(json.detect_encoding(data), errors="replace")
    if text.count("\ufffd") > 1:  # one may be a character that was cut
        text = data.decode("cp1256")
    return _LINE_BREAK.split(text)


def _read(path: Path, max_bytes: int) -> bytes:
    data = bytearray()
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            while block := file.read(min(2**24, max_bytes - len(data))):
                data += block
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(
            f"{path}: {cause}; check the path, and that the file is whole and readable"
        ) from error
    return bytes(data)


def decode(data: bytes, path: Path) -> str:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        # Any bytes are valid Windows-1256, so a damaged UTF-8 file must be told apart first.
        salvaged = data.decode("utf-8", errors="replace")
        broken = salvaged.count("\ufffd")
        intact = sum(not character.isascii() for character in salvaged) - broken
        if error.encoding != "utf-8" or intact > broken:
            line = data.count(b"\n", 0, error.start) + 1
            raise InputError(
                f"{path}:{line}: is not valid {error.encoding}; save it again as UTF-8"
            ) from None
        logger.warning("%s: is not UTF-8; reading it as Windows-1256", path)
        text = data.decode("cp1256")
    if "\0" in text:
        raise InputError(f"{path}: is not a text file; save it as UTF-8")
    return text


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """A name to write under. The file becomes `path` once it is whole and on the disk."""
    draft = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def is_partial_write(path: Path) -> bool:
    """Whether it is what a kill left of `atomic_write`."""
    return bool(re.fullmatch(r"\.[0-9a-f]{32}\.partial", path.name))


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, ensure_ascii=False, indent=2) + "\n")


def write_json_lines(path: Path, rows: list[dict[str, Any]]) -> None:
    write_text(path, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
