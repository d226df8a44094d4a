"""Grouping clips by the values of a column, and the hours that each group has."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from klaam_pipeline import terminal
from klaam_pipeline.errors import InputError
from klaam_pipeline.prepare.schema import SCHEMA
from klaam_pipeline.segment import BEFORE_COLUMN, NO_GROUP, group_name

MAX_SHOWN = 20  # groups in one table
_ALWAYS_SHOWN = ("dialect", "gender", "age", "environment", "label")
_MAX_SHOWN_COLUMNS = 6


class GroupSize(TypedDict):
    """How much audio has one value of a column."""

    clips: int
    hours: float


GroupSizes = dict[str, GroupSize]  # by the value's name, the largest first


def scalar_columns(table: pa.Table) -> list[str]:
    """Return the columns that clips can be selected and grouped by."""
    return [field.name for field in table.schema if not pa.types.is_nested(field.type)]


def require_column(table: pa.Table, column: str, setting: str, corpus: object) -> None:
    """Refuse a column that the clips lack, and list those that they have."""
    known = scalar_columns(table)
    if column not in known:
        raise InputError(f"{corpus}: has no column {column} for {setting}; use one of {', '.join(known)}")


def group_names(values: pa.ChunkedArray) -> list[str]:
    """Return the name of each clip's group."""
    distinct = values.unique()
    names = np.array([group_name(value) for value in distinct.to_pylist()], object)
    return names[pc.index_in(values, distinct).to_numpy()].tolist()  # clips of one group share its string


def list_values(values: pa.ChunkedArray) -> str:
    """Return a column's values for a message, the commonest first."""
    counts = values.value_counts()
    commonest = counts.field("values").take(pc.array_sort_indices(counts.field("counts"), "descending"))
    names = [group_name(value)[:60] for value in commonest[: 2 * MAX_SHOWN].to_pylist()]
    more = f" and {len(counts) - len(names):,} more" if len(counts) > len(names) else ""
    return ", ".join(names) + more


def measure_groups(table: pa.Table, columns: Sequence[str] | None = None) -> dict[str, GroupSizes]:
    """Return the sizes of each column's groups. By default, the columns are those that hold categories."""
    return {column: _group_sizes(table, column) for column in columns or find_categories(table)}


def sum_groups(measured: Sequence[Mapping[str, GroupSizes]]) -> dict[str, GroupSizes]:
    """Return `measure_groups` of several corpora together."""
    columns = dict.fromkeys(column for by_column in measured for column in by_column)
    return {
        column: _add_up(group for by_column in measured for group in by_column.get(column, {}).items())
        for column in columns
    }


def describe_groups(sizes_by_column: Mapping[str, GroupSizes]) -> list[str]:
    """Return a table for each column."""
    tables = []
    for column, sizes in sizes_by_column.items():
        rows = [(name, f"{size['clips']:,}", f"{size['hours']:,.2f}") for name, size in sizes.items()]
        table = terminal.table([column, "clips", "hours"], rows[:MAX_SHOWN])
        if len(rows) > MAX_SHOWN:
            table += f"\nand {len(rows) - MAX_SHOWN:,} more"
        tables.append(terminal.printable(table))
    return tables


def find_categories(table: pa.Table) -> list[str]:
    """Return the usual columns that have any value, and then other text columns with a few values."""
    filled = [name for name in scalar_columns(table) if table[name].null_count < len(table)]
    columns = [name for name in _ALWAYS_SHOWN if name in filled]
    for name in filled:
        if name not in (*SCHEMA.names, BEFORE_COLUMN, *columns) and pa.types.is_string(table[name].type):
            distinct = pc.count_distinct(table[name]).as_py()
            if 1 < distinct <= min(MAX_SHOWN, len(table) / 2):
                columns.append(name)
    return columns[:_MAX_SHOWN_COLUMNS]


def _group_sizes(table: pa.Table, column: str) -> GroupSizes:
    grouped = pa.table({"value": table[column], "seconds": table["seconds"]}).group_by("value", False)
    rows = grouped.aggregate([("seconds", "sum"), ("seconds", "count")]).to_pylist()
    return _add_up(
        (group_name(row["value"]), {"clips": row["seconds_count"], "hours": row["seconds_sum"] / 3600})
        for row in rows
    )


def _add_up(groups: Iterable[tuple[str, GroupSize]]) -> GroupSizes:
    sizes: GroupSizes = {}
    for name, size in groups:
        total = sizes.setdefault(name, {"clips": 0, "hours": 0.0})
        total["clips"] += size["clips"]
        total["hours"] += size["hours"]
    return dict(sorted(sizes.items(), key=lambda item: (item[0] == NO_GROUP, -item[1]["hours"], item[0])))
