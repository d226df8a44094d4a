"""Read text files in the encodings that people use."""

import codecs
import gzip
import logging
import math
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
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

# The confidence at which chardet's guess is taken. Nearly all Arabic text that is not Unicode is
# Windows-1256, and chardet takes short text in the other Arabic code pages for cp864.
_MIN_CONFIDENCE = {"cp1256": 0.01, "cp864": math.inf}
_USUAL_MIN_CONFIDENCE = 0.2
_SIGN_OF_UTF8 = re.compile(rb"\A\xef\xbb\xbf|(?:[\xd8\xd9][\x80-\xbf]){3}")  # its mark, or an Arabic word
# In UTF-16, a Latin letter has the byte 00 and an Arabic letter 06. The rest are byte order marks.
_SIGN_OF_UTF16 = re.compile(rb"[\x00\x06]|\A\xff\xfe|\A\xfe\xff")

# Python counts these as text encodings, but they escape text instead of storing it.
_ESCAPING_CODECS = ("idna", "punycode", "raw-unicode-escape", "unicode-escape", "utf-7")
_ENCODING_ADVICE = "save it again as UTF-8, or name the transcripts' encoding with --encoding"


def read_lines(path: Path, max_bytes: int = MAX_TEXT_BYTES, *, encoding: str | None = None) -> list[str]:
    """Return the lines of a text file, without their endings. See `decode` for the encodings."""
    text = decode(read_bytes(path, max_bytes), path, encoding)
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
        data = _read_start(path, _PEEK_BYTES)
    except InputError:
        return []
    # Where the encoding is not known, a header in ASCII still shows, so the file is refused and not skipped.
    text = data.decode(_choose_encoding(data, codec_name(encoding)) or "cp1256", errors="ignore")
    return _LINE_BREAK.split(text.removeprefix("\ufeff"))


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
    return name


def decode(data: bytes, path: Path, encoding: str | None = None) -> str:
    """Return a file's text, or raise InputError where it would be garbled.

    Unicode is read as what it is. `encoding` applies to any other file, and without it chardet guesses.
    """
    chosen = _choose_encoding(data, codec_name(encoding))
    is_unicode = chosen is not None and chosen.startswith(("utf", "ascii"))
    is_damaged_utf8 = not is_unicode and _SIGN_OF_UTF8.search(data)
    if is_damaged_utf8:
        chosen = "utf-8"  # cut short, or joined to other text, either of which a code page would garble
    if chosen is None:
        raise InputError(
            f"{path}: is not UTF-8, and its encoding is not clear; {_ENCODING_ADVICE}, such as cp1256"
        )
    try:
        text = data.decode(chosen)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        advice = "save the whole file as UTF-8" if is_damaged_utf8 else _ENCODING_ADVICE
        raise InputError(
            f"{path}:{line}: is not valid {error.encoding}; repair this line, or {advice}"
        ) from None
    if "\0" in text:
        raise InputError(f"{path}: is not a text file; if it is, {_ENCODING_ADVICE}")
    if not (is_unicode or encoding):
        logger.warning("%s: is not UTF-8; reading it as %s (--encoding names another)", path, chosen)
    return text.removeprefix("\ufeff")


def _choose_encoding(data: bytes, named: str | None) -> str | None:
    if not _SIGN_OF_UTF16.search(data):
        # chardet is not asked, since it takes Buckwalter's + and ~{ for the escapes of other encodings.
        with suppress(UnicodeDecodeError):
            data.decode()
            return "utf-8"
        if named and named.startswith(("utf-16", "utf-32")):
            return None
    import chardet  # many processes only write files

    guess = chardet.detect(data, max_bytes=len(data) + 1)
    guessed = guess["encoding"] and codecs.lookup(guess["encoding"]).name
    if guessed and guessed.startswith(("utf", "ascii")):
        return guessed
    is_sure = guess["confidence"] >= _MIN_CONFIDENCE.get(guessed or "", _USUAL_MIN_CONFIDENCE)
    return named or (guessed if is_sure else None)
