"""SADA: long recordings, and a CSV file of segments for each split."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from klaam_pipeline.corpora.formats import table
from klaam_pipeline.corpora.parsing import csv_rows
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.segment import Row, Segment

_COLUMN_NAMES = {
    "speakerdialect": "dialect",
    "speakergender": "gender",
    "speakerage": "age",
    "environment": "environment",
}


def find(source: Source) -> list[Path]:
    is_sada = any(csv_rows.find_header(source, file, _is_header) for file in source.with_suffix(".csv"))
    return table.find(source) if is_sada else []


def read(source: Source) -> Iterator[Row]:
    for row in table.read(source):
        if isinstance(row, Segment):
            metadata = {_COLUMN_NAMES.get(name.lower(), name): cell for name, cell in row.metadata.items()}
            # Speakers are numbered anew in each programme.
            speaker = f"{row.recording}/{row.speaker}" if row.speaker else ""
            row = replace(row, speaker=speaker, metadata=metadata)
        yield row


def _is_header(names: Sequence[str]) -> bool:
    return {"filename", "segmentstart", "segmentend"} <= {name.lower() for name in names}
