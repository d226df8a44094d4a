"""Find where the rows of a Parquet or Arrow dataset keep their audio, their text and their times."""

import io
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import pyarrow as pa

from klaam_pipeline import audio
from klaam_pipeline.audio.archives import (
    RATE_COLUMNS,
    AudioCell,
    audio_columns,
    holds_samples,
    is_sample_list,
)
from klaam_pipeline.config.options import USUAL_LABEL_COLUMNS, CorpusOptions
from klaam_pipeline.corpora.parsing import arrow_columns
from klaam_pipeline.corpora.parsing.columns import (
    Record,
    column_key,
    holds_transcripts,
    match_columns,
    require_columns,
    span_of,
)
from klaam_pipeline.corpora.parsing.cut_audio import Measured, are_whole_recordings
from klaam_pipeline.errors import InputError
from klaam_pipeline.storage.fingerprints import checksum_bytes
from klaam_pipeline.text.buckwalter import has_arabic_letters

STRING_TYPES = (pa.string(), pa.large_string())
BINARY_TYPES = (pa.binary(), pa.large_binary())
_SEGMENT_COLUMNS = ("segments", "utterances", "supervisions")
_FIELDS_OF_A_SPAN = ("id", "text", "start", "end", "duration", "words")


@dataclass(frozen=True, kw_only=True)
class ArrowLayout:
    """The columns of one dataset."""

    options: CorpusOptions  # they name the audio column
    columns: dict[str, str]  # of each field: audio, text, start and so on
    light_names: list[str]  # the columns to read, none of which holds audio
    nested: dict[str, tuple[str, str]]  # the struct and the field behind each further name
    segments_column: str | None  # a list of the utterances in the row's recording

    @property
    def audio_column(self) -> str:
        return self.columns["audio"]

    @property
    def has_doubtful_times(self) -> bool:
        """Whether only the audio can tell if it is to be cut at its row's times."""
        return "start" in self.columns and not (self.segments_column or self.options.start_column)

    def utterances_in(self, row: Record) -> Iterator[dict[str, Any]]:
        """Yield a row as flat records: one for each of its segments, or else one for itself."""
        structs = {struct for struct, _ in self.nested.values()}
        record = {name: value for name, value in row.items() if name not in (*structs, self.segments_column)}
        record |= {name: (row[struct] or {}).get(field) for name, (struct, field) in self.nested.items()}
        segments = _as_list(row[self.segments_column]) if self.segments_column else []
        if not segments:
            yield record
            return
        shared = self._shared_by_segments(record)
        for segment in segments:
            own_id = match_columns(tuple(segment), self.options).get(
                "id"
            )  # it often counts from 0 in each row
            yield shared | {name: value for name, value in segment.items() if name != own_id}

    def holds_whole_recordings(self, rows: Iterable[tuple[Record, AudioCell]]) -> bool:
        """Tell from a dataset's first rows whether each repeats the recording that its utterance is in."""

        def measured() -> Iterator[Measured]:
            for row, cell in rows:
                span = span_of(next(self.utterances_in(row)), self.options)
                if span and (content := cell.as_file()):
                    seconds = audio.count_seconds(io.BytesIO(content), enough=span[1] + 2)
                    yield Measured(*span, seconds, checksum_bytes(content))

        return are_whole_recordings(measured())

    def _shared_by_segments(self, record: dict[str, Any]) -> dict[str, Any]:
        """Return the cells of a recording that hold for each of its segments. Its id names the recording."""
        columns = match_columns(tuple(record), self.options)
        own = {columns.get(field) for field in _FIELDS_OF_A_SPAN}
        shared = {
            name: value for name, value in record.items() if not (name in own or holds_transcripts(name))
        }
        name = record.get(columns.get("id", "audio_id"))
        return shared if "recording" in columns or name is None else shared | {"recording": name}


def find_layout(where: Path, schema: pa.Schema, options: CorpusOptions) -> ArrowLayout:
    """Return a dataset's layout, and refuse one that has no readable audio, or neither text nor labels."""
    layout, names = _describe(schema, options)
    require_columns(where, names, layout.options, "audio", "text")
    column = layout.audio_column
    audio_type = schema.field(column).type if column in schema.names else pa.null()
    if is_sample_list(audio_type):
        if len(audio_columns(schema, column)) < 2:
            raise InputError(
                f"{where}: its {column} column holds samples, and no column gives their rate; add one "
                f"called {RATE_COLUMNS[0]}"
            )
    elif not _is_audio_type(audio_type):
        raise InputError(
            f"{where}: its {column} column holds {audio_type}; give an Audio feature, paths, or "
            '{"array", "sampling_rate"}, or name another column with --audio_column'
        )
    return layout


def implied_label_column(
    schema: pa.Schema, options: CorpusOptions, read_first: Callable[[list[str]], pa.Table]
) -> str | None:
    """Return the column of classes, if a dataset has no text. `read_first` reads some rows of columns."""
    layout, _ = _describe(schema, options)
    label_column = next((name for name in USUAL_LABEL_COLUMNS if name in schema.names), None)
    if "text" in layout.columns or options.text_column or label_column is None:
        return None
    known = {*layout.columns.values(), *USUAL_LABEL_COLUMNS}
    others = [field.name for field in schema if field.type in STRING_TYPES and field.name not in known]
    texts = (text for column in read_first(others).columns for text in column.to_pylist() if text)
    # Arabic in a column of another name may be the transcripts.
    return None if others and has_arabic_letters(texts) else label_column


def _describe(schema: pa.Schema, options: CorpusOptions) -> tuple[ArrowLayout, tuple[str, ...]]:
    """Return the layout, and the names that its flat records may have."""
    options = replace(options, audio_column=options.audio_column or _find_audio_column(schema, options))
    segments_column, segment_names = _find_segments(schema, options)
    nested = {} if segments_column else _find_nested(schema, options)
    names = tuple(dict.fromkeys([*schema.names, *nested, *segment_names]))
    columns = match_columns(names, options)
    wanted = {*columns.values(), *arrow_columns.scalar_names(schema), segments_column}
    wanted |= {struct for struct, _ in nested.values()}
    layout = ArrowLayout(
        options=options,
        columns=columns,
        light_names=[name for name in schema.names if name in wanted and name != columns.get("audio")],
        nested=nested,
        segments_column=segments_column,
    )
    return layout, names


def _find_audio_column(schema: pa.Schema, options: CorpusOptions) -> str | None:
    """Return the first column that holds audio, unless the one that is named for audio does."""
    features = arrow_columns.features_of_type(schema, "Audio")
    pictures = arrow_columns.features_of_type(schema, "Image")  # these are stored as Audio is
    embedded = [
        field.name
        for field in schema
        if field.name not in pictures and (field.name in features or _embeds_audio(schema, field))
    ]
    named = match_columns(tuple(schema.names), options).get("audio")
    return None if named in embedded or not embedded else embedded[0]


def _embeds_audio(schema: pa.Schema, field: pa.Field) -> bool:
    if pa.types.is_struct(field.type):
        return _is_audio_type(field.type) and not {"array", "bytes"}.isdisjoint(field.type.names)
    is_named_for_audio = f".{field.name.lower()}" in audio.SUFFIXES or column_key(field.name).startswith(
        ("audio", "wav", "speech", "array")
    )
    has_rate = len(audio_columns(schema, field.name)) > 1
    return is_named_for_audio and (field.type in BINARY_TYPES or has_rate)


def _is_audio_type(data_type: pa.DataType) -> bool:
    if not pa.types.is_struct(data_type):
        return data_type in STRING_TYPES + BINARY_TYPES
    if "array" in data_type.names:
        return holds_samples(data_type)
    if "bytes" in data_type.names:
        return data_type.field("bytes").type in (*BINARY_TYPES, pa.null())
    return "path" in data_type.names


def _find_segments(schema: pa.Schema, options: CorpusOptions) -> tuple[str | None, list[str]]:
    """Return the column that lists timed text, and the names in it."""
    for field in schema:
        # An older datasets stored a list of structs as a struct of lists.
        item_type = getattr(field.type, "value_type", field.type)
        if column_key(field.name) in _SEGMENT_COLUMNS and pa.types.is_struct(item_type):
            is_listed = item_type != field.type or all(hasattr(part.type, "value_type") for part in item_type)
            if is_listed and {"text", "start"} <= match_columns(tuple(item_type.names), options).keys():
                return field.name, item_type.names
    return None, []


def _find_nested(schema: pa.Schema, options: CorpusOptions) -> dict[str, tuple[str, str]]:
    """Return the fields of the struct that holds the text or the label, if no column of its own does."""
    has_text = "text" in match_columns(tuple(schema.names), options)
    if options.label_column in schema.names or (has_text and not options.label_column):
        return {}
    named = {value for name, value in vars(options).items() if name.endswith("_column")}
    for field in schema:
        if pa.types.is_struct(field.type) and not _embeds_audio(schema, field):
            nested = {}
            for part in field.type:
                full_name = f"{field.name}.{part.name}"
                is_taken = part.name in schema.names or full_name in named
                nested[full_name if is_taken else part.name] = (field.name, part.name)
            if "text" in match_columns(tuple(nested), options) or options.label_column in nested:
                return nested
    return {}


def _as_list(cell: Any) -> list[dict[str, Any]]:
    if isinstance(cell, dict):
        rows = zip_longest(*(values or () for values in cell.values()))
        return [dict(zip(cell, row, strict=True)) for row in rows]
    return [segment or {} for segment in cell or ()]
