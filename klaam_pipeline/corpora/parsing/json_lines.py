"""Parse JSON: one object on each line, one list of objects, or one document."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from klaam_pipeline.corpora.parsing.columns import Record
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.errors import InputError
from klaam_pipeline.files import MAX_DOCUMENT_BYTES, decode, read_bytes
from klaam_pipeline.segment import Origin, Reason, Rejection, RowError


def parse_object(line: str) -> Record:
    """Return the JSON object on a line, or raise RowError."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise RowError(f"is not valid JSON ({error}); write one object a line") from None
    if not isinstance(record, dict):
        raise RowError("is not a JSON object; write one object a line")
    return record


def read_document(file: Path, encoding: str | None) -> Any:
    """Return the one JSON value that a file holds, or raise InputError."""
    text = decode(read_bytes(file, MAX_DOCUMENT_BYTES), file, encoding)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line = getattr(error, "lineno", 1)
        cause = getattr(error, "msg", "it is nested too deeply, or has an overlong number")
        raise InputError(
            f"{file}:{line}: is not valid JSON ({cause}); check that the file is whole"
        ) from None


def is_list(first_lines: list[str]) -> bool:
    """Return whether a file begins as a JSON list of objects."""
    return re.match(r"\s*\[\s*\{", " ".join(first_lines)) is not None


def read_objects(source: Source, file: Path) -> Iterator[tuple[Origin, Record] | Rejection]:
    """Yield each line's origin and object, or a rejection if it holds none.

    In a file that is one list, an item's number stands for its line.
    """
    if is_list(source.peek_lines(file)):
        for number, item in enumerate(read_document(file, source.encoding), start=1):
            origin = Origin(source.relative(file), number)
            if isinstance(item, dict):
                yield origin, item
            else:
                yield origin.reject("", Reason.MALFORMED, "is not a JSON object; give a list of objects")
        return
    for origin, line in source.rows(file):
        try:
            yield origin, parse_object(line)
        except RowError as error:
            yield error.at(origin)
