"""A Parquet shard's light columns, and the audio of one of its row groups."""

import math
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from klaam_pipeline.audio.archives import encoded_audio
from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.corpora.formats import parquet
from klaam_pipeline.corpora.parsing import arrow_columns
from klaam_pipeline.corpora.parsing.columns import match_columns, require_columns, units_per_second
from klaam_pipeline.corpora.parsing.timestamps import parse_seconds
from klaam_pipeline.corpora.registry import check_rows
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.data.streaming.index import (
    ADDRESS_TYPE,
    LIGHT_SCHEMA,
    BlockFacts,
    Facts,
    Placed,
    light_table,
)
from klaam_pipeline.data.streaming.shards import REQUEST_BYTES, Shard, ShardFile, ShardSet
from klaam_pipeline.errors import InputError
from klaam_pipeline.segment import CLIP_COLUMNS, Origin, Reason, Rejection, RowError, Segment
from klaam_pipeline.storage.atomic import atomic_write

FOOTER_SUFFIX = ".footer"
_PARSING = threading.Lock()  # Python parses one shard at a time anyway, and so only one's rows are in memory


def index_shard(shard: Shard, shards: ShardSet, options: CorpusOptions, file: Path) -> tuple[pa.Table, Facts]:
    """Return a shard's light columns, and keep its footer beside `file`."""
    remote = ShardFile(shard)
    try:
        with remote.raising_failures(), pq.ParquetFile(remote, pre_buffer=False) as opened:
            audio_column = _audio_column(shard, opened, options)
            remote.hold(_light_ranges(opened, audio_column))
            with atomic_write(file.with_suffix(FOOTER_SUFFIX)) as draft:
                opened.metadata.write_metadata_file(str(draft))
            with _PARSING:
                return _read_light_columns(shard, shards, opened, audio_column, options)
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, OSError) and error.errno:  # of our disk, and not of the shard
            raise
        message = f"cannot be read ({str(error).splitlines()[0]}); download it again"
        rejection = Origin(shard.name).reject("", Reason.MALFORMED, message)
        return LIGHT_SCHEMA.empty_table(), Facts(blocks=[], rejections=[rejection])


def read_row_group(shard: Shard, footer: Path | None, group: int, audio_column: str) -> Iterator[bytes]:
    """Yield each row's audio file. Damage ends them early."""
    remote = ShardFile(shard)
    metadata = None
    with suppress(OSError, pa.ArrowException):  # it is fetched again
        metadata = footer and pq.read_metadata(footer)
    with (
        remote.raising_failures(),
        suppress(pa.ArrowException, OSError),
        pq.ParquetFile(remote, metadata=metadata, buffer_size=REQUEST_BYTES, pre_buffer=False) as opened,
    ):
        is_struct = pa.types.is_struct(opened.schema_arrow.field(audio_column).type)
        column = f"{audio_column}.bytes" if is_struct else audio_column
        for batch in opened.iter_batches(
            batch_size=32, row_groups=[group], columns=[column], use_threads=False
        ):
            yield from map(encoded_audio, batch.column(0))


def _audio_column(shard: Shard, opened: pq.ParquetFile, options: CorpusOptions) -> str:
    schema = opened.schema_arrow
    column = require_columns(Path(str(shard)), tuple(schema.names), options, "audio", "text")["audio"]
    if not parquet.embeds_audio(opened, column):
        raise InputError(f"{shard}: names audio files, and does not hold them; leave out streaming")
    return column


def _chunks(opened: pq.ParquetFile, group: int) -> list[pq.ColumnChunkMetaData]:
    row_group = opened.metadata.row_group(group)
    return [row_group.column(number) for number in range(row_group.num_columns)]


def _light_ranges(opened: pq.ParquetFile, audio_column: str) -> Iterator[tuple[int, int]]:
    names = {*arrow_columns.scalar_names(opened.schema_arrow), f"{audio_column}.path"}
    for group in range(opened.num_row_groups):
        for chunk in _chunks(opened, group):
            if chunk.path_in_schema in names:
                start = chunk.dictionary_page_offset or chunk.data_page_offset
                yield start, start + chunk.total_compressed_size


def _read_light_columns(
    shard: Shard, shards: ShardSet, opened: pq.ParquetFile, audio_column: str, options: CorpusOptions
) -> tuple[pa.Table, Facts]:
    is_pushed = bool(parquet.pushed_settings(Path(str(shard)), opened))
    rejections: list[Rejection] = []
    if is_pushed:
        table = _pushed_table(opened, options)
    else:
        table, rejections = _other_table(shard, shards, opened, options)
    rows_by_group = Counter(table["audio"].combine_chunks().field("block").to_pylist())
    blocks = [
        BlockFacts(
            shard=shard.name,
            size=sum(
                chunk.total_uncompressed_size
                for chunk in _chunks(opened, group)
                if chunk.path_in_schema in (audio_column, f"{audio_column}.bytes")
            ),
            rows=rows_by_group[group],
            group=group,
        )
        for group in sorted(rows_by_group)
    ]
    facts = Facts(
        blocks=blocks,
        rejections=rejections,
        audio_column=audio_column,
        has_lengths=not table["seconds"].null_count,
        is_pushed=is_pushed,
    )
    return table, facts


def _pushed_table(opened: pq.ParquetFile, options: CorpusOptions) -> pa.Table:
    """Take the columns as they are: `prepare` has checked these rows."""
    kept = options.keep_columns
    names = [
        name
        for name in arrow_columns.scalar_names(opened.schema_arrow)
        if kept is None or name in (*CLIP_COLUMNS, *kept, options.label_column)
    ]
    table = opened.read(names, use_threads=False)
    counts = [opened.metadata.row_group(group).num_rows for group in range(opened.num_row_groups)]
    groups = np.repeat(np.arange(len(counts)), counts)
    rows = np.arange(len(table))
    fields = {
        "block": groups,
        "position": rows - np.cumsum([0, *counts])[groups],
        "line": rows + 1,
        "is_span": np.zeros(len(table), bool),
    }
    arrays = [
        pa.array(fields[field.name], field.type) if field.name in fields else pa.nulls(len(table), field.type)
        for field in ADDRESS_TYPE
    ]
    return table.append_column("audio", pa.StructArray.from_arrays(arrays, fields=list(ADDRESS_TYPE)))


def _other_table(
    shard: Shard, shards: ShardSet, opened: pq.ParquetFile, options: CorpusOptions
) -> tuple[pa.Table, list[Rejection]]:
    """Read the rows as `prepare` does, with their lengths if a column gives them."""
    file = shards.root / shard.name
    source = Source(shards.root, options, {file: min(shards.splits)})
    names = tuple(opened.schema_arrow.names)
    length_column = match_columns(names, options).get("duration", "seconds")
    placed: list[Placed] = []
    rejections = []
    for row in check_rows(source, parquet.read_other(source, file, opened)):
        if isinstance(row, Rejection):
            rejections.append(row)
        elif row.audio.member and row.split in shards.splits:
            placed.append((row, row.audio.member.group, _stated_seconds(row, length_column)))
    if any(seconds for _, _, seconds in placed):
        message = f"has no {length_column}, which streaming plans by; fill it in"
        rejections += [row.reject(Reason.BAD_TIMES, message) for row, _, seconds in placed if not seconds]
        placed = [item for item in placed if item[2]]
    return light_table(placed, Path(shard.corpus).name, options), rejections


def _stated_seconds(segment: Segment, column: str) -> float | None:
    if segment.end is not None:
        return segment.end - segment.start
    try:
        seconds = parse_seconds(segment.metadata.get(column)) / units_per_second(column)
    except RowError:
        return None
    return seconds if 0 < seconds < math.inf else None
