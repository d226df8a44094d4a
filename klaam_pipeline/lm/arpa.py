"""Writing and reading ARPA files, plain or gzipped."""

import gzip
import math
import re
import shutil
import zlib
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import dropwhile, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

import numpy as np

from klaam_pipeline.errors import InputError
from klaam_pipeline.lm import kenlm_binary
from klaam_pipeline.lm.kneser_ney import END, START, UNKNOWN, Integers, NgramModel
from klaam_pipeline.storage.outputs import writing

_CHUNK_NGRAMS = 100_000  # formatted at once
_MAX_HEADER_LINES = 1_000
_MAX_LINE_BYTES = 2**16  # a binary file may have no line break at all
_LOG_OF_ZERO = -99.0  # by ARPA's convention
_GZIP_MAGIC = b"\x1f\x8b"
_BLOCK_BYTES = 2**18  # small enough for the processor's cache
_COUNT = re.compile(rb"ngram\s+(\d+)\s*=\s*(\d+)")
_SECTION = re.compile(rb"\\(\d+)-grams:")
_CANONICAL_HEADER = re.compile(rb"\n*\\data\\\n(?:ngram \d=\d+\n)+\n\\1-grams:\n\S+\t")
_SCORE_ABOVE_ZERO = re.compile(rb"[0.]*[1-9]")
_LAST_LINE = b"\\end\\"


def write(model: NgramModel, file: Path) -> None:
    """Write the model as an ARPA file, gzipped if the name ends in .gz."""
    file.parent.mkdir(parents=True, exist_ok=True)
    opener = gzip.open if file.suffix.lower() == ".gz" else open
    with writing(file) as temporary, opener(temporary, "wt", encoding="utf-8", newline="\n") as output:
        output.write("\\data\\\n")
        for length, level in enumerate(model.levels, start=1):
            output.write(f"ngram {length}={len(level.words)}\n")
        for length in range(1, len(model.levels) + 1):
            output.write(f"\n\\{length}-grams:\n")
            output.writelines(_ngram_lines(model, length))
        output.write("\n\\end\\\n")


def read_words(file: Path) -> list[str]:
    """Return the vocabulary of an ARPA file or a KenLM binary, without <unk>, <s> and </s>."""
    return without_markers(read_unigrams(file))


def without_markers(words: Iterable[str]) -> list[str]:
    """Return the words other than <unk>, <s> and </s>."""
    markers = {UNKNOWN, "<UNK>", START, END}
    return [word for word in words if word not in markers]


@contextmanager
def readable_by_kenlm(file: Path, unigrams: dict[str, float]) -> Iterator[Path]:
    """Yield the file if it is binary or as `write` and lmplz make it, and otherwise a copy that is.

    The KenLM in the decoder's wheel reads no gzip, no remarks, and no spaces in place of tabs.
    `unigrams` are what `read_unigrams` gives for the file.
    """
    if kenlm_binary.is_binary(file):
        yield file
        return
    missing = [marker for marker in (UNKNOWN, START, END) if marker not in unigrams]
    if "<UNK>" in unigrams and UNKNOWN in missing:
        missing.remove(UNKNOWN)
    is_canonical = not missing and _is_canonical(file)
    if is_canonical and not _is_gzipped(file):
        yield file
        return
    # KenLM needs <s> and </s>, and without <unk> gives a new word no chance. Each gets the rarest word's.
    known = [score for word, score in unigrams.items() if word != START and score > _LOG_OF_ZERO]
    added = [f"{min(known, default=_LOG_OF_ZERO):f}\t{marker}\n".encode() for marker in missing]
    with TemporaryDirectory() as folder:
        copy = Path(folder, "model.arpa")
        with _open_decompressed(file) as stream, copy.open("wb") as output:
            if is_canonical:
                shutil.copyfileobj(stream, output)
            else:
                output.writelines(_canonical_lines(_stripped_lines(stream), added))
        yield copy


def read_unigrams(file: Path) -> dict[str, float]:
    """Return the log10 probability of each word. A KenLM binary gives only its words, with NaN."""
    if kenlm_binary.is_binary(file):
        return dict.fromkeys(kenlm_binary.read_words(file), math.nan)
    with _open_decompressed(file) as stream:
        if b"\\1-grams:" not in islice(_stripped_lines(stream), _MAX_HEADER_LINES):
            raise InputError(
                f"{file}: is no ARPA file; give the text that lm or lmplz writes, or a KenLM binary"
            )
        scores: dict[str, float] = {}
        for fields in map(bytes.split, stream):
            if len(fields) > 1:
                scores[fields[1].decode("utf-8")] = float(fields[0])
            elif fields and fields[0].startswith(b"\\"):  # the next section
                return scores
    raise InputError(f"{file}: ends inside its list of words; copy or build it again")


def _stripped_lines(stream: IO[bytes] | gzip.GzipFile) -> Iterator[bytes]:
    for line in iter(lambda: stream.readline(_MAX_LINE_BYTES), b""):
        yield line.removeprefix(BOM_UTF8).strip()


def _is_canonical(file: Path) -> bool:
    """Search the whole file, in blocks, for anything that another toolkit writes differently."""
    with _open_decompressed(file) as stream:
        if not _CANONICAL_HEADER.match(stream.read(_MAX_LINE_BYTES)):
            return False
        stream.seek(0)
        while block := stream.read(_BLOCK_BYTES) + stream.readline(_MAX_LINE_BYTES):
            if _has_unusual_line(b"\n" + block):
                return False
            _, last_line, rest = block.partition(_LAST_LINE)
            if last_line:
                return not (rest + stream.read()).strip(b"\n")
    return True


def _has_unusual_line(block: bytes) -> bool:
    """Return whether a line has stray white space, or a score above 0. The block begins with a line break."""
    characters = np.frombuffer(block, np.uint8)
    is_space = characters <= ord(" ")
    is_break = characters == ord("\n")
    is_stray = is_space[:-1] & is_space[1:] & ~(is_break[:-1] & is_break[1:])
    if is_stray.any() or b"\r" in block:
        return True
    unsigned_lines = np.flatnonzero(is_break[:-1] & (characters[1:] != ord("-"))) + 1
    return any(_SCORE_ABOVE_ZERO.match(block, start) for start in unsigned_lines.tolist())


def _canonical_lines(lines: Iterator[bytes], added_unigrams: list[bytes]) -> Iterator[bytes]:
    """Yield the model's lines as KenLM wants them, without remarks, and with these further unigrams."""
    order = 0  # of the present section
    highest_order = 0
    for line in filter(None, dropwhile(lambda line: line != b"\\data\\", lines)):
        if not order and (count := _COUNT.fullmatch(line)):
            highest_order = int(count[1])
            added = len(added_unigrams) if highest_order == 1 else 0
            yield b"ngram %d=%d\n" % (highest_order, int(count[2]) + added)
        elif section := _SECTION.fullmatch(line):
            order = int(section[1])
            yield b"\n%s\n" % line
            if order == 1:
                yield from added_unigrams
        elif line == _LAST_LINE:
            yield b"\n%s\n" % line
            return
        elif order:
            yield _canonical_ngram(line.split(), order, has_backoff=order < highest_order)
        else:
            yield line + b"\n"


def _canonical_ngram(fields: list[bytes], order: int, *, has_backoff: bool) -> bytes:
    score = b"0" if float(fields[0]) > 0 else fields[0]  # IRSTLM rounds some above 0
    backoff = fields[order + 1 :] if has_backoff else []
    return b"\t".join([score, b" ".join(fields[1 : order + 1]), *backoff]) + b"\n"


@contextmanager
def _open_decompressed(file: Path) -> Iterator[IO[bytes] | gzip.GzipFile]:
    """Open a plain or gzipped file, and turn any failure to read it into an InputError."""
    try:
        with gzip.open(file) if _is_gzipped(file) else file.open("rb") as stream:
            yield stream
    except InputError:
        raise
    except (OSError, EOFError, zlib.error, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{file}: cannot be read ({cause}); give a whole ARPA file in UTF-8") from error


def _is_gzipped(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC


def _ngram_lines(model: NgramModel, length: int) -> Iterator[str]:
    """Yield each n-gram of this length as its log10 probability, its words and any log10 back-off weight."""
    level = model.levels[length - 1]
    vocabulary = np.array(model.vocabulary, object)
    for start in range(0, len(level.words), _CHUNK_NGRAMS):
        rows = np.arange(start, min(start + _CHUNK_NGRAMS, len(level.words)))
        word_columns = []  # from the last word to the first
        prefix_rows: Integers = rows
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
