"""Fetching a block into the cache, and reading its clips from there.

A cached block is its audio files, then a table of where each lies, and last that table's size in 8 bytes.
"""

import io
import json
import mmap
import os
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc

from klaam_pipeline import audio
from klaam_pipeline.audio.archives import ContainerError, list_tar
from klaam_pipeline.audio.ffmpeg import track_specifier
from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.corpora.audio_index import is_audio
from klaam_pipeline.corpora.formats.jsonl import NEMO_REPEAT
from klaam_pipeline.corpora.shard_files import Shard
from klaam_pipeline.data.streaming import parquet_shards, tar_shards
from klaam_pipeline.data.streaming.index import content_key, light_table, options_key
from klaam_pipeline.data.streaming.shards import Layout
from klaam_pipeline.errors import InputError
from klaam_pipeline.segment import Rejection, Segment
from klaam_pipeline.storage import locks
from klaam_pipeline.storage.atomic import naming_full_disk
from klaam_pipeline.storage.fingerprints import checksum_bytes, file_state

_SUFFIX = ".block"
_DRAFT_SUFFIX = ".draft"
_LOCKS_FOLDER = "locks"
_LOCK_DIGITS = 3  # of a hexadecimal key, so 4,096 lock files at most
_SIZE_BYTES = 8
_READ_ATTEMPTS = 5
_PLACES = pa.schema(
    {
        "name": pa.string(),
        "offset": pa.int64(),
        "size": pa.int64(),
        "checksum": pa.uint64(),
        "seconds": pa.float64(),
    }
)
_MAX_INFLATED_SHARE = 0.25  # of the cache, which a compressed tar may take if it grows more than expected


@dataclass(frozen=True)
class BlockCache:
    """The block that was wanted longest ago is the first to go. Its date says when that was."""

    folder: Path
    max_bytes: int

    def path(self, key: str) -> Path:
        return self.folder / f"{key}{_SUFFIX}"

    def add(self, key: str, size: int, write: Callable[[Path], None], *, wait: bool) -> None:
        """Have `write` fill a file of about `size` bytes, unless another process has, or is at it."""
        if self.path(key).exists():
            return
        (self.folder / _LOCKS_FOLDER).mkdir(parents=True, exist_ok=True)
        with locks.holding(self._lock_file(key), wait=wait) as is_free:
            if not is_free or self.path(key).exists():
                return
            draft = self.folder / f"{key}.{size}.{uuid.uuid4().hex}{_DRAFT_SUFFIX}"
            try:
                with locks.holding(self.folder / ".lock"):
                    self._make_room(size, key)
                    draft.touch()
                with naming_full_disk(self.folder):
                    write(draft)
                with locks.holding(self.folder / ".lock"):
                    written = draft.stat().st_size
                    draft.replace(self.path(key))
                    if written > size:  # as where a compressed tar grows more than expected
                        self._make_room(0, key)
            finally:
                draft.unlink(missing_ok=True)

    def keep(self, keys: Iterable[str]) -> None:
        """Make these the last blocks to go."""
        for key in keys:
            with suppress(FileNotFoundError):
                os.utime(self.path(key))

    def used_bytes(self) -> int:
        used = 0
        for file in self.folder.glob(f"*{_SUFFIX}"):
            with suppress(FileNotFoundError):
                used += file.stat().st_size
        return used

    def _make_room(self, size: int, own_key: str) -> None:
        used = size
        blocks = []
        for entry in os.scandir(self.folder):
            key, *details = entry.name.split(".")
            if entry.name.endswith(_DRAFT_SUFFIX):
                if self._is_locked_by_another(key, own_key):
                    used += int(details[0])
                else:  # its process was killed
                    Path(entry.path).unlink(missing_ok=True)
            elif entry.name.endswith(_SUFFIX):
                with suppress(FileNotFoundError):
                    status = entry.stat()
                    used += status.st_size
                    blocks.append((status.st_mtime_ns, key, status.st_size))
        for _, key, block_size in sorted(blocks):
            if used <= self.max_bytes:
                return
            self.path(key).unlink(missing_ok=True)
            used -= block_size

    def _is_locked_by_another(self, key: str, own_key: str) -> bool:
        """Tell whether another writer holds a block's lock, while this one holds that of `own_key`."""
        lock_file = self._lock_file(key)
        return lock_file != self._lock_file(own_key) and locks.is_held(lock_file)

    def _lock_file(self, key: str) -> Path:
        """Return a block's lock file, which is never removed, since another process may hold it.

        Blocks whose keys begin alike share one, so that the files do not pile up.
        """
        return self.folder / _LOCKS_FOLDER / key[:_LOCK_DIGITS]


class _DamagedBlockError(InputError):
    """A cached block is not as it was fetched."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Block:
    """A Parquet row group, or a whole tar."""

    shard: Shard
    size: int  # about what it takes in the cache, in bytes
    group: int = 0
    audio_column: str = ""
    footers: Path | None = None  # the folder that keeps a Parquet shard's footer


class CachedBlock:
    """A block in the cache. It can still be read if it is dropped from there.

    Attributes:
        places: The name, offset, size and checksum of each audio file, and its seconds if it was measured.
    """

    def __init__(self, file: Path) -> None:
        self._path = file
        self._file = pa.OSFile(os.fspath(file))
        tables_end = self._file.size() - _SIZE_BYTES
        table_bytes = int.from_bytes(self._file.read_at(_SIZE_BYTES, tables_end), "little")
        self._file.seek(max(tables_end - table_bytes, 0))
        self.places = pa.ipc.open_stream(self._file).read_all()
        self._rows_start = self._file.tell()

    def audio_file(self, address: dict[str, Any]) -> bytes | None:
        """Return the audio file at a light table's address, or None if the block lacks it."""
        place = address["position"]
        if name := address["member"]:
            place = self._find_member(name)
        if not 0 <= place < len(self.places):
            return None
        offset, size, checksum = (self.places[name][place].as_py() for name in ("offset", "size", "checksum"))
        content = self._file.read_at(size, offset)
        if checksum_bytes(content) != checksum:
            raise _DamagedBlockError(f"{self._path}: is damaged as soon as it is written; check the disk")
        return content

    def _find_member(self, name: str) -> int:
        """Return the place of the file that a manifest names, or -1. NeMo may have changed its codec."""
        names = self.places["name"]
        spellings = [name, NEMO_REPEAT.sub("", name)]
        for spelling in spellings:
            if (place := pc.index(names, spelling).as_py()) >= 0:
                return place
        for stem in (PurePosixPath(spelling).stem for spelling in spellings):
            for other in names.filter(pc.starts_with(names, f"{stem}.")).to_pylist():
                if is_audio(other) and PurePosixPath(other).stem == stem:
                    return pc.index(names, other).as_py()
        return -1

    def own_rows(self) -> pa.Table:
        """Return the light columns that a WebDataset shard holds."""
        return self._open_rows().read_all().replace_schema_metadata()

    def own_rejections(self) -> list[Rejection]:
        stored = self._open_rows().schema.metadata[b"rejections"]
        return [Rejection.from_json(row) for row in json.loads(stored)]

    def _open_rows(self) -> pa.RecordBatchReader:
        # Mapped, since each clip needs only one of the rows.
        mapped = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        return pa.ipc.open_stream(pa.py_buffer(mapped)[self._rows_start :])


@dataclass(frozen=True, kw_only=True)
class BlockStore:
    """The blocks of one corpus."""

    blocks: list[Block]
    layout: Layout
    options: CorpusOptions
    splits: frozenset[str]
    cache: BlockCache
    measures: bool  # whether lengths are known only from the audio
    tables: tuple[Path, ...] = ()  # Common Voice's, if they hold the text of the tars

    def key(self, number: int) -> str:
        block = self.blocks[number]
        shard = block.shard
        place = [shard.corpus, shard.name, shard.version, block.group]
        return content_key(self._options_key, place, sorted(self.splits), self.layout, self.measures)

    @cached_property
    def _options_key(self) -> str:
        return content_key(options_key(self.options), [(file.name, file_state(file)) for file in self.tables])

    def fetch(self, number: int, *, wait: bool = True) -> None:
        """Put a block into the cache. Without `wait`, leave it to a process that is fetching it."""
        block = self.blocks[number]
        self.cache.add(self.key(number), block.size, lambda file: self._write(block, file), wait=wait)

    def open(self, number: int) -> CachedBlock:
        """Return a block, which is fetched if it is not in the cache."""
        file = self.cache.path(self.key(number))
        for _ in range(_READ_ATTEMPTS):
            try:
                return CachedBlock(file)
            except (OSError, pa.ArrowException):
                if file.exists():  # it is damaged, or has only just appeared
                    with suppress(OSError, pa.ArrowException):
                        return CachedBlock(file)
                    file.unlink(missing_ok=True)
            self.fetch(number)
        raise InputError(f"{self.cache.folder}: other runs keep taking its room; raise stream_cache_gb")

    def read_audio(self, number: int, cached: CachedBlock, address: dict[str, Any]) -> bytes | None:
        """Return `audio_file` of a block, which is fetched again if its copy is damaged."""
        with suppress(_DamagedBlockError):
            return cached.audio_file(address)
        with suppress(_DamagedBlockError):  # it may have been replaced since `cached` was opened
            return self.open(number).audio_file(address)
        self.cache.path(self.key(number)).unlink(missing_ok=True)
        return self.open(number).audio_file(address)

    def _write(self, block: Block, file: Path) -> None:
        max_bytes = max(block.size, round(_MAX_INFLATED_SHARE * self.cache.max_bytes))
        with file.open("r+b") as sink:
            if self.layout == Layout.PARQUET:
                tables = [self._copy_row_group(block, sink)]
            elif self.layout == Layout.NEMO:
                tar_shards.copy_tar(block.shard, sink, max_bytes)
                tables = [self._list_nemo_tar(block, file, sink)]
            else:
                tar_shards.copy_tar(block.shard, sink, max_bytes)
                tables = self._list_webdataset_tar(block, file, sink)
            start = sink.seek(0, os.SEEK_END)
            for table in tables:
                with pa.ipc.new_stream(sink, table.schema) as writer:
                    writer.write_table(table)
            sink.write((sink.tell() - start).to_bytes(_SIZE_BYTES, "little"))
            sink.flush()
            os.fsync(sink.fileno())

    def _copy_row_group(self, block: Block, sink: BinaryIO) -> pa.Table:
        places = []
        for content in parquet_shards.read_row_group(
            block.shard, block.footers, block.group, block.audio_column
        ):
            seconds = self._measure(content) if self.measures else None
            places.append(_place(None, sink.tell(), content) | {"seconds": seconds})
            sink.write(content)
        return pa.Table.from_pylist(places, _PLACES)

    def _list_nemo_tar(self, block: Block, file: Path, content: BinaryIO) -> pa.Table:
        places = []
        with suppress(ContainerError):  # the rows that it costs are named when they are read
            for member, _ in list_tar(file):
                content.seek(member.position)
                places.append(
                    _place(PurePosixPath(member.name).name, member.position, content.read(member.size))
                )
        if len({place["name"] for place in places}) < len(places):
            raise InputError(f"{block.shard}: has several members of one name; leave out streaming")
        return pa.Table.from_pylist(places, _PLACES)

    def _list_webdataset_tar(self, block: Block, file: Path, content: BinaryIO) -> list[pa.Table]:
        """Return the places of a tar's audio files, and its light columns."""
        rows = tar_shards.read_webdataset(block.shard, file, self.options, self.splits, self.tables)
        places = []
        placed = []
        for row in rows:
            if isinstance(row, Segment) and (member := row.audio.member):
                content.seek(member.position)
                audio_file = content.read(member.size)
                seconds = self._measure(audio_file)
                places.append(_place(member.name, member.position, audio_file))
                placed.append((row, 0, seconds if row.end is None else row.end - row.start))
        rejections = json.dumps([asdict(row) for row in rows if isinstance(row, Rejection)])
        table = light_table(placed, Path(block.shard.corpus).name, self.options)
        return [
            pa.Table.from_pylist(places, _PLACES),
            table.replace_schema_metadata({"rejections": rejections}),
        ]

    def _measure(self, content: bytes) -> float:
        return audio.count_seconds(io.BytesIO(content), track_specifier(self.options.audio_track))


def _place(name: str | None, offset: int, content: bytes) -> dict[str, Any]:
    return {"name": name, "offset": offset, "size": len(content), "checksum": checksum_bytes(content)}
