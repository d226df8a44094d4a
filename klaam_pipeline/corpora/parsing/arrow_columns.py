"""Read the other columns of Parquet and Arrow files, without touching those that hold audio or lists."""

import json
from collections.abc import Collection
from typing import Any

import pyarrow as pa

_UNREAD: tuple[()] = ()  # stands for a value that is no scalar, so that its column is reported as left out


def scalar_names(schema: pa.Schema) -> list[str]:
    """Return the columns that hold text, numbers, booleans or dates."""
    return [field.name for field in schema if is_scalar(field.type)]


def to_records(table: pa.Table, schema: pa.Schema, ignored: Collection[str] = ()) -> list[dict[str, Any]]:
    """Return the rows of some columns of a file with `schema`. A ClassLabel's numbers become its names."""
    unread = {name: _UNREAD for name in schema.names if name not in (*table.column_names, *ignored)}
    records = table.to_pylist()
    class_names = {name: names for name, names in _class_names(schema).items() if name in table.column_names}
    for record in records:
        record.update(unread)
        for column, names in class_names.items():
            record[column] = names.get(record[column])  # datasets writes -1 for no label
    return records


def is_scalar(data_type: pa.DataType) -> bool:
    is_bytes = pa.types.is_binary(data_type) or pa.types.is_large_binary(data_type)
    return not (pa.types.is_nested(data_type) or is_bytes or isinstance(data_type, pa.BaseExtensionType))


def features_of_type(schema: pa.Schema, type_name: str) -> dict[str, dict[str, Any]]:
    """Return what datasets says of each column that has this feature, such as Audio."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        return {
            column: feature
            for column, feature in features.items()
            if isinstance(feature, dict) and feature.get("_type") == type_name and column in schema.names
        }
    except (KeyError, ValueError, TypeError, AttributeError):
        return {}


def _class_names(schema: pa.Schema) -> dict[str, dict[int, str]]:
    """Return the name of each number, for the columns that datasets describes as a ClassLabel."""
    return {
        column: dict(enumerate(feature["names"]))
        for column, feature in features_of_type(schema, "ClassLabel").items()
        if pa.types.is_integer(schema.field(column).type) and isinstance(feature.get("names"), list)
    }
