"""Finding the shards of a corpus, and reading parts of one from a folder or the Hub."""

import io
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from huggingface_hub import constants, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

from klaam_pipeline.audio.archives import TAR_SUFFIXES
from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.corpora import hub_errors
from klaam_pipeline.corpora.formats import jsonl, parquet
from klaam_pipeline.corpora.hub_datasets import Snapshot, is_shard, is_tar, list_dataset
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.corpora.splits import canonical_split, find_other_splits
from klaam_pipeline.errors import HubUnreachableError, InputError
from klaam_pipeline.prepare.corpus import no_such_split
from klaam_pipeline.storage.cache import remembered_digest
from klaam_pipeline.storage.fingerprints import FileState, file_state

REQUEST_BYTES = 2**24
_DIGEST_THREADS = 8
_MAX_GAP_BYTES = 2**15  # two ranges that lie closer are fetched as one


class Layout(StrEnum):
    """How shards hold their clips."""

    PARQUET = "parquet"
    NEMO = "nemo"  # tars, and a manifest with the text and the lengths
    WEBDATASET = "webdataset"  # tars that hold the text too


@dataclass(frozen=True, kw_only=True)
class Shard:
    """One file of a corpus."""

    corpus: str  # a folder or a Hub id
    name: str  # relative to it
    size: int
    version: str | FileState | None  # changes with its content; on the Hub, it is its hash
    location: Path | str  # a URL is a string

    def __str__(self) -> str:
        return f"{self.corpus}/{self.name}"

    def digest(self, folder: Path) -> str:
        """Return a hash of its content. A local shard is read for that once, and remembered in `folder`."""
        if isinstance(self.location, Path):
            return remembered_digest(self.location, folder)
        return str(self.version)

    def read(self, start: int, end: int) -> bytes:
        """Return a range of bytes. The Hub's client retries a dropped connection, a 429 and a 5xx."""
        if isinstance(self.location, Path):
            return self._read_from_disk(self.location, start, end)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        try:
            response = http_backoff(
                "GET", self.location, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
            )
            hf_raise_for_status(response)
        except Exception as error:  # the client's errors share no base class
            if not hub_errors.is_outage(error):
                raise hub_errors.download_error(self.corpus, error) from None
            raise HubUnreachableError(
                f"{self}: the Hub cannot be reached ({hub_errors.describe(error)}); check the connection and "
                "HF_HUB_OFFLINE, and run the same command again"
            ) from None
        if len(response.content) != end - start:
            raise InputError(f"{self}: the server does not send parts of files; leave out streaming")
        return response.content

    def _read_from_disk(self, file: Path, start: int, end: int) -> bytes:
        try:
            with file.open("rb") as opened:
                # Not by its change time, or a new permission or a backup's link would end the run.
                state = file_state(opened.fileno())
                if state and self.version and state[:2] != self.version[:2]:
                    raise InputError(f"{self}: has changed since the run started; put it back as it was")
                opened.seek(start)
                return opened.read(end - start)
        except OSError as error:
            raise InputError(f"{self}: cannot be read ({error.strerror}); put it back as it was") from None


class ShardFile(io.RawIOBase):
    """A shard as a seekable file, which fetches only what is read."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._position = 0
        self._held: list[tuple[int, bytes]] = []  # each with its first byte
        self._failure: InputError | None = None

    def hold(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Fetch these ranges in as few requests as their gaps allow, and serve later reads from them."""
        merged: list[list[int]] = []
        for start, end in sorted(ranges):
            if merged and start - merged[-1][1] <= _MAX_GAP_BYTES:
                merged[-1][1] = max(end, merged[-1][1])
            elif end > start:
                merged.append([start, end])
        self._held += [(start, self._shard.read(start, min(end, self._shard.size))) for start, end in merged]

    @contextmanager
    def raising_failures(self) -> Iterator[None]:
        """Raise a failure to fetch as itself. A parser would report it as damage to the file."""
        try:
            yield
        finally:
            if self._failure:
                raise self._failure from None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._shard.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def read(self, size: int = -1) -> bytes:
        start = self._position
        end = self._shard.size if size < 0 else min(start + size, self._shard.size)
        if end <= start:
            return b""
        self._position = end
        for first, content in self._held:
            if first <= start and end <= first + len(content):
                return content[start - first : end - first]
        try:
            return self._shard.read(start, end)
        except InputError as error:
            self._failure = error
            raise


@dataclass(frozen=True, kw_only=True)
class ShardSet:
    """The shards of the splits that are to be trained on."""

    layout: Layout
    shards: list[Shard]
    manifests: list[Path]  # NeMo's, which are downloaded whole
    root: Path  # what the names are relative to; on the Hub, only the manifests are there
    splits: frozenset[str]


def digest_shards(shards: Iterable[Shard], folder: Path) -> list[str]:
    """Return the `digest` of each distinct shard, in the order of their names."""
    distinct = sorted(set(shards), key=lambda shard: shard.name)
    with ThreadPoolExecutor(_DIGEST_THREADS) as pool:
        return list(pool.map(lambda shard: shard.digest(folder), distinct))


def find_shards(location: Path | str, options: CorpusOptions, splits: Sequence[str]) -> ShardSet:
    """Return the shards of these splits of a folder, a file or a Hub dataset."""
    if isinstance(location, Path):
        return _find_on_disk(location, options, splits)
    snapshot = Snapshot(list_dataset(location, options))
    listing = snapshot.listing
    files = {name: ours for split in splits for name, ours in listing.files_of(split).items()}
    shards = [
        Shard(
            corpus=location,
            name=name,
            size=listing.sizes[name],
            version=listing.hashes[name],
            location=hf_hub_url(location, name, repo_type="dataset", revision=listing.commit),
        )
        for name in sorted(filter(is_shard, files))
    ]
    layout = _layout(location, [shard.name for shard in shards], has_manifest=len(shards) < len(files))
    manifests = [snapshot.folder / name for name in files if layout == Layout.NEMO and not is_shard(name)]
    snapshot.fetch(manifests)
    return ShardSet(
        layout=layout,
        shards=shards,
        manifests=manifests,
        root=snapshot.folder,
        splits=frozenset(files.values()),
    )


def splits_on_disk(location: Path, options: CorpusOptions) -> list[str]:
    """Return the splits that a folder's file names stand for."""
    source = Source(location, options)
    shards, manifests = _list_on_disk(source)
    return list(dict.fromkeys(map(source.split_of, manifests or shards)))


def _find_on_disk(location: Path, options: CorpusOptions, splits: Sequence[str]) -> ShardSet:
    source = Source(location, options)
    files, manifests = _list_on_disk(source)
    layout = _layout(location, [file.name for file in files], has_manifest=bool(manifests))
    wanted = frozenset(canonical_split(split) or split for split in splits)
    present = sorted(set(map(source.split_of, manifests or files)))
    for split in wanted.difference(present):
        raise no_such_split(location, split, present)
    if layout != Layout.NEMO:  # there the manifests say which tars are needed
        files = [file for file in files if source.split_of(file) in wanted]
    shards = [
        Shard(
            corpus=str(source.root),
            name=source.relative(file),
            size=file.stat().st_size,
            version=file_state(file),
            location=file,
        )
        for file in files
    ]
    manifests = [file for file in manifests if source.split_of(file) in wanted]
    return ShardSet(layout=layout, shards=shards, manifests=manifests, root=source.root, splits=wanted)


def _list_on_disk(source: Source) -> tuple[list[Path], list[Path]]:
    """Return the shards, and the manifests if they are NeMo's."""
    format = source.options.format
    if format in (None, "parquet") and (files := parquet.find(source)):
        return _without_other_splits(files, source), []
    manifests = jsonl.find(source) if format != "webdataset" else []
    nearby = sorted(source.files_nearby()) if manifests else source.files
    tars = [file for file in nearby if file.name.lower().endswith(TAR_SUFFIXES)]
    if manifests:
        return tars, _without_other_splits(manifests, source)
    return _without_other_splits(tars, source), []


def _without_other_splits(files: list[Path], source: Source) -> list[Path]:
    other_splits = find_other_splits(map(source.relative, files))
    return [file for file in files if source.relative(file) not in other_splits]


def _layout(location: object, names: Sequence[str], *, has_manifest: bool) -> Layout:
    if not names:
        raise InputError(
            f"{location}: has no Parquet or tar shards to stream; set streaming to false for it, or prepare "
            "and push it"
        )
    if not is_tar(names[0]):
        return Layout.PARQUET
    return Layout.NEMO if has_manifest else Layout.WEBDATASET
