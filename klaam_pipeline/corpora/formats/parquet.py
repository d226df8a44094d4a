"""Parquet files, as the Hub keeps datasets: with the audio inside, or with paths to it."""

import json
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from klaam_pipeline.corpora.formats import prepared_rows
from klaam_pipeline.corpora.parsing import arrow_columns
from klaam_pipeline.corpora.parsing.columns import Record, read_records, require_columns
from klaam_pipeline.corpora.source import Source, in_one_config
from klaam_pipeline.segment import AudioRef, Member, Origin, Reason, Row, Segment
from klaam_pipeline.storage.records import require_readable_version

SUFFIXES = (".parquet",)
PUSHED_KEY = b"klaam_pipeline"  # in the metadata of the shards that `push` writes
PUSHED_VERSION = 1
UNHEARD_KEY = "unheard"  # under PUSHED_KEY: the rows of dev or test that had no usable audio


def find(source: Source) -> list[Path]:
    return in_one_config(source, source.with_suffix(*SUFFIXES))


def read(source: Source) -> Iterator[Row]:
    for file in find(source):
        try:
            with pq.ParquetFile(file) as parquet:
                read_rows = _read_pushed if pushed_settings(file, parquet) else read_other
                rows = list(read_rows(source, file, parquet))
        except (pa.ArrowException, OSError) as error:
            message = f"cannot be read ({str(error).splitlines()[0]}); download it again"
            rows = [Origin(source.relative(file)).reject("", Reason.MALFORMED, message)]
        yield from rows


def pushed_bounds(source: Source) -> tuple[float, float] | None:
    """Return the bounds that a pushed dataset was cut to, as its first readable file gives them."""
    for file in find(source):
        try:
            with pq.ParquetFile(file) as parquet:
                settings = pushed_settings(file, parquet)
        except (pa.ArrowException, OSError):
            continue
        return (settings["min_seconds"], settings["max_seconds"]) if settings else None
    return None


def pushed_settings(file: Path, parquet: pq.ParquetFile) -> dict[str, Any]:
    """Return what `push` stored in a file. It is empty for any other file."""
    # Not in the schema's metadata, which datasets carries into files that hold other rows.
    metadata = parquet.metadata.metadata or {}
    settings = json.loads(metadata.get(PUSHED_KEY, "{}"))
    require_readable_version(file, settings.get("format_version", 0), PUSHED_VERSION)
    return settings


def _read_pushed(source: Source, file: Path, parquet: pq.ParquetFile) -> Iterator[Row]:
    names = [*arrow_columns.scalar_names(parquet.schema_arrow), "references"]
    split = source.split_of(file)
    for origin, member, record in _records(source, file, parquet, names, "audio"):
        segment = Segment(
            id=record["id"],
            origin=origin,
            split=split,
            recording=record["recording"],
            audio=AudioRef(file, member._replace(name=record["id"])),
            start=0.0,
            end=None,
            references=(),
            speaker=record["speaker"],
        )
        yield prepared_rows.restore(segment, record, record["text"])
    unheard = pushed_settings(file, parquet).get(UNHEARD_KEY, ())
    yield from prepared_rows.reject_unheard(Origin(source.relative(file)), unheard, split)


def read_other(source: Source, file: Path, parquet: pq.ParquetFile) -> Iterator[Row]:
    """Read a file that `push` did not write, by the names of its columns."""
    schema = parquet.schema_arrow
    columns = require_columns(file, tuple(schema.names), source.options, "audio", "text")
    audio_column = columns["audio"]
    audio_type = schema.field(audio_column).type
    wanted = dict.fromkeys([*columns.values(), *arrow_columns.scalar_names(schema)])
    names = [name for name in wanted if name != audio_column]
    if not embeds_audio(parquet, audio_column):
        records = _records(source, file, parquet, [audio_column, *names], audio_column)
        return read_records(source, file, ((origin, record) for origin, _, record in records))
    if pa.types.is_struct(audio_type) and "path" in audio_type.names:
        names.append(f"{audio_column}.path")
    records = _records(source, file, parquet, names, audio_column)
    with_audio = ((origin, _with_audio(file, member, record)) for origin, member, record in records)
    return read_records(source, file, with_audio, ready_cut=True)


def embeds_audio(parquet: pq.ParquetFile, audio_column: str) -> bool:
    """Tell whether a column holds audio and not only paths, from its statistics and without reading it."""
    if parquet.schema_arrow.field(audio_column).type in (pa.string(), pa.large_string()):
        return False
    groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
    chunks = [group.column(number) for group in groups for number in range(group.num_columns)]
    bytes_chunks = [chunk for chunk in chunks if chunk.path_in_schema == f"{audio_column}.bytes"]
    return not (bytes_chunks and all(map(_is_all_null, bytes_chunks)))


def _is_all_null(chunk: pq.ColumnChunkMetaData) -> bool:
    if chunk.physical_type != "BYTE_ARRAY":  # a column that was typed from nothing but None holds integers
        return True
    return chunk.statistics is not None and chunk.statistics.null_count == chunk.num_values


def _with_audio(file: Path, member: Member, record: Record) -> Record:
    """Return a record whose audio points at its cell, which is named after its path if it has one."""
    cell = record.get(member.column) or {}
    path = (cell.get("path") or "").replace("\\", "/")
    name = PurePosixPath(path).name or f"{member.name}.audio"
    return {**record, member.column: AudioRef(file, member._replace(name=name))}


def _records(
    source: Source, file: Path, parquet: pq.ParquetFile, names: list[str], audio_column: str
) -> Iterator[tuple[Origin, Member, Record]]:
    """Yield the columns `names` of each row, without reading audio. A row's number stands for its line."""
    file_name = source.relative(file)
    line = 0
    for group in range(parquet.num_row_groups):
        table = parquet.read_row_group(group, columns=names)
        records = arrow_columns.to_records(table, parquet.schema_arrow, [audio_column])
        for position, record in enumerate(records):
            line += 1
            member = Member(group=group, position=position, name=f"{file.stem}_{line}", column=audio_column)
            yield Origin(file_name, line), member, record
