"""Any CSV or TSV table of audio, text and optional times."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from klaam_pipeline.corpora.parsing import csv_rows
from klaam_pipeline.corpora.parsing.columns import has_audio_and_text, read_records
from klaam_pipeline.corpora.parsing.csv_rows import Layout
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.corpora.splits import canonical_split
from klaam_pipeline.errors import InputError
from klaam_pipeline.files import read_lines
from klaam_pipeline.segment import Row, RowError

SUFFIXES = (".csv", ".tsv", ".psv")


def find(source: Source) -> list[Path]:
    alone = source.path.suffix.lower() in (*SUFFIXES, ".txt") and source.path.is_file()
    candidates = source.with_suffix(*SUFFIXES)
    found = [source.path] if alone else [file for file in candidates if _layout(source, file)]
    # A split that cannot be read must be refused, not passed over.
    return sorted({*found, *(file for file in candidates if found and canonical_split(file.stem))})


def read(source: Source) -> Iterator[Row]:
    for file in find(source):
        yield from read_table(source, file)


def read_table(source: Source, file: Path) -> Iterator[Row]:
    if not (layout := _layout(source, file)):
        raise InputError(why_unreadable(file, source.encoding))
    return read_records(source, file, csv_rows.records(source, file, layout))


def why_unreadable(file: Path, encoding: str | None = None) -> str:
    """Return the message for a table without a usable header, which may be the fault of its encoding."""
    try:
        first = next(filter(str.strip, read_lines(file, encoding=encoding)), "")
    except InputError as error:
        return str(error)
    found = f"begins with {first[:80]!r}" if first else "is empty"
    return (
        f"{file}: {found}, and has no header that names audio and text; give --audio_column and --text_column"
    )


def _layout(source: Source, file: Path) -> Layout | None:
    if (source.options.audio_column or "").isdecimal():
        return _numbered(source, file)
    return csv_rows.find_header(source, file, partial(has_audio_and_text, options=source.options)) or _pairs(
        source, file
    )


def _numbered(source: Source, file: Path) -> Layout:
    first = next(filter(str.strip, source.peek_lines(file)), "")
    delimiter = next((mark for mark in "\t|;" if mark in first), ",")
    return Layout(delimiter, tuple(str(number + 1) for number in range(first.count(delimiter) + 1)), 0)


def _pairs(source: Source, file: Path) -> Layout | None:
    """No header, and rows of a file's name and its text. LJ Speech adds it with numbers spelt out."""
    layout = _numbered(source, file)
    names = {2: ("audio", "text"), 3: ("audio", "written", "text") if layout.delimiter == "|" else ()}.get(
        len(layout.names)
    )
    for line in source.peek_lines(file)[:10] if names else ():
        name, _, text = line.partition(layout.delimiter)
        try:
            source.audio.at(name.strip('" '), file)
        except RowError:
            continue
        if names and any(map(str.isalpha, text)):  # Common Voice lists each clip's duration like this
            return Layout(layout.delimiter, names, 0)
    return None
