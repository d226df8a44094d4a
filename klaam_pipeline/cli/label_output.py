"""Where the labels of `classify` go: to standard output, or to one file of JSON lines."""

import json
import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from klaam_pipeline import terminal
from klaam_pipeline.errors import InputError
from klaam_pipeline.storage.outputs import writing

logger = logging.getLogger(__name__)


def write_labels(rows: Iterable[dict[str, Any] | InputError], file: Path | None, *, as_json: bool) -> None:
    """Write each row as it comes. Unreadable recordings are named, and raise at the end."""
    errors = []
    written = 0
    with _opened(file) as output:
        for row in rows:
            if isinstance(row, InputError):
                errors.append(row)
                continue
            print(_as_json_line(row) if as_json or file else _as_plain_line(row), file=output, flush=True)
            written += 1
        if len(errors) == 1 and not written:
            raise errors[0]
    for error in errors:
        logger.warning("%s", error)
    if file:
        logger.info("%s: has the labels of %s recordings", file, f"{written:,}")
    if errors:
        total = written + len(errors)
        raise InputError(f"{len(errors):,} of {total:,} recordings could not be read; they are named above")


@contextmanager
def _opened(file: Path | None) -> Iterator[TextIO]:
    if file is None:
        yield sys.stdout
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    with writing(file) as draft, draft.open("w", encoding="utf-8") as output:
        yield output


def _as_json_line(row: dict[str, Any]) -> str:
    line = json.dumps(row, ensure_ascii=False)
    return line if line.isprintable() else json.dumps(row)  # a file's name may hold anything


def _as_plain_line(row: dict[str, Any]) -> str:
    cells = (row.get("audio") or row["id"], row["label"], f"{row['confidence']:.3f}")
    return "\t".join(map(terminal.one_line, cells))
