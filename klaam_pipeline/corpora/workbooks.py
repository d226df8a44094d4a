"""Read the sheets of an Excel workbook as text."""

import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime, time, timedelta
from itertools import islice
from pathlib import Path
from typing import Any

from klaam_pipeline.errors import InputError
from klaam_pipeline.files import MAX_DOCUMENT_BYTES

SUFFIX = ".xlsx"
MAX_ROWS = 2**20  # Excel's own limit


class UncomputedFormula(str):
    """The text of a cell whose formula has failed, or has no stored result."""

    __slots__ = ()


@dataclass(frozen=True, kw_only=True)
class Sheet:
    """A sheet's cells, without the empty ones that end a row."""

    title: str
    rows: list[list[str]]
    is_hidden: bool


def is_workbook(file: Path) -> bool:
    return file.suffix.lower() == SUFFIX


def read_sheets(file: Path, max_rows: int = MAX_ROWS) -> list[Sheet]:
    """Return the first rows of each sheet that is not empty."""
    import openpyxl  # most corpora have no workbook

    try:
        with zipfile.ZipFile(file) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size > MAX_DOCUMENT_BYTES:
            raise InputError(
                f"{file}: expands past the limit of {MAX_DOCUMENT_BYTES:,} bytes; save it as CSV"
            )
        with (
            warnings.catch_warnings(action="ignore"),  # of styles and extensions that openpyxl lacks
            closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as results,
            closing(openpyxl.load_workbook(file, read_only=True)) as formulas,
        ):
            sheets = [
                Sheet(
                    title=sheet.title,
                    rows=list(islice(_rows(sheet, formulas[sheet.title]), max_rows)),
                    is_hidden=sheet.sheet_state != "visible",
                )
                for sheet in results.worksheets
            ]
    except InputError:
        raise
    except Exception as error:  # the errors of zipfile, the XML parser and openpyxl share no base class
        raise InputError(
            f"{file}: is not a whole .xlsx workbook, or has a password ({str(error)[:200]}); save it again"
        ) from error
    return [sheet for sheet in sheets if any(sheet.rows)]


def first_sheet_as_lines(file: Path, max_rows: int = MAX_ROWS) -> list[str]:
    """Return the first visible sheet as the lines of a TSV file."""
    rows: list[list[str]] = next(
        (sheet.rows for sheet in read_sheets(file, max_rows) if not sheet.is_hidden), [[]]
    )
    return ["\t".join(" ".join(cell.split()) for cell in row) for row in rows]


def _rows(results: Any, formulas: Any) -> Iterator[list[str]]:
    for sheet in (results, formulas):
        sheet.reset_dimensions()  # some programs state too few rows, and the others would be lost
    for cells, written in zip(results.iter_rows(), formulas.iter_rows(), strict=True):
        row = list(map(_cell_text, cells, written))
        while row and not row[-1]:
            row.pop()
        yield row


def _cell_text(cell: Any, written: Any) -> str:
    value = cell.value
    is_uncomputed = written.data_type == "f" and value is None and cell.data_type == "n"
    if cell.data_type == "e" or is_uncomputed:
        return UncomputedFormula(value or written.value)
    if isinstance(value, str):
        from openpyxl.utils.escape import unescape

        return unescape(value).strip()  # Excel stores a carriage return as _x000D_
    if isinstance(value, int | float) and cell.number_format.endswith("%"):  # 50% is stored as 0.5
        return f"{value * 100:.12g}%"
    if isinstance(value, float):
        return f"{value:.15g}"  # as Excel shows it
    if isinstance(value, timedelta):
        return str(value.total_seconds())
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    return "" if value is None else str(value)
