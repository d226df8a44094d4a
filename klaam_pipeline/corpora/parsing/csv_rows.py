"""Parse CSV, TSV and Excel tables as people and spreadsheets save them."""

import csv
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from klaam_pipeline.corpora import workbooks
from klaam_pipeline.corpora.parsing.columns import Record, column_key
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.corpora.splits import ARABIC_SHEET_NAMES, canonical_split, is_title
from klaam_pipeline.errors import InputError
from klaam_pipeline.segment import Cell, Origin, Reason, Rejection

logger = logging.getLogger(__name__)

_DELIMITER_NAMES = {"\t": "tab", ",": "comma", ";": "semicolon", "|": "bar"}  # in the order they are tried
_MAX_TITLE_LINES = 20
_MAX_CELL_LINES = 20

HeaderTest = Callable[[Sequence[str]], bool]


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How a table is written."""

    delimiter: str
    names: tuple[str, ...]  # of the columns
    first_row: int  # the index of the first line of data
    quoted: bool = True  # False where a quotation mark is ordinary text
    is_header: HeaderTest | None = None  # finds the header on each sheet, if a workbook has one


def find_header(
    source: Source, file: Path, is_header: HeaderTest, *, bare_tabs: bool = False
) -> Layout | None:
    """Return the layout that is given by the first of the top lines whose cells satisfy `is_header`.

    With `bare_tabs`, a quotation mark in a TSV file is text, unless a spreadsheet has quoted the header too.
    """
    if workbooks.is_workbook(file):
        try:
            sheets = workbooks.read_sheets(file, _MAX_TITLE_LINES)
        except InputError:  # `why_unreadable` says why
            return None
        return next(filter(None, (_sheet_layout(sheet, is_header) for sheet in sheets)), None)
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
    if workbooks.is_workbook(file):
        yield from _workbook_records(source, file, layout)
        return
    file_name = source.relative(file)
    lines = source.read_lines(file)
    advice = f"quote any text that holds a {_DELIMITER_NAMES[layout.delimiter]}"
    index = layout.first_row
    while index < len(lines):
        origin = Origin(file_name, index + 1)
        cells, line_count = _row_at(lines, index, layout)
        index += line_count
        if item := _to_record(origin, [cell.strip() for cell in cells], layout.names, advice):
            yield item


def _to_record(
    origin: Origin, cells: list[str], names: tuple[str, ...], advice: str
) -> tuple[Origin, dict[str, str]] | Rejection | None:
    width = len(names)
    if not any(cells) or tuple(cells) == names:  # the header recurs where files were joined
        return None
    if any(cells[width:]):
        return origin.reject("", Reason.MALFORMED, f"has {len(cells)} cells for {width} columns; {advice}")
    return origin, dict(zip(names, map(Cell, cells + [""] * width), strict=False))


def _sheet_layout(sheet: workbooks.Sheet, is_header: HeaderTest) -> Layout | None:
    for index, row in enumerate([] if sheet.is_hidden else sheet.rows[:_MAX_TITLE_LINES]):
        if is_header(row):
            return Layout(delimiter="\t", names=tuple(row), first_row=index + 1, is_header=is_header)
    return None


def _workbook_records(
    source: Source, file: Path, layout: Layout
) -> Iterator[tuple[Origin, Record] | Rejection]:
    """Yield the rows of each sheet that has the header, or without a header those of the first sheet."""
    tables: list[tuple[workbooks.Sheet, Layout]] = []
    for sheet in workbooks.read_sheets(file):
        if layout.is_header:
            own_layout = _sheet_layout(sheet, layout.is_header)
        else:
            own_layout = None if tables or sheet.is_hidden else layout
        if own_layout:
            tables.append((sheet, own_layout))
        else:
            logger.warning(
                "%s: its sheet %r is hidden or lacks the header, and is not read", file, sheet.title
            )
    for sheet, own_layout in tables:
        file_name = source.relative(file) + (f"#{sheet.title}" if len(tables) > 1 else "")
        yield from _sheet_records(sheet, own_layout, file_name, names_split=len(tables) > 1)


def _sheet_records(
    sheet: workbooks.Sheet, layout: Layout, file_name: str, *, names_split: bool
) -> Iterator[tuple[Origin, Record] | Rejection]:
    has_split_column = "split" in map(column_key, layout.names)
    title = ARABIC_SHEET_NAMES.get(sheet.title.strip().removeprefix("ال"), sheet.title)
    split = names_split and not (has_split_column or is_title(title)) and canonical_split(title)
    for number, cells in enumerate(sheet.rows[layout.first_row :], start=layout.first_row + 1):
        origin = Origin(file_name, number)
        item = _to_record(origin, cells, layout.names, "give every column a name")
        if formula := next((cell for cell in cells if isinstance(cell, workbooks.UncomputedFormula)), None):
            message = f"has {formula[:40]} in place of a value; type the value, and save the workbook again"
            yield origin.reject("", Reason.MALFORMED, message)
        elif split and isinstance(item, tuple):
            yield origin, item[1] | {"split": split}
        elif item:
            yield item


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
