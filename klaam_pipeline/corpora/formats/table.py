"""Any CSV, TSV or Excel table of audio, text and optional times."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from klaam_pipeline.corpora import workbooks
from klaam_pipeline.corpora.audio_index import is_audio
from klaam_pipeline.corpora.parsing import csv_rows, kaldi_files
from klaam_pipeline.corpora.parsing.columns import has_audio_and_text, match_columns, read_records
from klaam_pipeline.corpora.parsing.csv_rows import Layout
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.corpora.splits import canonical_split
from klaam_pipeline.errors import InputError
from klaam_pipeline.segment import Row, RowError

logger = logging.getLogger(__name__)

SUFFIXES = (".csv", ".tsv", ".psv", workbooks.SUFFIX)
_AUDIT_COLUMNS = {"id", "problem", "correction"}


def find(source: Source) -> list[Path]:
    candidates = source.with_suffix(*SUFFIXES)
    if source.path.is_file() and source.path.suffix.lower() == ".txt":
        candidates = [source.path]
    found = [file for file in candidates if _layout(source, file)]
    if not found:
        return []
    # People keep a workbook beside the table that they exported from it, and beside the corpus's results.
    exported = {file.with_suffix(workbooks.SUFFIX) for file in found if not workbooks.is_workbook(file)}
    found = [file for file in found if file not in exported]
    candidates = [file for file in candidates if not workbooks.is_workbook(file) or file.stem.isalpha()]
    # A split that cannot be read must be refused, not skipped.
    named_for_splits = [file for file in candidates if canonical_split(file.stem) and file not in exported]
    return sorted({*found, *named_for_splits})


def read(source: Source) -> Iterator[Row]:
    for file in find(source):
        layout = _layout(source, file)
        if layout is None:
            raise InputError(why_unreadable(source, file))
        workbook = file.with_suffix(workbooks.SUFFIX)
        if workbook != file and workbook in source.with_suffix(workbooks.SUFFIX):
            logger.warning("%s: is read, and not %s; remove it to read the workbook", file, workbook.name)
        yield from read_records(source, file, csv_rows.records(source, file, layout))


def why_unreadable(source: Source, file: Path) -> str:
    """Return the message for a table without a usable header, which may be the fault of its encoding."""
    try:
        first_line = next(filter(str.strip, source.read_lines(file)), "")
    except InputError as error:
        return str(error)
    found = f"begins with {first_line[:80]!r}" if first_line else "is empty"
    return (
        f"{file}: {found}, and has no header that names audio and text; give --audio_column and "
        "--text_column, or for classification --label_column"
    )


def _layout(source: Source, file: Path) -> Layout | None:
    if (source.options.audio_column or "").isdecimal():
        return numbered_layout(source, file)
    is_header = partial(has_audio_and_text, options=source.options)
    layout = csv_rows.find_header(source, file, is_header)
    if layout and set(layout.names) >= _AUDIT_COLUMNS:  # an audit's findings, which may lie in its corpus
        return None
    return layout or _name_and_text_layout(source, file)


def numbered_layout(source: Source, file: Path) -> Layout:
    """Return the layout of a table without a header, whose columns are called 1, 2 and so on."""
    first_line = next(filter(str.strip, source.peek_lines(file)), "")
    delimiter = next((candidate for candidate in "\t|;" if candidate in first_line), ",")
    width = first_line.count(delimiter) + 1
    names = tuple(str(number) for number in range(1, width + 1))
    return Layout(delimiter=delimiter, names=names, first_row=0)


def _name_and_text_layout(source: Source, file: Path) -> Layout | None:
    """Return a layout if the table has no header, and its rows are an audio file's name and its text."""
    layout = numbered_layout(source, file)
    if len(layout.names) == 2:
        layout = replace(layout, names=("audio", "text"))
    elif len(layout.names) == 3 and layout.delimiter == "|":
        # LJ Speech repeats the text with its numbers spelt out.
        layout = replace(layout, names=("audio", "written", "text"))
    else:
        return None
    lines = source.peek_lines(file)[:10]
    first_cell = next(filter(str.strip, lines), "").partition(layout.delimiter)[0]
    if "audio" in match_columns((first_cell,), source.options):  # a header, whose other column is not text
        return None
    for line in lines:
        name, _, text = line.partition(layout.delimiter)
        if not source.needs_audio and not _looks_like_a_name(name):
            continue
        try:
            source.audio.at(name.strip('" '), file)
        except RowError:
            continue
        if any(map(str.isalpha, text)):  # Common Voice lists each clip's duration in the same layout
            return layout
    return None


def _looks_like_a_name(cell: str) -> bool:
    """Without audio to look for, tell a file's name from a header or the beginning of a sentence."""
    cell = cell.strip('" ')
    return is_audio(cell) or kaldi_files.looks_like_id(cell)
