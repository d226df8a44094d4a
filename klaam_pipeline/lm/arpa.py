"""ARPA files, plain or gzipped."""

import gzip
import math
import shutil
import zlib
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

_CHUNK = 100_000  # n-grams spelt out at once
_HEADER_LINES = 1_000
_NEVER = -99.0


def require_replaceable(file: Path) -> None:
    if file.is_dir() or (file.exists() and file.stat().st_size and "\\data\\" not in peek_lines(file)):
        raise InputError(f"{file}: exists, and is no ARPA file; give another --output")


def write(model: NgramModel, file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    opener = gzip.open if file.suffix.lower() == ".gz" else open
    with atomic_write(file) as draft, opener(draft, "wt", encoding="utf-8", newline="\n") as text:
        text.write("\\data\\\n")
        text.writelines(f"ngram {n}={len(level.words)}\n" for n, level in enumerate(model.levels, start=1))
        for length in range(1, len(model.levels) + 1):
            text.write(f"\n\\{length}-grams:\n")
            text.writelines(_lines(model, length))
        text.write("\n\\end\\\n")


def read_words(file: Path) -> list[str]:
    """Its vocabulary, without the marks for unknown words and the ends of sentences."""
    with _opened(file) as stored:
        lines = (line.strip() for line in iter(lambda: stored.readline(2**16), b""))
        if b"\\1-grams:" not in islice(lines, _HEADER_LINES):
            raise InputError(f"{file}: is no ARPA file; give the text that lm or lmplz writes, not a binary")
        words: dict[str, None] = {}
        for line in lines:
            if line.startswith(b"\\"):
                return [word for word in words if word not in (UNKNOWN, "<UNK>", START, END)]
            words |= {field.decode("utf-8"): None for field in line.split()[1:2]}
    raise InputError(f"{file}: ends inside its list of words; copy or build it again")


@contextmanager
def readable_by_kenlm(file: Path) -> Iterator[Path]:
    """Its wheel is built without zlib, and stops at a byte order mark."""
    with file.open("rb") as stored:
        plain = not stored.read(3).startswith((b"\x1f\x8b", b"\xef\xbb\xbf"))
    if plain:
        yield file
        return
    with TemporaryDirectory() as folder:
        with _opened(file) as stored, Path(folder, "model.arpa").open("wb") as copy:
            copy.write(stored.read(3).removeprefix(b"\xef\xbb\xbf"))
            shutil.copyfileobj(stored, copy)
        yield Path(folder, "model.arpa")


@contextmanager
def _opened(file: Path) -> Iterator[IO[bytes] | gzip.GzipFile]:
    try:
        with file.open("rb") as stored:
            yield gzip.GzipFile(fileobj=stored) if stored.peek(2).startswith(b"\x1f\x8b") else stored
    except (OSError, EOFError, zlib.error, UnicodeDecodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{file}: cannot be read ({cause}); give a whole ARPA file in UTF-8") from error


def _lines(model: NgramModel, length: int) -> Iterator[str]:
    level, vocabulary = model.levels[length - 1], np.array(model.vocabulary, object)
    for first in range(0, len(level.words), _CHUNK):
        own = rows = np.arange(first, min(first + _CHUNK, len(level.words)))
        columns = []
        for lower in reversed(model.levels[:length]):
            columns.append(vocabulary[lower.words[rows]])
            rows = lower.contexts[rows]
        backoffs = np.full(len(own), np.nan) if level.backoffs is None else np.log10(level.backoffs[own])
        logs = np.log10(level.probabilities[own]).tolist()
        for log, backoff, words in zip(
            logs, backoffs.tolist(), zip(*reversed(columns), strict=True), strict=True
        ):
            ending = "" if math.isnan(backoff) else f"\t{backoff:.6f}"
            yield f"{_NEVER if words == (START,) else log:.6f}\t{' '.join(words)}{ending}\n"
