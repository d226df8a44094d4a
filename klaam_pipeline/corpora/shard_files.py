"""Read parts of a Parquet or tar shard, from a folder or the Hub."""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from klaam_pipeline.corpora import hub_errors
from klaam_pipeline.errors import HubUnreachableError, InputError
from klaam_pipeline.storage.atomic import atomic_write
from klaam_pipeline.storage.cache import remembered_digest
from klaam_pipeline.storage.fingerprints import FileState, digest_value, file_state

REQUEST_BYTES = 2**24
_MAX_GAP_BYTES = 2**15  # two ranges that lie closer are fetched as one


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
        """Return a range of bytes."""
        if isinstance(self.location, Path):
            return self._read_from_disk(self.location, start, end)
        try:
            content = hub_errors.with_retries(partial(_request_range, self.location, start, end))
        except Exception as error:  # the client's errors share no base class
            if not hub_errors.is_outage(error):
                raise hub_errors.download_error(self.corpus, error) from None
            raise HubUnreachableError(
                f"{self}: the Hub cannot be reached ({hub_errors.describe(error)}); check the connection and "
                "HF_HUB_OFFLINE, and run the same command again"
            ) from None
        if len(content) != end - start:
            raise InputError(f"{self}: the server does not send parts of files; leave out streaming")
        return content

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


def _request_range(url: str, start: int, end: int) -> bytes:
    headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
    response = get_session().get(url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
    hf_raise_for_status(response)
    return response.content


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


class DamagedShardError(InputError):
    """A Parquet shard that cannot be parsed. The message does not name it."""


@contextmanager
def open_parquet(
    shard: Shard, footers: Path | None = None, buffer_size: int = 0
) -> Iterator[tuple[pq.ParquetFile, ShardFile]]:
    """Open a Parquet shard in place. Its footer is fetched once, and kept in the folder `footers`."""
    remote = ShardFile(shard)
    footer = footers and footers / f"{digest_value([shard.corpus, shard.name, shard.version])[:32]}.footer"
    metadata = None
    with suppress(OSError, pa.ArrowException):  # it is fetched again
        metadata = footer and pq.read_metadata(footer)
    try:
        with (
            remote.raising_failures(),
            pq.ParquetFile(remote, metadata=metadata, buffer_size=buffer_size, pre_buffer=False) as opened,
        ):
            if footer and metadata is None:
                with suppress(OSError):  # the cache may be only for reading
                    footer.parent.mkdir(parents=True, exist_ok=True)
                    with atomic_write(footer) as draft:
                        opened.metadata.write_metadata_file(str(draft))
            yield opened, remote
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, OSError) and error.errno:  # of our disk, and not of the shard
            raise
        raise DamagedShardError(
            f"cannot be read ({str(error).splitlines()[0]}); download it again"
        ) from error


def count_row_groups(shard: Shard, footers: Path) -> int:
    """Return a shard's row groups. A damaged shard counts as one, and reading that reports the damage."""
    with suppress(DamagedShardError), open_parquet(shard, footers) as (opened, _):
        return opened.num_row_groups
    return 1
