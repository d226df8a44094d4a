"""The words of a KenLM binary file. The decoder reads its n-grams, but does not list its vocabulary."""

import mmap
import struct
from pathlib import Path

from klaam_pipeline.errors import InputError

_MAGIC = b"mmap lm http://kheafield.com/code "
# After 88 bytes that test the machine: the order, three settings, a version, and the count of 1-grams.
_HEADER = struct.Struct("<88xB3xfi?3xIQ")
_FIRST_WORD = b"<unk>\0"


def is_binary(file: Path) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        return stream.read(len(_MAGIC)) == _MAGIC


def read_words(file: Path) -> list[str]:
    """Return the vocabulary, which ends the file, with a zero byte after each word."""
    damaged = InputError(f"{file}: is a KenLM binary that is cut short or damaged; copy it again")
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if len(content) < _HEADER.size:
            raise damaged
        _order, _multiplier, _structure, has_words, _version, count = _HEADER.unpack_from(content)
        if not has_words:
            raise InputError(f"{file}: is a KenLM binary without its words; build it again without -v")
        start = content.rfind(_FIRST_WORD)
        *words, rest = content[start:].split(b"\0")
    if start < 0 or rest or len(words) < count:
        raise damaged
    return [word.decode("utf-8", "replace") for word in words]
