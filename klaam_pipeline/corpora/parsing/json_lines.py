"""Parse JSON lines: one object on each line."""

import json
from collections.abc import Iterator
from pathlib import Path

from klaam_pipeline.corpora.parsing.columns import Record
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.segment import Origin, Rejection, RowError


def parse_object(line: str) -> Record:
    """Return the JSON object on a line, or raise RowError."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise RowError(f"is not valid JSON ({error}); write one object a line") from None
    if not isinstance(record, dict):
        raise RowError("is not a JSON object; write one object a line")
    return record


def read_objects(source: Source, file: Path) -> Iterator[tuple[Origin, Record] | Rejection]:
    """Yield each line's origin and object, or a rejection if it holds none."""
    for origin, line in source.rows(file):
        try:
            yield origin, parse_object(line)
        except RowError as error:
            yield error.at(origin)
