"""Reading the light columns of shards without their audio, once, into files that every rank maps."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path

import pyarrow as pa
from pydantic import TypeAdapter

from klaam_pipeline import terminal
from klaam_pipeline.audio.archives import map_arrow_file
from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.corpora import hub_errors
from klaam_pipeline.corpora.formats.prepared_rows import PreparedSegment
from klaam_pipeline.prepare.metadata import type_metadata
from klaam_pipeline.prepare.schema import SCHEMA
from klaam_pipeline.segment import Rejection, Segment
from klaam_pipeline.storage.cache import compute_once
from klaam_pipeline.storage.fingerprints import digest_value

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
# Raise this when the same shard gives other rows than before. Indexes and blocks are then made again.
INDEX_VERSION = 3
_THREADS = 32  # they mostly wait for the server
_FACTS_KEY = b"klaam_pipeline"
_LATER_OPTIONS = ("revision", "max_hours", "config", "format")  # they choose shards, and change none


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


@dataclass(frozen=True, kw_only=True)
class BlockFacts:
    """A run of clips that is fetched as one: a Parquet row group, or a tar."""

    shard: str
    size: int  # about what it takes in the cache, in bytes
    rows: int  # of the index; 0 if they are known only once it is fetched
    group: int = 0


@dataclass(frozen=True, kw_only=True)
class Facts:
    """What an index holds beside its rows."""

    blocks: list[BlockFacts]
    rejections: list[Rejection] = field(default_factory=list)
    audio_column: str = ""
    has_lengths: bool = True
    is_pushed: bool = False


@dataclass(frozen=True, kw_only=True)
class Index:
    """The light columns of a shard or a manifest, in the order of its blocks."""

    table: pa.Table
    facts: Facts


Builder = Callable[[], tuple[pa.Table, Facts]]


def options_key(options: CorpusOptions) -> str:
    """Return a hash of the options that decide a shard's rows."""
    return content_key({name: value for name, value in asdict(options).items() if name not in _LATER_OPTIONS})


def content_key(*parts: object) -> str:
    """Return the name of what is cached for these values."""
    return digest_value([INDEX_VERSION, parts])[:32]


def load_index(folder: Path, key: str, build: Builder) -> Index:
    """Return an index, which is built unless an earlier or concurrent process has done that."""
    file = folder / f"{key}.arrow"

    def write(draft: Path) -> None:
        table, facts = build()
        table = table.combine_chunks().replace_schema_metadata({_FACTS_KEY: json.dumps(asdict(facts))})
        with pa.ipc.new_stream(os.fspath(draft), table.schema) as writer:
            writer.write_table(table)

    compute_once(file, write)
    table = map_arrow_file(file)
    facts = TypeAdapter(Facts).validate_json(table.schema.metadata[_FACTS_KEY])
    return Index(table=table.replace_schema_metadata(), facts=facts)


def load_indexes(folder: Path, builders: Mapping[str, Builder]) -> list[Index]:
    """Return the index for each key, in order. Each rank begins at another one, to share the work."""
    keys = list(builders)
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    first = int(os.environ.get("RANK", 0)) * len(keys) // ranks
    missing = [key for key in keys[first:] + keys[:first] if not (folder / f"{key}.arrow").exists()]
    if missing:
        _build_all(
            [partial(load_index, folder, key, builders[key]) for key in missing], max(_THREADS // ranks, 4)
        )
    return [load_index(folder, key, builders[key]) for key in keys]


def _build_all(jobs: Sequence[Callable[[], Index]], threads: int) -> None:
    try:
        with terminal.progress_bar() as progress:
            done = hub_errors.in_parallel(lambda job: job(), jobs, threads)
            for _ in progress.track(done, total=len(jobs), description="Reading the shards' text"):
                pass
    finally:
        pa.default_memory_pool().release_unused()  # the indexes are mapped from their files
