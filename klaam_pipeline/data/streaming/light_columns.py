"""A streamed corpus's light columns: those of prepared clips, with an address in place of the audio."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import pyarrow as pa

from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.corpora.formats.prepared_rows import PreparedSegment
from klaam_pipeline.prepare.metadata import type_metadata
from klaam_pipeline.prepare.schema import SCHEMA
from klaam_pipeline.segment import Segment

ADDRESS_TYPE = pa.struct(
    {
        "block": pa.int32(),  # within its shard or manifest
        "position": pa.int32(),  # in a row group
        "member": pa.string(),  # or its name in a tar
        "line": pa.int32(),  # for messages
        "channel": pa.int16(),
        "is_span": pa.bool_(),  # whether start and end say where to cut the audio
    }
)
LIGHT_SCHEMA = pa.schema(
    [
        *(field for field in SCHEMA if field.name not in ("audio", "references")),
        pa.field("audio", ADDRESS_TYPE),
    ]
)

Placed = tuple[Segment, int, float | None]  # a segment with its block and its length, if that is known


def light_table(placed: Sequence[Placed], corpus: str, options: CorpusOptions) -> pa.Table:
    """Return a row for each segment. Its metadata is typed as `prepare` would type it."""
    # One shard may lack a column that the others have.
    present = {name for segment, _, _ in placed for name in segment.metadata}
    kept = options.keep_columns and [name for name in options.keep_columns if name in present]
    typed = type_metadata([segment for segment, _, _ in placed], replace(options, keep_columns=kept), corpus)
    rows = [
        _to_row(segment, block, seconds, corpus)
        for segment, (_, block, seconds) in zip(typed.segments, placed, strict=True)
    ]
    return pa.Table.from_pylist(rows, pa.schema([*LIGHT_SCHEMA, *typed.schema]))


def join_tables(tables: Sequence[pa.Table]) -> pa.Table:
    """Return all the rows. A column that a table lacks is empty there, and one of several types widens."""
    types = defaultdict(set)
    for table in tables:
        for name, column in zip(table.column_names, table.columns, strict=True):
            if column.null_count < len(column):  # the type of an empty column is a guess
                types[name].add(column.type)
    widest = {name: _widest(found) for name, found in types.items()}
    converted = []
    for table in tables:
        schema = pa.schema(
            [(field.name, widest.setdefault(field.name, field.type)) for field in table.schema]
        )
        converted.append(table.replace_schema_metadata().cast(schema, safe=False))
    return pa.concat_tables(converted, promote_options="permissive")


def _widest(types: Iterable[pa.DataType]) -> pa.DataType:
    first, *others = types
    if not others:
        return first
    are_numbers = all(pa.types.is_integer(found) or pa.types.is_floating(found) for found in types)
    return pa.float64() if are_numbers else pa.string()


def _to_row(segment: Segment, block: int, seconds: float | None, corpus: str) -> dict[str, object]:
    member = segment.audio.member
    is_in_row_group = member is not None and bool(member.column)
    end = segment.source_end if isinstance(segment, PreparedSegment) else segment.end
    return {
        **segment.metadata,
        "id": segment.id,
        "corpus": corpus,
        "recording": segment.recording,
        "speaker": segment.speaker,
        "start": segment.source_start + segment.start,
        "end": seconds if end is None else end,
        "seconds": seconds,
        "text": segment.text,
        "audio": {
            "block": block,
            "position": member.position if member and is_in_row_group else None,
            "member": member.name if member and not is_in_row_group else None,
            "line": segment.origin.line,
            "channel": segment.audio.channel,
            "is_span": segment.end is not None,
        },
    }
