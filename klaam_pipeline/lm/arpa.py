"""Writing and reading ARPA files, plain or gzipped."""

import gzip
import math
import shutil
import zlib
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

import numpy as np

from klaam_pipeline.errors import InputError
from klaam_pipeline.files import atomic_write, peek_lines
from klaam_pipeline.lm.kneser_ney import END, START, UNKNOWN, NgramModel

_CHUNK_NGRAMS = 100_000  # formatted at once
_MAX_HEADER_LINES = 1_000
_MAX_LINE_BYTES = 2**16  # a binary file may have no line break at all
_LOG_OF_ZERO = -99.0  # by ARPA's convention
_GZIP_MAGIC = b"\x1f\x8b"


def require_replaceable(file: Path) -> None:
    """Refuse to overwrite anything but an empty file or an ARPA file."""
    has_content = file.exists() and file.stat().st_size > 0
    if file.is_dir() or (has_content and "\\data\\" not in peek_lines(file)):
        raise InputError(f"{file}: exists, and is no ARPA file; give another --output")


def write(model: NgramModel, file: Path) -> None:
    """Write the model as an ARPA file, gzipped if the name ends in .gz."""
    file.parent.mkdir(parents=True, exist_ok=True)
    opener = gzip.open if file.suffix.lower() == ".gz" else open
    with atomic_write(file) as temporary, opener(temporary, "wt", encoding="utf-8", newline="\n") as output:
        output.write("\\data\\\n")
        for length, level in enumerate(model.levels, start=1):
            output.write(f"ngram {length}={len(level.words)}\n")
        for length in range(1, len(model.levels) + 1):
            output.write(f"\n\\{length}-grams:\n")
            output.writelines(_ngram_lines(model, length))
        output.write("\n\\end\\\n")


def read_words(file: Path) -> list[str]:
    """Return an ARPA file's vocabulary, without <unk>, <s> and </s>."""
    with _open_decompressed(file) as stream:
        lines = map(bytes.strip, iter(lambda: stream.readline(_MAX_LINE_BYTES), b""))
        if b"\\1-grams:" not in islice(lines, _MAX_HEADER_LINES):
            raise InputError(f"{file}: is no ARPA file; give the text that lm or lmplz writes, not a binary")
        words: list[str] = []
        for line in lines:
            if line.startswith(b"\\"):  # the next section
                return [word for word in dict.fromkeys(words) if word not in (UNKNOWN, "<UNK>", START, END)]
            fields = line.split()
            if len(fields) > 1:
                words.append(fields[1].decode("utf-8"))
    raise InputError(f"{file}: ends inside its list of words; copy or build it again")


@contextmanager
def readable_by_kenlm(file: Path) -> Iterator[Path]:
    """Yield the file, or a temporary plain copy if it is gzipped or has a byte order mark.

    The KenLM in flashlight-text's wheel is built without zlib, and stops at a byte order mark.
    """
    with file.open("rb") as stream:
        first_bytes = stream.read(len(BOM_UTF8))
    if not first_bytes.startswith((_GZIP_MAGIC, BOM_UTF8)):
        yield file
        return
    with TemporaryDirectory() as folder:
        plain_file = Path(folder, "model.arpa")
        with _open_decompressed(file) as stream, plain_file.open("wb") as output:
            output.write(stream.read(len(BOM_UTF8)).removeprefix(BOM_UTF8))
            shutil.copyfileobj(stream, output)
        yield plain_file


@contextmanager
def _open_decompressed(file: Path) -> Iterator[IO[bytes] | gzip.GzipFile]:
    """Open a plain or gzipped file, and turn any failure to read it into an InputError."""
    try:
        with file.open("rb") as stream:
            is_gzipped = stream.peek(len(_GZIP_MAGIC)).startswith(_GZIP_MAGIC)
            yield gzip.GzipFile(fileobj=stream) if is_gzipped else stream
    except (OSError, EOFError, zlib.error, UnicodeDecodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{file}: cannot be read ({cause}); give a whole ARPA file in UTF-8") from error


def _ngram_lines(model: NgramModel, length: int) -> Iterator[str]:
    """Yield each n-gram of this length as its log10 probability, its words and any log10 back-off weight."""
    level = model.levels[length - 1]
    vocabulary = np.array(model.vocabulary, object)
    for start in range(0, len(level.words), _CHUNK_NGRAMS):
        rows = np.arange(start, min(start + _CHUNK_NGRAMS, len(level.words)))
        word_columns = []  # from the last word to the first
        prefix_rows = rows
        for prefix_level in reversed(model.levels[:length]):
            word_columns.append(vocabulary[prefix_level.words[prefix_rows]])
            prefix_rows = prefix_level.contexts[prefix_rows]
        ngrams = zip(*reversed(word_columns), strict=True)
        log_probabilities = np.log10(level.probabilities[rows]).tolist()
        backoffs = np.full(len(rows), np.nan) if level.backoffs is None else level.backoffs[rows]
        log_backoffs = np.log10(backoffs).tolist()
        for ngram, log_probability, log_backoff in zip(ngrams, log_probabilities, log_backoffs, strict=True):
            if ngram == (START,):
                log_probability = _LOG_OF_ZERO
            backoff_field = "" if math.isnan(log_backoff) else f"\t{log_backoff:.6f}"
            yield f"{log_probability:.6f}\t{' '.join(ngram)}{backoff_field}\n"
