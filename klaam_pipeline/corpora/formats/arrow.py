"""The folder that `save_to_disk` writes for a Dataset or a DatasetDict. Its Arrow files are read in place."""

import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path, PurePosixPath

import pyarrow as pa
import pyarrow.compute as pc

from klaam_pipeline.audio.archives import ContainerError, holds_samples, map_arrow_file
from klaam_pipeline.audio.decode import MIN_SOURCE_RATE
from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.corpora.formats import prepared_rows
from klaam_pipeline.corpora.parsing import arrow_columns
from klaam_pipeline.corpora.parsing.columns import Record, read_records, require_columns
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.corpora.splits import canonical_split
from klaam_pipeline.errors import InputError
from klaam_pipeline.segment import AudioRef, Member, Origin, Reason, Rejection, Row, Segment

logger = logging.getLogger(__name__)

STATE_NAME = "state.json"
SPLITS_NAME = "dataset_dict.json"
WORKING_DIR_KEY = "klaam_working_dir"  # in a state.json of ours: where relative audio paths start
UNHEARD_KEY = "klaam_unheard"  # there too: the rows of a prepared split that had no usable audio

_STRING_TYPES = (pa.string(), pa.large_string())
_BINARY_TYPES = (pa.binary(), pa.large_binary())
_PREPARED_FIELDS = ("id", "text", "recording", "speaker")
_JSON_ERRORS = (OSError, ValueError, KeyError, TypeError)


@dataclass(frozen=True, kw_only=True)
class _Shard:
    """One Arrow file of a saved dataset."""

    file: Path
    table: pa.Table  # memory-mapped
    columns: dict[str, str]  # the column of each field: audio, text, start and so on
    name_prefix: str  # for audio that has no file name; no other dataset's is the same
    working_dir: str | None

    @cached_property
    def is_embedded(self) -> list[bool]:
        """Whether each row holds its audio, and not only a path to it."""
        if self.content is None:
            return [False] * len(self.table)
        return self.content.is_valid().to_pylist()

    @cached_property
    def content(self) -> pa.ChunkedArray | None:
        if self.audio.type in _BINARY_TYPES:
            return self.audio
        return self.audio_field("array" if holds_samples(self.audio.type) else "bytes")

    @cached_property
    def paths(self) -> list[str | None]:
        paths = self.audio if self.audio.type in _STRING_TYPES else self.audio_field("path")
        if paths is None or paths.type not in _STRING_TYPES:
            return [None] * len(self.table)
        return paths.to_pylist()

    @property
    def audio(self) -> pa.ChunkedArray:
        return self.table[self.columns["audio"]]

    def audio_field(self, name: str) -> pa.ChunkedArray | None:
        if pa.types.is_struct(self.audio.type) and name in self.audio.type.names:
            return pc.struct_field(self.audio, name)
        return None


def find(source: Source) -> list[Path]:
    """Find a saved dataset only in the source's top folder: one further down is a copy of a corpus."""
    if (source.path / SPLITS_NAME).is_file():
        return [source.path / SPLITS_NAME]
    if (source.path / STATE_NAME).is_file() and any(source.path.glob("*.arrow")):
        return [source.path / STATE_NAME]
    return []


def read(source: Source) -> Iterator[Row]:
    shards = []
    for folder in _split_folders(source):
        for shard in _open_shards(source, folder):
            if isinstance(shard, Rejection):
                yield shard
            else:
                shards.append(shard)
    holds_whole_recordings = _repeats_a_recording(shards)
    rows = (row for shard in shards for row in _read_shard(source, shard, holds_whole_recordings))
    yield from prepared_rows.number_repeats(rows)


def splits_to_read(names: Sequence[str], where: object) -> list[str]:
    """Return the keys of a DatasetDict that stand for train, dev or test, or else its only key."""
    if len(names) <= 1:
        return list(names)
    known = [name for name in names if canonical_split(name)]
    unknown = ", ".join(name for name in names if name not in known)
    if not known:
        raise InputError(f"{where}: has no train, dev or test split, only {unknown}; give one split of it")
    if unknown:
        logger.warning("%s: skipping the splits that are not train, dev or test: %s", where, unknown)
    return known


def require_audio_and_text(where: Path, schema: pa.Schema, options: CorpusOptions) -> dict[str, str]:
    """Return the column of each field, and refuse a dataset that has no readable audio or no text."""
    columns = require_columns(where, tuple(schema.names), options, "audio", "text")
    audio_type = schema.field(columns["audio"]).type
    if not _is_audio_type(audio_type):
        raise InputError(
            f"{where}: its {columns['audio']} column holds {audio_type}; give an Audio feature, paths, or "
            '{"array", "sampling_rate"}, or name another column with --audio_column'
        )
    return columns


def _is_audio_type(data_type: pa.DataType) -> bool:
    if not pa.types.is_struct(data_type):
        return data_type in _STRING_TYPES + _BINARY_TYPES
    if "array" in data_type.names:
        return holds_samples(data_type)
    if "bytes" in data_type.names:
        return data_type.field("bytes").type in (*_BINARY_TYPES, pa.null())
    return "path" in data_type.names


def _split_folders(source: Source) -> list[Path]:
    file = source.path / SPLITS_NAME
    if not file.is_file():
        return [source.path]
    try:
        names = [str(name) for name in json.loads(file.read_bytes())["splits"]]
    except _JSON_ERRORS as error:
        raise InputError(f"{file}: is damaged; save the dataset again") from error
    return [source.path / name for name in splits_to_read(names, source.path)]


def _open_shards(source: Source, folder: Path) -> Iterator[_Shard | Rejection]:
    """Open the files that state.json lists. `map` and `filter` leave other Arrow files beside them."""
    try:
        state = json.loads((folder / STATE_NAME).read_bytes())
        files = [folder / entry["filename"] for entry in state["_data_files"]]
        fingerprint = str(state["_fingerprint"])
    except _JSON_ERRORS as error:
        raise InputError(f"{folder / STATE_NAME}: is missing or damaged; save the dataset again") from error
    for number, file in enumerate(files):
        try:
            table = map_arrow_file(file, validate=True)
        except ContainerError as error:
            message = f"cannot be read ({error}); save the dataset again"
            yield Origin(source.relative(file)).reject("", Reason.MALFORMED, message)
            continue
        yield _Shard(
            file=file,
            table=table,
            columns=require_audio_and_text(folder, table.schema, source.options),
            name_prefix=f"{fingerprint[:8]}_{number}",
            working_dir=state.get(WORKING_DIR_KEY),
        )
        if number == 0:
            origin = Origin(source.relative(file))
            yield from prepared_rows.reject_unheard(origin, state.get(UNHEARD_KEY, ()), source.split_of(file))


def _repeats_a_recording(shards: Sequence[_Shard]) -> bool:
    """Tell whether rows with different starts hold the same audio file.

    `save_to_disk` copies the file that an Audio feature names into each row. If that is a long recording,
    the rows' times still say where to cut it.
    """
    first_rows: dict[tuple[str, int], tuple[object, pa.ChunkedArray, int]] = {}
    for shard in shards:
        content = shard.content
        if "start" not in shard.columns or content is None or content.type not in _BINARY_TYPES:
            continue
        starts = shard.table[shard.columns["start"]].to_pylist()
        sizes = pc.binary_length(content).to_pylist()
        for row, (path, size, start) in enumerate(zip(shard.paths, sizes, starts, strict=True)):
            if path and size:
                first_start, first_content, first_row = first_rows.setdefault(
                    (path, size), (start, content, row)
                )
                if start != first_start and content[row] == first_content[first_row]:
                    return True
    return False


def _read_shard(source: Source, shard: _Shard, holds_whole_recordings: bool) -> Iterator[Row]:
    locate = cache(partial(_locate, source, shard))
    is_prepared = source.options.start_column is None and prepared_rows.are_prepared(
        shard.table.column_names, audio_is_embedded=any(shard.is_embedded)
    )
    records = list(_records(source, shard, is_prepared))
    if is_prepared:
        rows = read_records(source, shard.file, records, locate, ready_cut=True)
        yield from _restore_prepared(source, shard, rows)
        return
    embedded = [record for record, flag in zip(records, shard.is_embedded, strict=True) if flag]
    by_path = [record for record, flag in zip(records, shard.is_embedded, strict=True) if not flag]
    yield from read_records(source, shard.file, embedded, ready_cut=not holds_whole_recordings)
    yield from read_records(source, shard.file, by_path, locate)


def _records(source: Source, shard: _Shard, is_prepared: bool) -> Iterator[tuple[Origin, Record] | Rejection]:
    """Yield each row without reading its audio. A row's number, from 1, stands for its line."""
    audio_column = shard.columns["audio"]
    schema = shard.table.schema
    if is_prepared:  # its other columns are metadata, whatever they are called
        wanted = [name for field, name in shard.columns.items() if field in _PREPARED_FIELDS]
    else:
        wanted = [*shard.columns.values(), *arrow_columns.scalar_names(schema)]
    # The dataset's own division into splits wins over a column of splits.
    skipped = [audio_column, shard.columns.get("split", "")]
    table = shard.table.select([name for name in schema.names if name in wanted and name not in skipped])
    records = arrow_columns.to_records(table, schema, schema.names if is_prepared else skipped)
    rates = shard.audio_field("sampling_rate") if holds_samples(shard.audio.type) else None
    file_name = source.relative(shard.file)
    for row, record in enumerate(records):
        origin = Origin(file_name, row + 1)
        if not shard.is_embedded[row]:
            yield origin, record | {audio_column: shard.paths[row]}
        elif rates is not None and not (rates[row].as_py() or 0) >= MIN_SOURCE_RATE:
            message = f"its sampling_rate is {rates[row].as_py()}; give the rate of its array in Hz"
            yield origin.reject(str(record.get(shard.columns.get("id", ""), "")), Reason.MALFORMED, message)
        else:
            yield origin, record | {audio_column: _embedded_audio(shard, row)}


def _embedded_audio(shard: _Shard, row: int) -> AudioRef:
    path = (shard.paths[row] or "").replace("\\", "/")
    name = PurePosixPath(path).name or f"{shard.name_prefix}_{row + 1}.audio"
    # Any row can be read alone, so each is a group.
    return AudioRef(shard.file, Member(group=row, position=row, name=name, column=shard.columns["audio"]))


def _locate(source: Source, shard: _Shard, path: str) -> AudioRef:
    if shard.working_dir is not None:
        path = str(Path(shard.working_dir, path))
    return source.audio.at(path, shard.file)


def _restore_prepared(source: Source, shard: _Shard, rows: Iterator[Row]) -> Iterator[Row]:
    schema = shard.table.schema
    names = arrow_columns.scalar_names(schema)
    if "references" in schema.names and "references" not in names:
        names.append("references")
    records = arrow_columns.to_records(shard.table.select(names), schema)
    for row in rows:
        if isinstance(row, Segment):
            record = records[row.origin.line - 1]
            stored_text = record.get(shard.columns.get("text", ""))
            text = row.text
            # A prepared transcript is in its native script, even if that looks like Buckwalter.
            if source.options.script == "auto" and isinstance(stored_text, str):
                text = stored_text.strip()
            for field in ("audio", *_PREPARED_FIELDS):
                record.pop(shard.columns.get(field, ""), None)
            row = prepared_rows.restore(row, record, text)
        yield row
