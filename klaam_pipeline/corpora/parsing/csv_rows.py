"""The cells of CSV and TSV files as people and spreadsheets save them."""

import csv
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from klaam_pipeline.corpora.parsing.columns import Record
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.segment import Origin, Reason, Rejection

DELIMITERS = "\t,;|"
MAX_TITLE_LINES = 20
MAX_CELL_LINES = 20
_NAMES = {"\t": "tab", ",": "comma", ";": "semicolon", "|": "bar"}


@dataclass(frozen=True)
class Layout:
    delimiter: str
    names: tuple[str, ...]
    first_row: int  # the index of the first line of data
    quoted: bool = True


def find_header(
    source: Source, file: Path, fits: Callable[[Sequence[str]], bool], *, bare_tabs: bool = False
) -> Layout | None:
    """The first of the top lines whose cells `fits` takes for a header.

    With `bare_tabs`, a quote in a TSV file is text, unless a spreadsheet has quoted this line too.
    """
    for index, line in enumerate(source.peek_lines(file)[:MAX_TITLE_LINES]):
        for delimiter in DELIMITERS:
            cells = _unquote([line], delimiter) or line.split(delimiter)
            if fits(names := tuple(cell.strip() for cell in cells)):
                bare = bare_tabs and delimiter == "\t" and not line.startswith('"')
                return Layout(delimiter, names, index + 1, quoted=not bare)
    return None


def records(source: Source, file: Path, layout: Layout) -> Iterator[tuple[Origin, Record] | Rejection]:
    name, lines, width = source.relative(file), source.read_lines(file), len(layout.names)
    index = layout.first_row
    while index < len(lines):
        origin = Origin(name, index + 1)
        cells, used = _row_at(lines, index, layout)
        index += used
        cells = [cell.strip() for cell in cells]
        if not any(cells) or tuple(cells) == layout.names:  # the header recurs where files were joined
            continue
        if any(cells[width:]):
            mark = _NAMES[layout.delimiter]
            message = f"has {len(cells)} cells for {width} columns; quote any text that holds a {mark}"
            yield origin.reject("", Reason.MALFORMED, message)
        else:
            yield origin, dict(zip(layout.names, [*cells, *[""] * width], strict=False))


def _row_at(lines: list[str], index: int, layout: Layout) -> tuple[list[str], int]:
    """The cells of the row that starts at a line, and how many lines it takes.

    Row by row, since csv.reader lets one stray quote swallow all the rows after it.
    """
    if layout.quoted and '"' in lines[index]:
        for last in range(index, min(index + MAX_CELL_LINES, len(lines))):
            if last > index and _is_a_row(lines[last], layout):
                break
            if cells := _unquote(lines[index : last + 1], layout.delimiter):
                return cells, last - index + 1
    return lines[index].split(layout.delimiter), 1


def _is_a_row(line: str, layout: Layout) -> bool:
    """Whether a line is whole by itself, and so is not the rest of a quoted cell."""
    cells = line.split(layout.delimiter)
    return len(cells) >= len(layout.names) and not cells[0].endswith('"')


def _unquote(lines: Sequence[str], delimiter: str) -> list[str] | None:
    try:
        rows = list(
            csv.reader(
                (f"{line}\n" for line in lines), delimiter=delimiter, strict=True, skipinitialspace=True
            )
        )
    except csv.Error:
        return None
    return rows[0] if len(rows) == 1 else None
