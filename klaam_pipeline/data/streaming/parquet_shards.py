"""The light columns of Parquet shards, and the audio of one row group."""

import io
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from klaam_pipeline import audio
from klaam_pipeline.audio.archives import cells_of_row_group
from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.corpora.formats import parquet
from klaam_pipeline.corpora.parsing import arrow_columns
from klaam_pipeline.corpora.parsing.arrow_layout import ArrowLayout, find_layout
from klaam_pipeline.corpora.parsing.columns import stated_seconds
from klaam_pipeline.corpora.registry import check_rows
from klaam_pipeline.corpora.shard_files import (
    REQUEST_BYTES,
    DamagedShardError,
    Shard,
    ShardFile,
    count_row_groups,
    open_parquet,
)
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.data.streaming.index import (
    ADDRESS_TYPE,
    LIGHT_SCHEMA,
    BlockFacts,
    Facts,
    Index,
    Placed,
    content_key,
    light_table,
    load_index,
    load_indexes,
    options_key,
)
from klaam_pipeline.data.streaming.shards import ShardSet
from klaam_pipeline.errors import InputError
from klaam_pipeline.prepare.max_hours import fetch_hours, order_row_groups
from klaam_pipeline.segment import CLIP_COLUMNS, Origin, Reason, Rejection
from klaam_pipeline.storage.cache import compute_once

_PARSING = threading.Lock()  # Python parses one shard at a time anyway, and so only one's rows are in memory
_MEASURED_GROUPS = 4  # of a sample without lengths; the hours of the others follow from their size
_SPARE_GROUPS = 1.25  # times as many as that estimate asks for; a better one trims them


class ParquetIndexer:
    """Reads the light columns of one corpus's shards, and keeps them in `folder` with the footers."""

    def __init__(self, shards: ShardSet, options: CorpusOptions, folder: Path) -> None:
        self._shards = shards
        self._options = options
        self._folder = folder
        self._probing = threading.Lock()
        self._is_whole: bool | None = None

    def load(self) -> list[Index]:
        """Return an index for each shard, or under `max_hours` for each row group of the sample, in order."""
        shards = {shard.name: shard for shard in self._shards.shards}
        if not self._options.max_hours:
            builders = {
                self._key(shard, None): partial(self._build, shard, None) for shard in shards.values()
            }
            return load_indexes(self._folder, builders)
        sizes = {name: shard.size for name, shard in shards.items()}
        order = order_row_groups(sizes, lambda name: count_row_groups(shards[name], self._folder))
        measured: dict[int, tuple[float, int]] = {}  # seconds and bytes, by the place in the sample

        def fetch(numbered: tuple[int, tuple[str, int]]) -> tuple[Index, float]:
            number, (name, group) = numbered
            shard = shards[name]
            index = load_index(self._folder, self._key(shard, group), partial(self._build, shard, group))
            if index.facts.has_lengths:
                return index, pc.sum(index.table["seconds"]).as_py() or 0.0
            size = sum(block.size for block in index.facts.blocks)
            if number < _MEASURED_GROUPS or not measured:
                measured[number] = self._measure(shard, group, index.facts.audio_column), size
                return index, measured[number][0] / _SPARE_GROUPS
            seconds, measured_size = np.sum(list(measured.values()), axis=0)
            return index, size * seconds / max(measured_size, 1) / _SPARE_GROUPS

        return fetch_hours(enumerate(order), fetch, self._options.max_hours, "Reading a sample's text")

    def _key(self, shard: Shard, group: int | None) -> str:
        place = [shard.corpus, shard.name, shard.version, group]
        return content_key(options_key(self._options), place, sorted(self._shards.splits))

    def _measure(self, shard: Shard, group: int, audio_column: str) -> float:
        def write(draft: Path) -> None:
            files = read_row_group(shard, self._folder, group, audio_column)
            draft.write_text(str(sum(audio.count_seconds(io.BytesIO(content)) for content in files)))

        file = self._folder / f"{self._key(shard, group)}.seconds"
        compute_once(file, write)
        return float(file.read_text())

    def _build(self, shard: Shard, group: int | None) -> tuple[pa.Table, Facts]:
        try:
            with open_parquet(shard, self._folder) as (opened, remote):
                groups = range(opened.num_row_groups) if group is None else [group]
                return self._read_light_columns(shard, opened, remote, groups)
        except DamagedShardError as error:
            rejection = Origin(shard.name).reject("", Reason.MALFORMED, str(error))
            return LIGHT_SCHEMA.empty_table(), Facts(blocks=[], rejections=[rejection])

    def _read_light_columns(
        self, shard: Shard, opened: pq.ParquetFile, remote: ShardFile, groups: Sequence[int]
    ) -> tuple[pa.Table, Facts]:
        layout = find_layout(Path(str(shard)), opened.schema_arrow, self._options)
        if not parquet.embeds_audio(opened, layout.audio_column):
            raise InputError(f"{shard}: names audio files, and does not hold them; leave out streaming")
        is_pushed = bool(parquet.pushed_settings(Path(str(shard)), opened))
        stored = parquet.pushed_light_columns(opened) if is_pushed else None
        if stored is None:
            remote.hold(_light_ranges(opened, layout, groups))
        rejections: list[Rejection] = []
        if is_pushed:
            table = _pushed_table(opened, stored, groups, self._options)
        else:
            is_whole = layout.has_doubtful_times and self._holds_whole_recordings()
            with _PARSING:
                table, rejections = self._other_table(shard, opened, groups, is_whole)
        rows_by_group = Counter(table["audio"].combine_chunks().field("block").to_pylist())
        blocks = [
            BlockFacts(
                shard=shard.name,
                size=_audio_bytes(opened, group, layout.audio_column),
                rows=rows_by_group[group],
                group=group,
            )
            for group in sorted(rows_by_group)
        ]
        facts = Facts(
            blocks=blocks,
            rejections=rejections,
            audio_column=layout.audio_column,
            has_lengths=not table["seconds"].null_count,
            is_pushed=is_pushed,
        )
        return table, facts

    def _holds_whole_recordings(self) -> bool:
        """Ask the first sound shard for all, since that fetches audio."""
        with self._probing:
            for shard in self._shards.shards:
                if self._is_whole is not None:
                    break
                with suppress(DamagedShardError), open_parquet(shard, self._folder, 2**20) as (opened, _):
                    layout = find_layout(Path(str(shard)), opened.schema_arrow, self._options)
                    self._is_whole = parquet.holds_whole_recordings(opened, layout)
            return bool(self._is_whole)

    def _other_table(
        self, shard: Shard, opened: pq.ParquetFile, groups: Sequence[int], is_whole: bool
    ) -> tuple[pa.Table, list[Rejection]]:
        """Read the rows as `prepare` does, with their lengths if a column gives them."""
        shards = self._shards
        file = shards.root / shard.name
        source = Source(shards.root, self._options, {file: min(shards.splits)})
        placed: list[Placed] = []
        rejections = []
        for row in check_rows(source, parquet.read_other(source, file, opened, groups, is_whole)):
            if isinstance(row, Rejection):
                rejections.append(row)
            elif row.audio.member and row.split in shards.splits:
                placed.append((row, row.audio.member.group, stated_seconds(row, self._options)))
        if any(seconds for _, _, seconds in placed):
            message = "has no duration, which streaming plans by; fill it in"
            rejections += [row.reject(Reason.BAD_TIMES, message) for row, _, seconds in placed if not seconds]
            placed = [item for item in placed if item[2]]
        return light_table(placed, Path(shard.corpus).name, self._options), rejections


def read_row_group(shard: Shard, footers: Path | None, group: int, audio_column: str) -> Iterator[bytes]:
    """Yield each row's audio file. Damage ends them early."""
    with suppress(DamagedShardError), open_parquet(shard, footers, REQUEST_BYTES) as (opened, _):
        yield from (cell.as_file() for cell in cells_of_row_group(opened, group, audio_column))


def _chunks(opened: pq.ParquetFile, group: int, columns: Sequence[str]) -> list[pq.ColumnChunkMetaData]:
    """Return the chunks of these columns, and of all that is nested in them."""
    row_group = opened.metadata.row_group(group)
    prefixes = tuple(f"{name}." for name in columns)
    chunks = map(row_group.column, range(row_group.num_columns))
    return [chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(prefixes)]


def _audio_bytes(opened: pq.ParquetFile, group: int, column: str) -> int:
    """Return about what a row group's audio takes in the cache, where samples are 32-bit floats."""
    chunks = [chunk for chunk in _chunks(opened, group, [column]) if chunk.path_in_schema != f"{column}.path"]
    return sum(
        chunk.total_uncompressed_size if chunk.physical_type == "BYTE_ARRAY" else 4 * chunk.num_values
        for chunk in chunks
    )


def _light_ranges(
    opened: pq.ParquetFile, layout: ArrowLayout, groups: Sequence[int]
) -> Iterator[tuple[int, int]]:
    for group in groups:
        for chunk in _chunks(opened, group, [*layout.light_names, f"{layout.audio_column}.path"]):
            start = chunk.dictionary_page_offset or chunk.data_page_offset
            yield start, start + chunk.total_compressed_size


def _pushed_table(
    opened: pq.ParquetFile, stored: pa.Table | None, groups: Sequence[int], options: CorpusOptions
) -> pa.Table:
    """Take the columns as they are: `prepare` has checked these rows. `stored` is the footer's copy."""
    kept = options.keep_columns
    names = [
        name
        for name in arrow_columns.scalar_names(opened.schema_arrow)
        if kept is None or name in (*CLIP_COLUMNS, *kept, options.label_column)
    ]
    edges = np.array(parquet.lines_before(opened))
    group_of_row = np.repeat(np.arange(opened.num_row_groups), np.diff(edges))
    rows = np.flatnonzero(np.isin(group_of_row, groups))
    if stored is None:
        table = opened.read_row_groups(groups, names, use_threads=False)
    else:
        table = stored.select(names).take(rows)
    fields = {
        "block": group_of_row[rows],
        "position": rows - edges[group_of_row[rows]],
        "line": rows + 1,
        "is_span": np.zeros(len(table), bool),
    }
    arrays = [
        pa.array(fields[field.name], field.type) if field.name in fields else pa.nulls(len(table), field.type)
        for field in ADDRESS_TYPE
    ]
    return table.append_column("audio", pa.StructArray.from_arrays(arrays, fields=list(ADDRESS_TYPE)))
