"""Read the JSON files that this package stores. Each carries its `format_version`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from klaam_pipeline.errors import InputError

# What parsing a damaged file, or using its content, may raise. Deep nesting gives a RecursionError.
DAMAGE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


class NewerFormatError(InputError):
    """A file was written by a later release."""


def require_readable_version(file: object, version: int, newest_known: int) -> None:
    """Refuse a file whose format version is newer than this release knows."""
    if version > newest_known:
        raise NewerFormatError(f"{file}: has format version {version}; upgrade klaam-pipeline to open it")


@contextmanager
def reporting_damage(file: Path, advice: str) -> Iterator[None]:
    """Turn a failure to parse `file`, or to use its content, into one message."""
    try:
        yield
    except NewerFormatError:
        raise
    except DAMAGE_ERRORS as error:
        raise InputError(f"{file}: is damaged; {advice}") from error


def read_json(file: Path, advice: str) -> dict[str, Any]:
    """Return the object in a JSON file. `advice` says what to do if it is damaged."""
    with reporting_damage(file, advice):
        return {**json.loads(file.read_bytes())}


def read_record(file: Path, newest_version: int, advice: str) -> dict[str, Any]:
    """Return `read_json` of a file whose format version this release knows."""
    stored = read_json(file, advice)
    with reporting_damage(file, advice):
        require_readable_version(file, int(stored["format_version"]), newest_version)
    return stored


def read_json_lines(file: Path) -> list[dict[str, Any]]:
    with reporting_damage(file, "run the command that made it again"):
        return [{**json.loads(line)} for line in file.read_bytes().splitlines() if line]
