"""Finding the clips that meet the conditions of `where`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from klaam_pipeline.config.selection import Condition
from klaam_pipeline.errors import InputError
from klaam_pipeline.prepare.groups import list_values, require_column
from klaam_pipeline.segment import NO_GROUP, group_name

_COMPARISONS = {">=": "greater_equal", "<=": "less_equal", ">": "greater", "<": "less"}


def matching_rows(table: pa.Table, conditions: Sequence[Condition], corpus: object) -> np.ndarray:
    """Return the rows that meet every condition, or raise if there are none."""
    matches = meets_all(table, conditions, corpus)
    if not matches.any():
        wanted = " and ".join(map(str, conditions))
        raise InputError(f"{corpus}: none of its {len(table):,} clips has {wanted}; loosen where")
    return np.flatnonzero(matches)


def meets_all(table: pa.Table, conditions: Sequence[Condition], corpus: object) -> np.ndarray:
    """Return whether each row meets every condition."""
    matches = np.ones(len(table), bool)
    for condition in conditions:
        require_column(table, condition.column, "where", corpus)
        matches &= _meets(table[condition.column], condition, corpus).to_numpy(zero_copy_only=False)
    return matches


def require_known_values(tables: Sequence[pa.Table], conditions: Sequence[Condition], corpus: object) -> None:
    """Refuse a value that no clip of any table has, since it is most likely mistyped."""
    for condition in conditions:
        columns = [table[condition.column] for table in tables if condition.column in table.column_names]
        if condition.operator in _COMPARISONS or not columns or pa.types.is_nested(columns[0].type):
            continue
        present = [set(map(group_name, column.unique().to_pylist())) for column in columns]
        for value in condition.values:
            is_known = (
                _name_in(column, value) in names for column, names in zip(columns, present, strict=True)
            )
            if value is not None and not any(is_known):
                known = pa.chunked_array([chunk for col in columns for chunk in col.cast(pa.string()).chunks])
                raise InputError(
                    f"{corpus}: no clip has {condition.column}={value}; use one of {list_values(known)}"
                )


def _meets(column: pa.ChunkedArray, condition: Condition, corpus: object) -> pa.ChunkedArray:
    if condition.operator == "=":
        return _is_in(column, condition.values)
    if condition.operator == "!=":
        return pc.invert(_is_in(column, condition.values))
    if not _holds_numbers(column):
        raise InputError(
            f"{corpus}: where has {condition}, but that column does not hold numbers; list the values that "
            f"you want, of {list_values(column)}"
        )
    numbers = column.cast(pa.float64(), safe=False)
    return pc.call_function(_COMPARISONS[condition.operator], [numbers, *condition.values]).fill_null(False)


def _is_in(column: pa.ChunkedArray, values: Sequence[Any]) -> pa.ChunkedArray:
    """Compare by the names of the values, so that "2" finds 2 and 2.0, and None an empty cell."""
    names = {_name_in(column, value) for value in values}
    distinct = column.unique()
    is_wanted = pa.array([group_name(value) in names for value in distinct.to_pylist()], pa.bool_())
    return pc.is_in(column, distinct.filter(is_wanted))


def _name_in(column: pa.ChunkedArray, value: Any) -> str:
    name = group_name(value)
    if pa.types.is_boolean(column.type) and name != NO_GROUP:
        return name.lower()
    try:
        return group_name(float(name)) if _holds_numbers(column) and "." in name else name
    except ValueError:
        return name


def _holds_numbers(column: pa.ChunkedArray) -> bool:
    return pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
