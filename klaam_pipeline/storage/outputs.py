"""Files that a command writes for its user. It replaces only those that it wrote and nobody has edited.

Each folder has a hidden ledger, with a line for every file that this package has put there. Lines are only
appended, and before the file appears, so that neither a kill nor a second process loses one.
"""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from klaam_pipeline import run_layout
from klaam_pipeline.errors import InputError
from klaam_pipeline.storage import atomic
from klaam_pipeline.storage.fingerprints import checksum_file
from klaam_pipeline.storage.records import DAMAGE_ERRORS

LEDGER_NAME = ".klaam_files.jsonl"
_MAX_NAMED = 5  # files in a message
# A release without ledgers wrote these files beside each of its records.
_FILES_BY_RECORD = {
    run_layout.RECORD_NAME: run_layout.RUN_FILES,
    run_layout.METRICS_NAME: (*run_layout.EVALUATION_NAMES, run_layout.LEADERBOARD_NAME),
    run_layout.COMPARISON_NAME: (run_layout.COMPARISON_NAME, run_layout.REPORT_NAME),
    run_layout.MANIFEST_NAME: (run_layout.REJECTED_NAME, run_layout.REPORT_NAME),
    run_layout.PSEUDO_LABELS_NAME: (run_layout.REJECTED_NAME, run_layout.REPORT_NAME),
    run_layout.LM_WEIGHTS_NAME: (run_layout.LM_WEIGHTS_NAME,),
}


class Ledgers:
    """What the package has written. Each folder's ledger is read once, when it is first needed."""

    def __init__(self) -> None:
        self._by_folder: dict[Path, dict[tuple[str, str], set[str]]] = {}

    def is_foreign(self, file: Path) -> bool:
        """Tell whether replacing `file` would lose what someone else wrote."""
        if not os.path.lexists(file):
            return False
        is_empty = file.is_file() and not file.stat().st_size
        return not (is_empty or self.sources_of(file))

    def sources_of(self, file: Path) -> set[str]:
        """Return the `source` that a file was published with, or nothing if it is not as we wrote it."""
        if file.parent not in self._by_folder:
            self._by_folder[file.parent] = _read_ledger(file.parent)
        if not file.is_file():
            return set()
        return self._by_folder[file.parent].get((file.name, checksum_file(file)), set())


def existing(folder: Path, patterns: Iterable[str]) -> list[Path]:
    """Return what a folder has of these names, which may hold wildcards."""
    found = (folder.glob(name) if "*" in name else [folder / name] for name in patterns)
    return [file for files in found for file in files if os.path.lexists(file)]


def require_replaceable(files: Iterable[Path], *, overwrite: bool) -> None:
    """Refuse, before the work starts, to write where there are foreign files."""
    files = list(files)
    for file in filter(Path.is_dir, files):
        raise InputError(f"{file}: is a folder, where a file is to be written; move it, or write elsewhere")
    if not overwrite:
        refuse_foreign(list(filter(Ledgers().is_foreign, files)))


def refuse_foreign(files: list[Path]) -> None:
    if files:
        others = ", ".join(file.name for file in files[1:_MAX_NAMED])
        also = f" (so are {others}{', and more' if len(files) > _MAX_NAMED else ''})" if others else ""
        raise InputError(
            f"{files[0]}: is a file that klaam-pipeline did not write, or that has been edited since{also}; "
            "write elsewhere, or replace it with --overwrite"
        )


def publish(draft: Path, file: Path, source: str = "") -> None:
    """Rename a finished draft to `file`, and record it as ours. `source` names what it was made from."""
    ledger = file.with_name(LEDGER_NAME)
    entries = [] if ledger.exists() else list(_earlier_entries(file.parent))
    entries.append({"name": file.name, "xxh3_64": checksum_file(draft), "source": source})
    with ledger.open("ab", buffering=0) as opened:
        # The first line break ends a line that a full disk may have cut short.
        opened.write("".join(f"\n{json.dumps(entry)}" for entry in entries).encode())
    draft.replace(file)


def writing(file: Path) -> AbstractContextManager[Path]:
    """Yield a temporary path to write to, and publish it as `file` once it is complete."""
    return atomic.atomic_write(file, publish)


def write_text(file: Path, text: str, source: str = "") -> None:
    atomic.write_text(file, text, partial(publish, source=source))


def write_json(file: Path, value: Any) -> None:
    write_text(file, atomic.as_json(value))


def write_json_lines(file: Path, rows: Iterable[dict[str, Any]]) -> None:
    write_text(file, atomic.as_json_lines(rows))


def _read_ledger(folder: Path) -> dict[tuple[str, str], set[str]]:
    """Return the sources of each name and checksum."""
    sources = defaultdict(set)
    if not (folder / LEDGER_NAME).exists():
        return {(entry["name"], entry["xxh3_64"]): {""} for entry in _earlier_entries(folder)}
    for line in (folder / LEDGER_NAME).read_bytes().splitlines():
        with suppress(*DAMAGE_ERRORS):  # its file then counts as foreign, which loses nothing
            entry = json.loads(line)
            sources[entry["name"], entry["xxh3_64"]].add(entry["source"])
    return sources


def _earlier_entries(folder: Path) -> Iterator[dict[str, str]]:
    """Yield a ledger's entries for the files that the folder's records show an earlier release wrote."""
    patterns = [
        name for record, names in _FILES_BY_RECORD.items() if _is_record(folder / record) for name in names
    ]
    for file in filter(Path.is_file, existing(folder, dict.fromkeys(patterns))):
        yield {"name": file.name, "xxh3_64": checksum_file(file), "source": ""}


def _is_record(file: Path) -> bool:
    try:
        return isinstance(json.loads(file.read_bytes())["format_version"], int)
    except (OSError, *DAMAGE_ERRORS):
        return False
