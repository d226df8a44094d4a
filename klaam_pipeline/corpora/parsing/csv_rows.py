"""Parse CSV and TSV files as people and spreadsheets save them."""

import csv
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from klaam_pipeline.corpora.parsing.columns import Record
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.segment import Cell, Origin, Reason, Rejection

_DELIMITER_NAMES = {"\t": "tab", ",": "comma", ";": "semicolon", "|": "bar"}  # in the order they are tried
_MAX_TITLE_LINES = 20
_MAX_CELL_LINES = 20


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How a table is written."""

    delimiter: str
    names: tuple[str, ...]  # of the columns
    first_row: int  # the index of the first line of data
    quoted: bool = True  # False where a quotation mark is ordinary text


def find_header(
    source: Source, file: Path, is_header: Callable[[Sequence[str]], bool], *, bare_tabs: bool = False
) -> Layout | None:
    """Return the layout that is given by the first of the top lines whose cells satisfy `is_header`.

    With `bare_tabs`, a quotation mark in a TSV file is text, unless a spreadsheet has quoted the header too.
    """
    for index, line in enumerate(source.peek_lines(file)[:_MAX_TITLE_LINES]):
        for delimiter in _DELIMITER_NAMES:
            cells = _parse_quoted([line], delimiter) or line.split(delimiter)
            names = tuple(cell.strip() for cell in cells)
            if is_header(names):
                is_bare = bare_tabs and delimiter == "\t" and not line.startswith('"')
                return Layout(delimiter=delimiter, names=names, first_row=index + 1, quoted=not is_bare)
    return None


def records(source: Source, file: Path, layout: Layout) -> Iterator[tuple[Origin, Record] | Rejection]:
    """Yield each row's origin and its cells by column, or a rejection if it has too many cells."""
    file_name = source.relative(file)
    lines = source.read_lines(file)
    width = len(layout.names)
    index = layout.first_row
    while index < len(lines):
        origin = Origin(file_name, index + 1)
        cells, line_count = _row_at(lines, index, layout)
        index += line_count
        cells = [cell.strip() for cell in cells]
        if not any(cells) or tuple(cells) == layout.names:  # the header recurs where files were joined
            continue
        if any(cells[width:]):
            delimiter = _DELIMITER_NAMES[layout.delimiter]
            message = f"has {len(cells)} cells for {width} columns; quote any text that holds a {delimiter}"
            yield origin.reject("", Reason.MALFORMED, message)
        else:
            padded_cells = map(Cell, cells + [""] * width)
            yield origin, dict(zip(layout.names, padded_cells, strict=False))


def _row_at(lines: list[str], index: int, layout: Layout) -> tuple[list[str], int]:
    """Return the cells of the row that starts at a line, and how many lines it takes.

    Rows are parsed one by one, since csv.reader lets one stray quotation mark swallow all later rows.
    """
    if layout.quoted and '"' in lines[index]:
        for last in range(index, min(index + _MAX_CELL_LINES, len(lines))):
            if last > index and _is_whole_row(lines[last], layout):
                break
            cells = _parse_quoted(lines[index : last + 1], layout.delimiter)
            if cells:
                return cells, last - index + 1
    return lines[index].split(layout.delimiter), 1


def _is_whole_row(line: str, layout: Layout) -> bool:
    """Return whether a line is a row by itself, and so is not the rest of a quoted cell."""
    cells = line.split(layout.delimiter)
    return len(cells) >= len(layout.names) and not cells[0].endswith('"')


def _parse_quoted(lines: Sequence[str], delimiter: str) -> list[str] | None:
    """Return the cells if the lines are exactly one valid CSV row."""
    reader = csv.reader(
        (f"{line}\n" for line in lines), delimiter=delimiter, strict=True, skipinitialspace=True
    )
    try:
        rows = list(reader)
    except csv.Error:
        return None
    return rows[0] if len(rows) == 1 else None
