"""The folder that `save_to_disk` writes for a Dataset or a DatasetDict. Its Arrow files are read in place."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path, PurePosixPath

import pyarrow as pa
import pyarrow.compute as pc

from klaam_pipeline.audio.archives import (
    ContainerError,
    audio_columns,
    cell_at,
    holds_samples,
    is_sample_list,
    map_arrow_file,
)
from klaam_pipeline.audio.decode import MIN_SOURCE_RATE
from klaam_pipeline.corpora.formats import prepared_rows
from klaam_pipeline.corpora.parsing import arrow_columns
from klaam_pipeline.corpora.parsing.arrow_layout import (
    BINARY_TYPES,
    STRING_TYPES,
    ArrowLayout,
    find_layout,
    implied_label_column,
)
from klaam_pipeline.corpora.parsing.columns import Record, read_records
from klaam_pipeline.corpora.parsing.cut_audio import with_recordings_by_sound
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.corpora.splits import canonical_split
from klaam_pipeline.errors import InputError
from klaam_pipeline.segment import AudioRef, Member, Origin, Reason, Rejection, Row, Segment

logger = logging.getLogger(__name__)

STATE_NAME = "state.json"
SPLITS_NAME = "dataset_dict.json"
WORKING_DIR_KEY = "klaam_working_dir"  # in a state.json of ours: where relative audio paths start
UNHEARD_KEY = "klaam_unheard"  # there too: the rows of a prepared split that had no usable audio

_PREPARED_FIELDS = ("id", "text", "recording", "speaker")
_JSON_ERRORS = (OSError, ValueError, KeyError, TypeError)


@dataclass(frozen=True, kw_only=True)
class _Shard:
    """One Arrow file of a saved dataset."""

    file: Path
    table: pa.Table  # memory-mapped
    layout: ArrowLayout
    name_prefix: str  # for audio that has no file name; no other dataset's is the same
    working_dir: str | None

    @property
    def columns(self) -> dict[str, str]:
        return self.layout.columns

    @cached_property
    def is_embedded(self) -> list[bool]:
        """Whether each row holds its audio, and not only a path to it."""
        if self.content is None:
            return [False] * len(self.table)
        return self.content.is_valid().to_pylist()

    @cached_property
    def content(self) -> pa.ChunkedArray | None:
        if self.audio.type in BINARY_TYPES or is_sample_list(self.audio.type):
            return self.audio
        return self.audio_field("array" if holds_samples(self.audio.type) else "bytes")

    @cached_property
    def paths(self) -> list[str | None]:
        paths = self.audio if self.audio.type in STRING_TYPES else self.audio_field("path")
        if paths is None or paths.type not in STRING_TYPES:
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
    rows = (row for shard in shards for row in _read_shard(source, shard))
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


def label_column(source: Source) -> str | None:
    """Return the column of classes, if the dataset has no text."""
    with suppress(ContainerError):
        for file in sorted(_split_folders(source)[0].glob("data*.arrow"))[:1]:
            table = map_arrow_file(file)
            return implied_label_column(table.schema, source.options, table.slice(0, 100).select)
    return None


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
            layout=find_layout(folder, table.schema, source.options),
            name_prefix=f"{fingerprint[:8]}_{number}",
            working_dir=state.get(WORKING_DIR_KEY),
        )
        if number == 0:
            origin = Origin(source.relative(file))
            yield from prepared_rows.reject_unheard(origin, state.get(UNHEARD_KEY, ()), source.split_of(file))


def _read_shard(source: Source, shard: _Shard) -> Iterator[Row]:
    source = source.with_options(shard.layout.options)
    locate = cache(partial(_locate, source, shard))
    is_prepared = source.options.start_column is None and prepared_rows.are_prepared(
        shard.table.column_names, audio_is_embedded=any(shard.is_embedded)
    )
    records = list(_records(source, shard, is_prepared))
    if is_prepared:
        rows = read_records(source, shard.file, (item for _, item in records), locate, ready_cut=True)
        yield from _restore_prepared(source, shard, rows)
        return
    embedded = [item for row, item in records if shard.is_embedded[row]]
    by_path = [item for row, item in records if not shard.is_embedded[row]]
    is_whole = _holds_whole_recordings(shard)
    rows = read_records(
        source, shard.file, embedded, ready_cut=not (is_whole or shard.layout.segments_column)
    )
    if is_whole and "recording" not in shard.columns:
        columns = audio_columns(shard.table.schema, shard.layout.audio_column)
        rows = with_recordings_by_sound(rows, lambda member: cell_at(shard.table, member.position, columns))
    yield from rows
    yield from read_records(source, shard.file, by_path, locate)


def _holds_whole_recordings(shard: _Shard) -> bool:
    """`save_to_disk` copies the file that an Audio feature names into each row, however long it is."""
    if not (shard.layout.has_doubtful_times and any(shard.is_embedded)):
        return False
    columns = audio_columns(shard.table.schema, shard.layout.audio_column)
    light = shard.table.select(shard.layout.light_names)
    rows = (row for row, is_embedded in enumerate(shard.is_embedded) if is_embedded)
    return shard.layout.holds_whole_recordings(
        (light.slice(row, 1).to_pylist()[0], cell_at(shard.table, row, columns)) for row in rows
    )


def _records(
    source: Source, shard: _Shard, is_prepared: bool
) -> Iterator[tuple[int, tuple[Origin, Record] | Rejection]]:
    """Yield each utterance with its row, without reading audio. A row's number, from 1, is its line."""
    audio_column = shard.columns["audio"]
    schema = shard.table.schema
    wanted = shard.layout.light_names
    if is_prepared:  # its other columns are metadata, whatever they are called
        wanted = [name for field, name in shard.columns.items() if field in _PREPARED_FIELDS]
    # The dataset's own division into splits wins over a column of splits.
    skipped = [audio_column, shard.columns.get("split", "")]
    table = shard.table.select([name for name in schema.names if name in wanted and name not in skipped])
    records = arrow_columns.to_records(table, schema, schema.names if is_prepared else skipped)
    rates = shard.audio_field("sampling_rate") if holds_samples(shard.audio.type) else None
    file_name = source.relative(shard.file)
    for row, record in enumerate(records):
        origin = Origin(file_name, row + 1)
        if shard.is_embedded[row] and rates is not None and not (rates[row].as_py() or 0) >= MIN_SOURCE_RATE:
            message = f"its sampling_rate is {rates[row].as_py()}; give the rate of its array in Hz"
            id = str(record.get(shard.columns.get("id", ""), ""))
            yield row, origin.reject(id, Reason.MALFORMED, message)
            continue
        audio = _embedded_audio(shard, row) if shard.is_embedded[row] else shard.paths[row]
        for utterance in [record] if is_prepared else shard.layout.utterances_in(record):
            yield row, (origin, utterance | {audio_column: audio})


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
