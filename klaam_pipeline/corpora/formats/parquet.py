"""Parquet files, as the Hub keeps datasets: with the audio inside, or with paths to it."""

import base64
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from klaam_pipeline.audio.archives import AudioCell, cells_of_row_group, holds_samples
from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.corpora.formats import prepared_rows
from klaam_pipeline.corpora.parsing import arrow_columns
from klaam_pipeline.corpora.parsing.arrow_layout import (
    STRING_TYPES,
    ArrowLayout,
    find_layout,
    implied_label_column,
)
from klaam_pipeline.corpora.parsing.columns import Record, read_records
from klaam_pipeline.corpora.parsing.cut_audio import MEASURED_ROWS, with_recordings_by_sound
from klaam_pipeline.corpora.source import Source, in_one_config
from klaam_pipeline.segment import AudioRef, Member, Origin, Reason, Row, Segment
from klaam_pipeline.storage.records import require_readable_version

SUFFIXES = (".parquet",)
PUSHED_KEY = b"klaam_pipeline"  # in the metadata of the shards that `push` writes
PUSHED_VERSION = 1
UNHEARD_KEY = "unheard"  # under PUSHED_KEY: the rows of dev or test that had no usable audio
LIGHT_COLUMNS_KEY = b"klaam_pipeline_columns"  # there too: the scalar columns, to be read in one request
_COPY_KEY = b"klaam_pipeline_copy"  # in a file that `write_row_group` made


def find(source: Source) -> list[Path]:
    return in_one_config(source, source.with_suffix(*SUFFIXES))


def read(source: Source) -> Iterator[Row]:
    for file in find(source):
        try:
            with pq.ParquetFile(file) as parquet:
                is_pushed = pushed_settings(file, parquet)
                rows = list(
                    _read_pushed(source, file, parquet) if is_pushed else read_other(source, file, parquet)
                )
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


def label_column(source: Source) -> str | None:
    """Return the column of classes, if the first readable file has no text."""
    for file in find(source):
        with suppress(pa.ArrowException, OSError), pq.ParquetFile(file) as parquet:
            return label_column_in(parquet, source.options)
    return None


def label_column_in(parquet: pq.ParquetFile, options: CorpusOptions) -> str | None:
    def read_first(names: list[str]) -> pa.Table:
        return parquet.read_row_groups(range(min(parquet.num_row_groups, 1)), columns=names)

    return implied_label_column(parquet.schema_arrow, options, read_first)


def pushed_light_columns(parquet: pq.ParquetFile) -> pa.Table | None:
    """Return the copy of a shard's columns that `push` put in its footer, if it has one."""
    stored = (parquet.metadata.metadata or {}).get(LIGHT_COLUMNS_KEY)
    table = pa.ipc.open_stream(base64.b64decode(stored)).read_all() if stored else None
    return table if table is not None and len(table) == parquet.metadata.num_rows else None


def encode_light_columns(table: pa.Table) -> bytes:
    """Return the value of LIGHT_COLUMNS_KEY. Some readers refuse a footer that is not text."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write_table(table.combine_chunks())
    return base64.b64encode(sink.getvalue())


def write_row_group(parquet: pq.ParquetFile, group: int, shard_name: str, file: Path) -> None:
    """Copy one row group to a file, whose rows are then read with the ids and lines that they had."""
    table = parquet.read_row_group(group, use_threads=False)
    metadata = {_COPY_KEY: json.dumps({"shard": shard_name, "lines_before": lines_before(parquet)[group]})}
    if pushed := (parquet.metadata.metadata or {}).get(PUSHED_KEY):
        metadata[PUSHED_KEY] = pushed
    with pq.ParquetWriter(file, table.schema) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata(metadata)


def lines_before(parquet: pq.ParquetFile) -> list[int]:
    """Return the number of rows before each row group, and last that of all rows."""
    counts = (parquet.metadata.row_group(group).num_rows for group in range(parquet.num_row_groups))
    return list(accumulate(counts, initial=0))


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


def read_other(
    source: Source,
    file: Path,
    parquet: pq.ParquetFile,
    groups: Sequence[int] | None = None,
    is_whole: bool | None = None,
) -> Iterator[Row]:
    """Read a file that `push` did not write, or some of its row groups, by the names of its columns.

    `is_whole` is the answer of `holds_whole_recordings`, where that is known.
    """
    layout = find_layout(file, parquet.schema_arrow, source.options)
    source = source.with_options(layout.options)
    column = layout.audio_column
    is_embedded = embeds_audio(parquet, column)
    audio_type = parquet.schema_arrow.field(column).type
    names = layout.light_names if is_embedded else [column, *layout.light_names]
    if is_embedded and pa.types.is_struct(audio_type) and "path" in audio_type.names:
        names = [*names, f"{column}.path"]
    records = (
        (origin, _with_audio(file, member, utterance) if is_embedded else utterance)
        for origin, member, record in _records(source, file, parquet, names, column, groups)
        for utterance in layout.utterances_in(record)
    )
    if is_embedded and is_whole is None:
        is_whole = holds_whole_recordings(parquet, layout)
    is_timed = not is_embedded or layout.segments_column or is_whole
    rows = read_records(source, file, records, ready_cut=not is_timed)
    if not is_whole or "recording" in layout.columns or groups is not None:  # an index fetches no audio
        return rows
    cells = lru_cache(1)(lambda group: list(cells_of_row_group(parquet, group, column)))
    return with_recordings_by_sound(rows, lambda member: cells(member.group)[member.position])


def holds_whole_recordings(parquet: pq.ParquetFile, layout: ArrowLayout) -> bool:
    """Tell whether rows that hold their audio are to be cut at their times. This reads a few rows' audio."""

    def rows() -> Iterator[tuple[Record, AudioCell]]:
        for group in range(min(parquet.num_row_groups, MEASURED_ROWS)):
            records = parquet.read_row_group(group, columns=layout.light_names).to_pylist()
            yield from zip(records, cells_of_row_group(parquet, group, layout.audio_column), strict=True)

    return layout.has_doubtful_times and layout.holds_whole_recordings(rows())


def embeds_audio(parquet: pq.ParquetFile, audio_column: str) -> bool:
    """Tell whether a column holds audio and not only paths, from its statistics and without reading it."""
    audio_type = parquet.schema_arrow.field(audio_column).type
    if audio_type in STRING_TYPES:
        return False
    if holds_samples(audio_type) or not pa.types.is_struct(audio_type):
        return True
    groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
    chunks = (group.column(number) for group in groups for number in range(group.num_columns))
    bytes_chunks = (chunk for chunk in chunks if chunk.path_in_schema == f"{audio_column}.bytes")
    return not (parquet.num_row_groups and all(map(_is_all_null, bytes_chunks)))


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
    source: Source,
    file: Path,
    parquet: pq.ParquetFile,
    names: list[str],
    audio_column: str,
    groups: Sequence[int] | None = None,
) -> Iterator[tuple[Origin, Member, Record]]:
    """Yield the columns `names` of each row, without reading audio. A row's number stands for its line."""
    copied = json.loads((parquet.metadata.metadata or {}).get(_COPY_KEY, "{}"))
    file_name = copied.get("shard", source.relative(file))
    stem = PurePosixPath(file_name).stem
    first_lines = [copied.get("lines_before", 0) + count + 1 for count in lines_before(parquet)]
    for group in range(parquet.num_row_groups) if groups is None else groups:
        table = parquet.read_row_group(group, columns=names)
        records = arrow_columns.to_records(table, parquet.schema_arrow, [audio_column])
        for position, record in enumerate(records):
            line = first_lines[group] + position
            member = Member(group=group, position=position, name=f"{stem}_{line}", column=audio_column)
            yield Origin(file_name, line), member, record
