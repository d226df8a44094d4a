"""Common Voice: `clips/`, and a TSV file for each split."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from klaam_pipeline.corpora.formats.table import why_unreadable
from klaam_pipeline.corpora.parsing import csv_rows
from klaam_pipeline.corpora.parsing.columns import read_records
from klaam_pipeline.corpora.source import Source, in_one_language
from klaam_pipeline.errors import InputError
from klaam_pipeline.segment import Metadata, Reason, Row, Segment

_TABLE_NAMES = ("dev.tsv", "test.tsv", "train.tsv", "validated.tsv")


def find(source: Source) -> list[Path]:
    """Return the tables of one language, with dev and test first."""
    tables = [file for file in source.files if file.name.lower() in _TABLE_NAMES or file == source.path]
    tsv_files = [file for file in tables if file.suffix.lower() == ".tsv"]
    if not any(csv_rows.find_header(source, file, _is_header) for file in tsv_files):
        return []
    return sorted(in_one_language(source, tables), key=lambda file: file.name.lower())


def read(source: Source) -> Iterator[Row]:
    files = find(source)
    # validated.tsv holds all the splits again, so it is read only where train.tsv is missing.
    if any(file.name.lower() == "train.tsv" for file in files):
        files = [file for file in files if file.name.lower() != "validated.tsv"]
    held_out_speakers = set()
    for file in files:
        layout = csv_rows.find_header(source, file, _is_header, bare_tabs=True)
        if layout is None:
            raise InputError(why_unreadable(source, file))
        for row in read_records(source, file, csv_rows.records(source, file, layout)):
            if isinstance(row, Segment):
                name = row.audio.path.stem
                row = replace(row, id=name, recording=name, metadata=_with_dialect(row.metadata))
                if row.split != "train":
                    held_out_speakers.add(row.speaker)
                elif file.name.lower() == "validated.tsv" and row.speaker in held_out_speakers:
                    message = "its speaker is in dev or test, so it is kept out of train"
                    row = row.reject(Reason.FILTERED, message)
            yield row


def _with_dialect(metadata: Metadata) -> Metadata:
    """Add the speaker's variant of the language as `dialect`, or else the accent."""
    cells = [metadata[name] for name in ("dialect", "variant", "accents", "accent") if name in metadata]
    return {**metadata, "dialect": next(filter(None, cells), None)} if cells else metadata


def _is_header(names: Sequence[str]) -> bool:
    return {"client_id", "path", "sentence"} <= {name.lower() for name in names}
