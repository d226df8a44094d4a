"""Giving a corpus's other columns their names and types, once all its rows have been read."""

import logging
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date, time, timedelta
from decimal import Decimal
from itertools import chain
from types import NoneType
from typing import Any

import pyarrow as pa

from klaam_pipeline.config.options import USUAL_LABEL_COLUMNS, CorpusOptions
from klaam_pipeline.corpora.metadata_file import REPLACEABLE_COLUMNS
from klaam_pipeline.errors import InputError
from klaam_pipeline.prepare.schema import SCHEMA
from klaam_pipeline.segment import MAX_NAME_LENGTH, Cell, Metadata, Segment, label_key

logger = logging.getLogger(__name__)

MAX_COLUMNS = 256
MAX_VALUE_LENGTH = 100_000  # characters

_SCALAR_TYPES = (str, int, float, Decimal, date, time, timedelta)
# A leading zero or very many digits make a code, which stays text.
_INTEGER = re.compile(r"0|-?[1-9]\d{0,17}", re.ASCII)
_DECIMAL = re.compile(r"-?(0|[1-9]\d{0,17})?\.\d+([eE][-+]?\d{1,2})?|-?\d[eE][-+]\d{1,2}", re.ASCII)
_CONSTANTS = {"true": True, "false": False, "nan": None}
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True, kw_only=True)
class TypedMetadata:
    """Segments whose metadata has the same columns, each of one type."""

    segments: list[Segment]
    schema: pa.Schema
    notes: list[str]


def type_metadata(segments: list[Segment], options: CorpusOptions, where: str) -> TypedMetadata:
    """Return the segments with the columns that `options` keep, converted to each column's type."""
    names = list(dict.fromkeys(chain.from_iterable(segment.metadata for segment in segments)))
    columns = {}
    left_out = []
    renamed = []
    notes = []
    for name in _names_to_keep(names, options, where):
        values = [segment.metadata.get(name) for segment in segments]
        if name in (options.label_column, *USUAL_LABEL_COLUMNS) and (spellings := _other_spellings(values)):
            values = [spellings.get(value, value) if isinstance(value, str) else value for value in values]
            merged = ", ".join(f"{other!r} as {usual!r}" for other, usual in spellings.items())
            notes.append(f"Values of {name} that are read in their commonest spelling: {merged[:500]}")
        column = _to_array(values)
        if column is None or len(name) > MAX_NAME_LENGTH or _SURROGATE.search(name):
            left_out.append(ascii(name)[1:-1][:40] if _SURROGATE.search(name) else name[:40])
            continue
        stored_name = name
        while stored_name in SCHEMA.names or (stored_name != name and stored_name in names):
            stored_name = f"source_{stored_name}"
        if stored_name != name:
            renamed.append(f"{name} as {stored_name}")
        columns[stored_name] = column

    if left_out:
        notes.append(f"Columns left out, as they hold more than short text or numbers: {', '.join(left_out)}")
    if renamed:
        notes.append(f"Columns kept under another name, as a clip has one of theirs: {', '.join(renamed)}")
    table = pa.table(columns)
    if names:
        rows = zip(*(column.to_pylist() for column in columns.values()), strict=True)
        segments = [
            replace(segment, metadata=dict(zip(columns, next(rows, ()), strict=True))) for segment in segments
        ]
    return TypedMetadata(segments=segments, schema=table.schema, notes=notes)


def add_columns(table: pa.Table, rows: Sequence[Metadata]) -> pa.Table:
    """Return prepared clips' columns with more metadata. A row's cell replaces the one that its clip has."""
    for name in dict.fromkeys(chain.from_iterable(rows)):
        if name in REPLACEABLE_COLUMNS:
            pairs = zip(rows, table[name].to_pylist(), strict=True)
            names = [old if row.get(name) is None else str(row[name]) for row, old in pairs]
            table = table.set_column(table.column_names.index(name), name, pa.array(names, pa.string()))
            continue
        stored_name = f"source_{name}" if name in SCHEMA.names else name
        earlier = table[stored_name].to_pylist() if stored_name in table.column_names else [None] * len(table)
        column = _to_array([row.get(name, value) for row, value in zip(rows, earlier, strict=True)])
        if column is None:
            logger.warning("The column %s is left out, as it holds more than short text or numbers", name)
        else:
            others = [other for other in table.column_names if other != stored_name]
            table = table.select(others).append_column(stored_name, column)
    return table


def _names_to_keep(names: list[str], options: CorpusOptions, where: str) -> list[str]:
    kept = names
    if options.keep_columns is not None:
        for name in options.keep_columns:
            if name not in names and name not in SCHEMA.names:
                found = ", ".join(names)[:1000] or "none"
                raise InputError(f"{where}: has no column {name} to keep; its other columns are: {found}")
        kept = [name for name in names if name in options.keep_columns or name == options.label_column]
    if len(kept) > MAX_COLUMNS:
        raise InputError(
            f"{where}: has {len(kept):,} other columns, over the limit of {MAX_COLUMNS}; name those that you "
            "need with --keep_columns"
        )
    return kept


def _other_spellings(labels: Sequence[Any]) -> dict[str, str]:
    """Return the commonest spelling of each label that differs from it only in case or in outer spaces."""
    counts = Counter(label for label in labels if isinstance(label, str))
    by_key: dict[str, str] = {}
    for label in sorted(counts, key=lambda label: (label != label.strip(), -counts[label], label)):
        by_key.setdefault(label_key(label), label)
    return {label: by_key[label_key(label)] for label in counts if by_key[label_key(label)] != label}


def _to_array(values: Sequence[Any]) -> pa.Array | None:
    """Return a column in the narrowest type that holds all its values, or None if they are not scalars."""
    types = set(map(type, values)) - {NoneType}
    if not all(issubclass(value_type, _SCALAR_TYPES) for value_type in types):
        return None
    parsed = _parse_cells(values) if Cell in types else values
    types = set(map(type, parsed)) - {NoneType}
    if types == {bool}:
        return pa.array(parsed, pa.bool_())
    try:
        if types == {int}:
            return pa.array(parsed, pa.int64())
        if types and types <= {int, float, Decimal}:
            return pa.array([None if _is_missing(value) else float(value) for value in parsed], pa.float64())
    except OverflowError:
        pass  # the number is kept whole, as text
    texts = list(map(_as_text, values))
    if any(len(text) > MAX_VALUE_LENGTH or _SURROGATE.search(text) for text in set(filter(None, texts))):
        return None
    return pa.array(texts, pa.string())


def _parse_cells(values: Sequence[Any]) -> Sequence[Any]:
    """Return the values with a table's cells as numbers or booleans, unless one of them is other text."""
    parsed: dict[str, Any] = {}
    for cell in {value for value in values if type(value) is Cell}:
        if _INTEGER.fullmatch(cell):
            parsed[cell] = int(cell)
        elif _DECIMAL.fullmatch(cell):
            parsed[cell] = float(cell)
        elif cell.lower() in _CONSTANTS:
            parsed[cell] = _CONSTANTS[cell.lower()]
        else:
            return values
    decimals = [number for number in parsed.values() if isinstance(number, float)]
    if len(set(decimals)) < len(decimals):  # 1.1 beside 1.10 is a code
        return values
    return [parsed[value] if type(value) is Cell else value for value in values]


def _is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def _as_text(value: Any) -> str | None:
    if _is_missing(value):
        return None
    return str(value).lower() if isinstance(value, bool) else str(value)
