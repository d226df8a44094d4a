"""A table or JSON lines that gives a corpus's clips further columns, as the output of `classify` does."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.corpora.audio_index import as_path, is_audio
from klaam_pipeline.corpora.parsing.columns import Record, match_columns, other_cells
from klaam_pipeline.corpora.text_files import open_text, read_keyed_records
from klaam_pipeline.errors import InputError
from klaam_pipeline.segment import Metadata

logger = logging.getLogger(__name__)

_KEY_FIELDS = ("id", "recording", "audio")
_Tail = tuple[str, ...]  # the last parts of a path, without a suffix


def read_metadata(file: Path, ids: Sequence[str], recordings: Sequence[str]) -> list[Metadata]:
    """Return the cells for each clip, from the row that names its id, its recording or its audio file."""
    by_id: dict[str, Metadata] = {}
    by_tail: dict[_Tail, list[Metadata]] = defaultdict(list)
    lines: dict[tuple[bool, str], int] = {}
    for origin, record in read_keyed_records(open_text(file, CorpusOptions())):
        columns = match_columns(tuple(record), CorpusOptions())
        keys = [
            field for field in _KEY_FIELDS if field in columns and record[columns[field]] not in (None, "")
        ]
        if not keys:
            raise InputError(f"{file}:{origin.line}: has no id, recording or audio; give each row one")
        key = str(record[columns[keys[0]]])
        is_id = keys[0] == "id"
        if lines.setdefault((is_id, key), origin.line) != origin.line:
            raise InputError(f"{file}:{origin.line}: {key} is also on line {lines[is_id, key]}; remove one")
        cells = _scalar_cells(record, [columns[field] for field in _KEY_FIELDS if field in columns])
        if is_id:
            by_id[key] = cells
        else:
            for tail in _tails(key):
                by_tail[tail].append(cells)

    by_recording = {recording: _of_recording(recording, by_tail) for recording in set(recordings)}
    found = [by_id.get(id) or by_recording[recording] for id, recording in zip(ids, recordings, strict=True)]
    missing = [id for id, cells in zip(ids, found, strict=True) if not cells]
    if len(missing) == len(ids):
        raise InputError(
            f"{file}: names none of the clips, such as {ids[0]} of the recording {recordings[0]}; give a "
            "file with their id, recording or audio"
        )
    if missing:
        logger.warning("%s: has no row for %d clips, such as %s", file, len(missing), missing[0])
    return found


def _scalar_cells(record: Record, key_columns: Sequence[str]) -> Metadata:
    """Return a row's new columns. `classify` also writes a clip's length and all its probabilities."""
    return other_cells(record, {*key_columns, "seconds", "probabilities"})


def _tails(name: str) -> list[_Tail]:
    """Return each ending of a path, the longest first."""
    path: PurePosixPath = as_path(name)
    parts = (path.with_suffix("") if is_audio(path.name) else path).parts
    return [parts[start:] for start in range(len(parts))]


def _of_recording(recording: str, by_tail: dict[_Tail, list[Metadata]]) -> Metadata:
    """Return the row whose path ends most like the recording's name, unless several do."""
    rows = next((by_tail[tail] for tail in _tails(recording) if tail in by_tail), [])
    return rows[0] if len(rows) == 1 else {}
