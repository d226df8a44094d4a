"""The rows of a NeMo manifest or of a WebDataset shard, and the members of a tar."""

import gzip
import io
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc

from klaam_pipeline import terminal
from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.corpora.audio_index import as_path
from klaam_pipeline.corpora.formats import webdataset
from klaam_pipeline.corpora.parsing.columns import read_records
from klaam_pipeline.corpora.parsing.json_lines import read_objects
from klaam_pipeline.corpora.registry import check_rows
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.data.streaming.index import (
    LIGHT_SCHEMA,
    BlockFacts,
    Facts,
    Placed,
    join_tables,
    light_table,
)
from klaam_pipeline.data.streaming.shards import REQUEST_BYTES, Shard, ShardFile, ShardSet
from klaam_pipeline.errors import InputError
from klaam_pipeline.segment import AudioRef, Member, Reason, Rejection, Row, Segment

_ROWS_AT_ONCE = 20_000
_PIECE_BYTES = 2**20
_TAR_NUMBER = re.compile(r"(\d+)\.(tar|tar\.gz|tgz)$")
_GZIP_GROWTH = 1.25  # audio hardly compresses


def cached_size(shard: Shard) -> int:
    """Return about how many bytes a tar takes once it is inflated."""
    return shard.size if shard.name.lower().endswith(".tar") else round(shard.size * _GZIP_GROWTH)


def copy_tar(shard: Shard, sink: BinaryIO, max_bytes: int) -> None:
    """Write a tar uncompressed, so that any member can be read alone. Damage ends it early."""
    remote = ShardFile(shard)
    buffered = io.BufferedReader(remote, REQUEST_BYTES)
    with remote.raising_failures(), suppress(EOFError, zlib.error, gzip.BadGzipFile):
        is_gzip = buffered.peek(2).startswith(b"\x1f\x8b")
        inflated = gzip.GzipFile(fileobj=buffered) if is_gzip else buffered
        while piece := inflated.read1(_PIECE_BYTES):
            if sink.tell() + len(piece) > max_bytes:
                raise InputError(
                    f"{shard}: expands to over {terminal.size(max_bytes)}, which the cache has no room for; "
                    "raise stream_cache_gb, or store it uncompressed"
                )
            sink.write(piece)
    sink.flush()


def read_webdataset(shard: Shard, copy: Path, options: CorpusOptions, splits: frozenset[str]) -> list[Row]:
    """Return the rows of a shard from its copy, with the ids and the messages that `prepare` gives."""
    with TemporaryDirectory() as folder:
        link = Path(folder, shard.name)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(copy.absolute())
        source = Source(folder, options, {link: min(splits)})
        rows = check_rows(source, webdataset.read(source))
        return [row for row in rows if isinstance(row, Rejection) or row.split in splits]


def index_manifest(
    manifest: Path, shards: ShardSet, options: CorpusOptions, _file: Path
) -> tuple[pa.Table, Facts]:
    """Return the rows of a NeMo manifest, tar by tar."""
    source = Source(shards.root, options, {manifest: min(shards.splits)})
    tars = _tars_of(PurePosixPath(source.relative(manifest)), shards.shards)
    numbers = {name: number for number, name in enumerate(tars)}
    tables = [LIGHT_SCHEMA.empty_table()]
    rejections = []
    for rows in _read_in_parts(source, manifest):
        placed: list[Placed] = []
        for row in rows:
            if isinstance(row, Segment) and row.split in shards.splits:
                row = _require_tar(row, manifest, tars)
                if isinstance(row, Segment):
                    placed.append((row, numbers[_shard_id(row, tars)], (row.end or 0.0) - row.start))
            if isinstance(row, Rejection):
                rejections.append(row)
        tables.append(light_table(placed, Path(shards.shards[0].corpus).name, options))
    table = join_tables(tables)
    block_of_row = pc.struct_field(table["audio"], "block")
    rows_by_block = Counter(block_of_row.to_pylist())
    blocks = [
        BlockFacts(shard=tar.name, size=cached_size(tar), rows=rows_by_block[number])
        for number, tar in enumerate(tars.values())
        if rows_by_block[number]
    ]
    return table.take(pc.sort_indices(block_of_row)), Facts(blocks=blocks, rejections=rejections)


def _read_in_parts(source: Source, manifest: Path) -> Iterator[Iterator[Row]]:
    def as_member(written: str) -> AudioRef:
        return AudioRef(manifest, Member(group=0, position=0, name=as_path(written).name))

    records = read_objects(source, manifest)
    while part := list(islice(records, _ROWS_AT_ONCE)):
        yield check_rows(source, read_records(source, manifest, part, as_member))


def _tars_of(manifest: PurePosixPath, shards: list[Shard]) -> dict[str, Shard]:
    """Return the tars nearest to a manifest, by the number in their names."""
    for folder in manifest.parents:
        nearest = [shard for shard in shards if PurePosixPath(shard.name).is_relative_to(folder)]
        if nearest:
            break
    numbered: dict[str, Shard] = {}
    for shard in nearest:
        match = _TAR_NUMBER.search(shard.name)
        number = str(int(match[1])) if match else shard.name
        if number in numbered:
            raise InputError(
                f"{shard}: has the number of {numbered[number].name}; keep each manifest beside its tars"
            )
        numbered[number] = shard
    return numbered


def _shard_id(segment: Segment, tars: dict[str, Shard]) -> str:
    return str(segment.metadata.get("shard_id", next(iter(tars))))


def _require_tar(segment: Segment, manifest: Path, tars: dict[str, Shard]) -> Row:
    if segment.end is None or ("shard_id" not in segment.metadata and len(tars) > 1):
        raise InputError(
            f"{manifest}:{segment.origin.line}: streaming needs each row's duration and shard_id, as NeMo's "
            "tarred manifests have them; add them, or leave out streaming"
        )
    if _shard_id(segment, tars) not in tars:
        message = (
            f"its shard_id is {_shard_id(segment, tars)}, and no tar has that number; check the download"
        )
        return segment.reject(Reason.MISSING_AUDIO, message)
    return segment
