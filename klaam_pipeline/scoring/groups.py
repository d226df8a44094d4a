"""The columns that a score is broken down by."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

from klaam_pipeline.errors import InputError
from klaam_pipeline.segment import Metadata, group_name

STANDING_GROUPS = ("corpus", "speaker", "length")  # every result has these


def further_columns(group_by: Sequence[str] | str | None) -> list[str]:
    """Return the columns of `group_by` that a result would not have anyway."""
    columns = [group_by] if isinstance(group_by, str) else group_by or []
    if "reference" in columns:
        raise InputError("group_by has reference, and by_reference holds the annotators' rates; rename it")
    return [column for column in dict.fromkeys(columns) if column not in STANDING_GROUPS]


def group_columns(groups: Iterable[Mapping[str, str]]) -> list[str]:
    """Return the columns that utterances are grouped by."""
    return list(dict.fromkeys(chain.from_iterable(groups)))


def groupings(metrics: Mapping[str, object]) -> list[str]:
    """Return every column that a result has a `by_` key for, those that were asked for first."""
    asked_for = metrics.get("group_by")
    return [*(asked_for if isinstance(asked_for, list) else ()), *STANDING_GROUPS]


def groups_from_cells(
    rows: Sequence[Metadata], columns: Sequence[str], where: object
) -> list[dict[str, str]]:
    """Return each row's group in each column, and refuse a column that no row has."""
    known = list(dict.fromkeys(chain.from_iterable(rows))) if columns else []
    for column in columns:
        if column not in known:
            advice = f"use one of {', '.join(known)[:1000]}" if known else "give references that have it"
            raise InputError(f"{where}: has no column {column} for group_by; {advice}")
    return [{column: group_name(row.get(column)) for column in columns} for row in rows]
