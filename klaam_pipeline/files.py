"""Read text files in the encodings that people use."""

import codecs
import gzip
import logging
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from klaam_pipeline.errors import InputError

logger = logging.getLogger(__name__)

MAX_TEXT_BYTES = 2**31
MAX_DOCUMENT_BYTES = 2**29  # of XML or JSON that is parsed whole
MAX_LINE_LENGTH = 2**24  # characters; the timed words of a ten-hour recording have half as many
_PEEK_BYTES = 2**16
_BLOCK_BYTES = 2**24
_UNMEASURED_BYTES = 2**27
# Not str.splitlines, which also breaks at U+2028 and U+0085 inside a transcript.
_LINE_BREAK = re.compile(r"\r{0,2}\n|\r")
# A continuation byte of UTF-8, or the second half of a surrogate pair of UTF-16 in either byte order.
_INSIDE_CHARACTER = re.compile(rb"[\x80-\xbf]|.?[\xdc-\xdf]", re.DOTALL)
_LATIN_OR_ARABIC = re.compile("[\t-\u08ff]")
_ARABIC_WORD = re.compile("[\u0621-\u064a]{3}")

_EMPTY_FILES = (
    b"",
    codecs.BOM_UTF8,
    codecs.BOM_UTF16_LE,
    codecs.BOM_UTF16_BE,
    codecs.BOM_UTF32_LE,
    codecs.BOM_UTF32_BE,
)
# A named encoding applies only to files without a byte order mark.
_WITHOUT_MARK = {"utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}
# Python counts these as text encodings, but they escape text instead of storing it.
_ESCAPING_CODECS = ("idna", "punycode", "raw-unicode-escape", "unicode-escape", "utf-7")
_ENCODING_ADVICE = "save it again as UTF-8, or name the transcripts' encoding with --encoding"


@dataclass(frozen=True, kw_only=True)
class Decoded:
    """A file's text, and how it was obtained. Encodings have Python's canonical names."""

    text: str
    encoding: str
    data: bytes  # without the byte order mark
    marked_encoding: str | None = None  # what the byte order mark says, if there is one


def read_lines(path: Path, max_bytes: int = MAX_TEXT_BYTES, *, encoding: str | None = None) -> list[str]:
    """Return the lines of a text file, without their endings. See `decode` for the encodings."""
    text = decode(read_bytes(path, max_bytes), path, encoding).text
    lines = _LINE_BREAK.split(text) if "\r" in text else text.split("\n")
    if max(map(len, lines)) > MAX_LINE_LENGTH:
        number = next(number for number, line in enumerate(lines, start=1) if len(line) > MAX_LINE_LENGTH)
        raise InputError(
            f"{path}:{number}: is over the limit of {MAX_LINE_LENGTH:,} characters; split the line"
        )
    # Files joined with cat have a byte order mark at each seam.
    return [line.removeprefix("\ufeff") for line in lines]


def read_numbered_lines(path: Path, *, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Yield each line that is not blank, stripped, with its number from 1."""
    for number, line in enumerate(read_lines(path, encoding=encoding), start=1):
        if stripped := line.strip():
            yield number, stripped


def peek_lines(path: Path, *, encoding: str | None = None) -> list[str]:
    """Return the first lines of any file, to tell its format by. An unreadable file is no error here."""
    try:
        data = _read_start(path, _PEEK_BYTES + 2)
    except InputError:
        return []
    end = _PEEK_BYTES
    while end and _INSIDE_CHARACTER.match(data, end):
        end -= 4  # a whole number of code units in UTF-16 and UTF-32
    text = _to_text(data[:end], codec_name(encoding)).text
    # Without its zeros, the header of unmarked UTF-16 is recognised, so the file is refused and not skipped.
    return _LINE_BREAK.split(text.replace("\0", ""))


def read_bytes(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> bytes:
    """Return the content of a file of at most `max_bytes`, decompressed if its name ends in .gz."""
    too_large = InputError(f"{path}: is over the limit of {max_bytes:,} bytes; split it")
    if path.is_file() and path.stat().st_size > max_bytes:
        raise too_large
    # A file that expands past the limit must not fill the memory first, so a large one is measured.
    unmeasured_bytes = min(max_bytes, _UNMEASURED_BYTES) if path.is_file() else max_bytes
    data = _read_start(path, unmeasured_bytes + 1)
    if len(data) <= unmeasured_bytes:
        return data
    if unmeasured_bytes == max_bytes or sum(map(len, read_blocks(path, max_bytes + 1))) > max_bytes:
        raise too_large
    return _read_start(path, max_bytes)


def read_blocks(path: Path, max_bytes: int) -> Iterator[bytes]:
    """Yield the first `max_bytes` of a file in pieces, decompressed if its name ends in .gz."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            while block := file.read(min(_BLOCK_BYTES, max_bytes)):
                max_bytes -= len(block)
                yield block
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(
            f"{path}: {cause}; check the path, and that the file is whole and readable"
        ) from error


def _read_start(path: Path, max_bytes: int) -> bytes:
    return b"".join(read_blocks(path, max_bytes))


def codec_name(encoding: str | None) -> str | None:
    """Return Python's canonical name for the value of --encoding, and reject what is no text encoding."""
    if not encoding:
        return None
    unknown = InputError(
        f"encoding is {encoding!r}, which is not a known text encoding; "
        "give --encoding a name such as utf-16-le, iso-8859-6 or cp720"
    )
    try:
        "a".encode(encoding)  # unlike codecs.lookup, this fails for base64, zip and the like
    except (LookupError, ValueError):
        raise unknown from None
    name = codecs.lookup(encoding).name
    if name in _ESCAPING_CODECS:
        raise unknown
    return _WITHOUT_MARK.get(name, name)


def decode(data: bytes, path: Path, encoding: str | None = None) -> Decoded:
    """Decode a file's bytes, or raise InputError where the text would be garbled.

    A byte order mark decides first. Other files are read as UTF-8 if they are valid UTF-8, and otherwise
    as `encoding`, or with a warning as Windows-1256 if no encoding is named.
    """
    named = codec_name(encoding)
    decoded = _to_text(data, named)
    if not decoded.encoding.startswith("utf"):
        _reject_damaged_utf8(decoded.data, path)
    expected = decoded.marked_encoding or named
    if expected and not _was_read_as(decoded, expected):
        raise InputError(f"{path}: is not valid {expected}; {_ENCODING_ADVICE}")
    if "\0" in decoded.text or "\x06" in decoded.text:
        raise InputError(
            f"{path}: is not a text file, or is UTF-16 or UTF-32 without a byte order mark; "
            f"{_ENCODING_ADVICE}, such as utf-16-le or utf-16-be"
        )
    if not expected and decoded.encoding == "cp1256":
        logger.warning("%s: is not UTF-8; reading it as Windows-1256 (--encoding names another)", path)
    return decoded


def _to_text(data: bytes, named: str | None) -> Decoded:
    """Turn bytes into text. This is the only place that does, and it never fails."""
    from bs4 import UnicodeDammit  # slow to import, and many processes only write files

    if data in _EMPTY_FILES:  # UnicodeDammit takes an empty result for a failure
        return Decoded(text="", encoding="utf-8", data=b"")
    # Any bytes are valid Windows-1256, so UnicodeDammit never gets as far as guessing with chardet.
    candidates = ["utf-8", named, "cp1256"] if named else ["utf-8", "cp1256"]
    # UTF-16 has a byte 0 in each Latin letter and a 6 in each Arabic one, and so would pass for UTF-8.
    if named and (b"\0" in data or b"\x06" in data):
        candidates = [named, "cp1256"]
    result = UnicodeDammit(data, user_encodings=candidates)
    return Decoded(
        text=result.unicode_markup or "",
        encoding=codec_name(result.original_encoding) or "",
        data=result.markup,
        marked_encoding=codec_name(result.detector.sniffed_encoding),
    )


def _was_read_as(decoded: Decoded, expected: str) -> bool:
    if decoded.marked_encoding:
        return decoded.encoding == expected
    if decoded.encoding.startswith("utf-16"):
        # Almost any bytes are valid UTF-16, but the wrong byte order gives only symbols and Chinese.
        return _LATIN_OR_ARABIC.search(decoded.text) is not None
    return decoded.encoding in ("utf-8", expected)


def _reject_damaged_utf8(data: bytes, path: Path) -> None:
    """Raise if `data` is UTF-8 with some bad bytes, which a single-byte encoding would accept and garble."""
    salvaged = str(data, "utf-8", errors="replace")
    broken = salvaged.count("\ufffd")
    intact = sum(not character.isascii() for character in salvaged) - broken
    if broken and (intact > broken or _ARABIC_WORD.search(salvaged)):
        line = salvaged.count("\n", 0, salvaged.index("\ufffd")) + 1
        raise InputError(
            f"{path}:{line}: is not valid utf-8, though other parts of the file are; "
            "repair this line, since no --encoding can read a damaged or mixed file"
        )
