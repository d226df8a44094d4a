"""The rows of a NeMo manifest or of a WebDataset shard, and the members of a tar."""

import gzip
import io
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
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
from klaam_pipeline.corpora.named import common_voice
from klaam_pipeline.corpora.parsing.columns import read_records
from klaam_pipeline.corpora.parsing.json_lines import read_objects
from klaam_pipeline.corpora.registry import check_rows
from klaam_pipeline.corpora.shard_files import REQUEST_BYTES, Shard, ShardFile
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.data.streaming.index import (
    LIGHT_SCHEMA,
    BlockFacts,
    Builder,
    Facts,
    Index,
    Placed,
    content_key,
    join_tables,
    light_table,
    load_indexes,
    options_key,
)
from klaam_pipeline.data.streaming.shards import ShardSet
from klaam_pipeline.errors import InputError
from klaam_pipeline.segment import AudioRef, Member, Reason, Rejection, Row, Segment
from klaam_pipeline.storage.fingerprints import checksum_bytes, file_state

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


def read_webdataset(
    shard: Shard, copy: Path, options: CorpusOptions, splits: frozenset[str], tables: Sequence[Path]
) -> list[Row]:
    """Return the rows of a shard from its copy, with the ids and the messages that `prepare` gives."""
    with TemporaryDirectory() as folder:
        links = {Path(folder, shard.name): copy} | {Path(folder, table.name): table for table in tables}
        for link, target in links.items():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(target.absolute())
        source = Source(folder, options, dict.fromkeys(links, min(splits)))
        if tables:  # they list the other shards' clips too
            rows: Iterable[Row] = (row for row in common_voice.read(source) if isinstance(row, Segment))
        else:
            rows = webdataset.read(source)
        return [row for row in check_rows(source, rows) if isinstance(row, Rejection) or row.split in splits]


def index_manifests(shards: ShardSet, options: CorpusOptions, folder: Path) -> list[Index]:
    """Return an index for each set of tars. A concatenated corpus has several manifests for one set."""
    by_tars: dict[tuple[Shard, ...], list[Path]] = defaultdict(list)
    for manifest in shards.manifests:
        by_tars[
            _tars_near(PurePosixPath(manifest.relative_to(shards.root).as_posix()), shards.shards)
        ].append(manifest)
    builders: dict[str, Builder] = {}
    for tars, manifests in by_tars.items():
        files = [(str(manifest.resolve()), file_state(manifest)) for manifest in manifests]
        versions = [(tar.name, tar.version) for tar in tars]
        key = content_key(options_key(options), files, versions, sorted(shards.splits))
        builders[key] = partial(_index_tars, manifests, _by_number(tars), shards, options)
    return load_indexes(folder, builders)


def _index_tars(
    manifests: list[Path], tars: dict[str, Shard], shards: ShardSet, options: CorpusOptions
) -> tuple[pa.Table, Facts]:
    """Return the rows of NeMo's manifests, tar by tar."""
    source = Source(shards.root, options, dict.fromkeys(manifests, min(shards.splits)))
    numbers = {name: number for number, name in enumerate(tars)}
    tables = [LIGHT_SCHEMA.empty_table()]
    rejections = []
    seen: set[int] = set()
    for manifest in manifests:
        for rows in _read_in_parts(source, manifest):
            placed: list[Placed] = []
            for row in rows:
                if isinstance(row, Segment) and row.split in shards.splits:
                    row = _unless_seen(_require_tar(row, manifest, tars), tars, seen)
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


def _unless_seen(row: Row, tars: dict[str, Shard], seen: set[int]) -> Row:
    """Reject a clip that an earlier row has listed. Hashes take less memory than a million names."""
    if isinstance(row, Rejection):
        return row
    place = [_shard_id(row, tars), row.audio.path.name, row.start, row.end, row.audio.channel]
    checksum = checksum_bytes(ascii(place).encode())
    if checksum in seen:
        return row.reject(Reason.DUPLICATE, f"{row.id} is listed twice, and is read once")
    seen.add(checksum)
    return row


def _tars_near(manifest: PurePosixPath, shards: list[Shard]) -> tuple[Shard, ...]:
    for folder in manifest.parents:
        if nearest := tuple(shard for shard in shards if PurePosixPath(shard.name).is_relative_to(folder)):
            return nearest
    return tuple(shards)


def _by_number(tars: Sequence[Shard]) -> dict[str, Shard]:
    """Return tars by the number in their names."""
    numbered: dict[str, Shard] = {}
    for shard in tars:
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
