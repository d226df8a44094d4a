"""Parquet files, as the Hub keeps datasets: with the audio inside, or with paths to it."""

import json
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import pyarrow as pa
import pyarrow.parquet as pq

from klaam_pipeline.corpora.parsing.columns import Record, read_records, require_columns
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.format_version import require_readable_version
from klaam_pipeline.segment import AudioRef, Member, Origin, Reason, Row, Segment

PUSHED_KEY = b"klaam_pipeline"  # in the metadata of the shards that `push` writes
PUSHED_VERSION = 1


def find(source: Source) -> list[Path]:
    return source.with_suffix(".parquet")


def read(source: Source) -> Iterator[Row]:
    for file in find(source):
        try:
            with pq.ParquetFile(file) as parquet:
                rows = list(
                    _read_pushed(source, file, parquet)
                    if _pushed(file, parquet)
                    else _read_other(source, file, parquet)
                )
        except (pa.ArrowException, OSError) as error:
            cause = str(error).splitlines()[0]
            rows = [
                Origin(source.relative(file)).reject(
                    "", Reason.MALFORMED, f"cannot be read ({cause}); download it again"
                )
            ]
        yield from rows


def pushed_bounds(source: Source) -> tuple[float, float] | None:
    """The bounds that a pushed dataset was cut to."""
    for file in find(source):
        try:
            with pq.ParquetFile(file) as parquet:
                settings = _pushed(file, parquet)
        except (pa.ArrowException, OSError):
            continue
        return (settings["min_seconds"], settings["max_seconds"]) if settings else None
    return None


def _pushed(file: Path, parquet: pq.ParquetFile) -> dict[str, float]:
    # Not in the schema's metadata, which datasets carries into files that hold other rows.
    settings = json.loads((parquet.metadata.metadata or {}).get(PUSHED_KEY, "{}"))
    require_readable_version(file, settings.get("format_version", 0), PUSHED_VERSION)
    return settings


def _read_pushed(source: Source, file: Path, parquet: pq.ParquetFile) -> Iterator[Row]:
    names = ["id", "recording", "speaker", "start", "references"]
    split = source.split_of(file)
    for origin, member, row in _rows(source, file, parquet, names, "audio"):
        audio, references = AudioRef(file, member._replace(name=row["id"])), tuple(row["references"])
        yield Segment(
            row["id"],
            origin,
            split,
            row["recording"],
            audio,
            0.0,
            None,
            references,
            row["speaker"],
            source_start=row["start"],
        )


def _read_other(source: Source, file: Path, parquet: pq.ParquetFile) -> Iterator[Row]:
    schema = parquet.schema_arrow
    columns = require_columns(file, tuple(schema.names), source.options, "audio", "text")
    audio, kind = columns["audio"], schema.field(columns["audio"]).type
    names = [name for name in columns.values() if name != audio]
    if pa.types.is_string(kind) or pa.types.is_large_string(kind) or _holds_no_bytes(parquet, audio):
        rows = ((origin, row) for origin, _, row in _rows(source, file, parquet, [audio, *names], audio))
        return read_records(source, file, rows)
    has_path = pa.types.is_struct(kind) and "path" in kind.names
    embedded = _rows(source, file, parquet, [*names, *[f"{audio}.path"] * has_path], audio)
    return read_records(
        source,
        file,
        ((origin, _with_audio(file, member, row)) for origin, member, row in embedded),
        ready_cut=True,
    )


def _holds_no_bytes(parquet: pq.ParquetFile, audio: str) -> bool:
    """Whether an Audio column has only paths, as its statistics tell without reading it."""
    groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
    chunks = [group.column(number) for group in groups for number in range(group.num_columns)]
    own = [chunk for chunk in chunks if chunk.path_in_schema == f"{audio}.bytes"]
    # A column that was typed from nothing but None is stored as integers.
    empty = (
        c.physical_type != "BYTE_ARRAY" or (c.statistics and c.statistics.null_count == c.num_values)
        for c in own
    )
    return bool(own) and all(empty)


def _with_audio(file: Path, member: Member, row: Record) -> Record:
    path = ((row.get(member.column) or {}).get("path") or "").replace("\\", "/")
    name = PurePosixPath(path).name or f"{member.name}.audio"
    return {**row, member.column: AudioRef(file, member._replace(name=name))}


def _rows(
    source: Source, file: Path, parquet: pq.ParquetFile, names: list[str], audio: str
) -> Iterator[tuple[Origin, Member, Record]]:
    """Without reading any audio. A row's number stands for its line."""
    name, line = source.relative(file), 0
    for group in range(parquet.num_row_groups):
        for position, row in enumerate(parquet.read_row_group(group, columns=names).to_pylist()):
            line += 1
            yield Origin(name, line), Member(group, position, f"{file.stem}_{line}", audio), row
