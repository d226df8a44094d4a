"""A table or JSON lines that gives a corpus's clips further columns, as the output of `classify` does."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.corpora.audio_index import as_path, composed, is_audio
from klaam_pipeline.corpora.parsing.columns import Record, column_key, match_columns, other_cells
from klaam_pipeline.corpora.text_files import open_text, read_keyed_records
from klaam_pipeline.errors import InputError
from klaam_pipeline.segment import Metadata

logger = logging.getLogger(__name__)

REPLACEABLE_COLUMNS = ("speaker", "recording")  # of those that every clip has
_KEY_FIELDS = ("id", "audio", "recording")
_Path = tuple[str, ...]  # the parts of a path, without a suffix
_Rows = dict[_Path, list[tuple[_Path, Metadata]]]  # each with its own path, by every ending of that


def read_metadata(
    file: Path, ids: Sequence[str], recordings: Sequence[str], known_columns: Sequence[str] = ()
) -> list[Metadata]:
    """Return the cells for each clip, from the row that names its id, its audio file or its recording.

    A column that is one of `known_columns`, but for its case or its punctuation, gets that name.
    """
    by_id: dict[str, Metadata] = {}
    by_tail: _Rows = defaultdict(list)
    lines: dict[tuple[bool, str], int] = {}
    known_names = {column_key(name): name for name in known_columns}
    for origin, record in read_keyed_records(open_text(file, CorpusOptions())):
        columns = match_columns(tuple(record), CorpusOptions())
        keys = [
            field for field in _KEY_FIELDS if field in columns and record[columns[field]] not in (None, "")
        ]
        if not keys:
            raise InputError(f"{file}:{origin.line}: has no id, recording or audio; give each row one")
        key = composed(record[columns[keys[0]]])
        is_id = keys[0] == "id"
        if lines.setdefault((is_id, key), origin.line) != origin.line:
            raise InputError(f"{file}:{origin.line}: {key} is also on line {lines[is_id, key]}; remove one")
        cells = _new_cells(record, columns, keys[0], known_names)
        if is_id:
            by_id[key] = cells
        else:
            tails = _tails(key)
            for tail in tails:
                by_tail[tail].append((tails[0], cells))

    by_recording = _match_recordings(set(recordings), by_tail)
    pairs = zip(ids, recordings, strict=True)
    found = [by_id.get(composed(id)) or by_recording.get(recording, {}) for id, recording in pairs]
    missing = [id for id, cells in zip(ids, found, strict=True) if not cells]
    if len(missing) == len(ids):
        raise InputError(
            f"{file}: names none of the clips, such as {ids[0]} of the recording {recordings[0]}; give a "
            "file with their id, recording or audio"
        )
    if missing:
        logger.warning("%s: has no row for %d clips, such as %s", file, len(missing), missing[0])
    return found


def _new_cells(
    record: Record, columns: dict[str, str], key_field: str, known_names: dict[str, str]
) -> Metadata:
    """Return a row's new columns. `classify` also writes a clip's length and all its probabilities."""
    keys = {columns[field] for field in ("id", "audio", key_field) if field in columns}
    standard_names = {columns[field]: field for field in REPLACEABLE_COLUMNS if field in columns}
    return {
        standard_names.get(name) or known_names.get(column_key(name), name): cell
        for name, cell in other_cells(record, {*keys, "seconds", "probabilities"}).items()
    }


def _tails(name: str) -> list[_Path]:
    """Return each ending of a path, the longest first."""
    path: PurePosixPath = as_path(composed(name))
    parts = (path.with_suffix("") if is_audio(path.name) else path).parts
    return [parts[start:] for start in range(len(parts))]


def _match_recordings(recordings: set[str], by_tail: _Rows) -> dict[str, Metadata]:
    """Return the row of each recording that has one to itself.

    A row's path must end with the recording's whole name, or be an ending of that name and of no other.
    """
    tail_counts = Counter(tail for recording in recordings for tail in _tails(recording))
    whole_names = {tails[0] for tails in map(_tails, recordings) if tails}
    matched = {}
    for recording in recordings:
        whole, *shorter = _tails(recording) or [()]
        rows = [
            cells
            for path, cells in by_tail.get(whole, ())
            # cairo/001 is not the row of a recording 001, if there is a recording cairo/001 too.
            if not any(path[start:] in whole_names for start in range(len(path) - len(whole)))
        ]
        for tail in shorter:
            if not rows and tail_counts[tail] == 1:
                rows = [cells for path, cells in by_tail.get(tail, ()) if path == tail]
        if len(rows) == 1:
            matched[recording] = rows[0]
    return matched
