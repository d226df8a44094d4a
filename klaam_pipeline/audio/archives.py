"""Tar and Parquet files, whose audio is read in place. Nothing is ever unpacked to disk."""

import io
import tarfile
import zlib
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import BinaryIO, cast

import pyarrow as pa
import pyarrow.parquet as pq

from klaam_pipeline.errors import InputError
from klaam_pipeline.segment import Member

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")
MAX_MEMBER_TEXT_BYTES = 2**24
_TAR_FAULTS = (tarfile.TarError, EOFError, zlib.error, OSError)


class ContainerError(InputError):
    """A tar or Parquet file that cannot be read to its end."""


def list_tar(file: Path, text_suffixes: tuple[str, ...] = ()) -> Iterator[tuple[Member, bytes]]:
    """Each member, with its content if it has one of `text_suffixes`, up to any damage."""
    try:
        with tarfile.open(file) as tar:
            seekable = isinstance(tar.fileobj, io.BufferedReader)
            for number, info in enumerate(tar):
                name = PurePosixPath(info.name)
                if not info.isreg() or info.issparse() or name.name.startswith("."):
                    continue
                inside = "/".join(part for part in name.parts if part not in ("/", ".."))
                member = Member(number if seekable else 0, info.offset_data, inside, size=info.size)
                wanted = info.name.lower().endswith(text_suffixes) and info.size <= MAX_MEMBER_TEXT_BYTES
                yield member, _open_tar_member(tar, member).read() if wanted else b""
            # tarfile takes a file that stops between two members for whole.
            tar.fileobj.seek(tar.offset)
            if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it is cut short")
    except _TAR_FAULTS as error:
        raise ContainerError(str(error).splitlines()[0].rstrip(":")) from error


def open_members(file: Path, members: Sequence[Member]) -> Generator[BinaryIO, None, None]:
    """Members in the order given, which must be the stored one. Each is valid until the next."""
    try:
        yield from _parquet_cells(file, members) if members[0].column else _tar_members(file, members)
    except (*_TAR_FAULTS, pa.ArrowException) as error:
        raise ContainerError(str(error).splitlines()[0]) from error


def _tar_members(file: Path, members: Sequence[Member]) -> Iterator[BinaryIO]:
    with tarfile.open(file) as tar:
        for member in members:
            # Decoders seek back and forth, and each seek back would inflate a compressed tar from its start.
            with _open_tar_member(tar, member) as content:
                whole = (
                    isinstance(tar.fileobj, io.BufferedReader)
                    and member.position + member.size <= file.stat().st_size
                )
                yield content if whole else io.BytesIO(content.read())


def _open_tar_member(tar: tarfile.TarFile, member: Member) -> BinaryIO:
    info = tarfile.TarInfo(member.name)
    info.offset_data, info.size = member.position, member.size
    return cast(BinaryIO, tar.extractfile(info))


def _parquet_cells(file: Path, members: Sequence[Member]) -> Iterator[BinaryIO]:
    # Buffered, so that a row group of gigabytes is not read at once.
    with pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False) as parquet:
        group = position = None
        for member in members:
            if member.group != group:
                group = member.group
                batches = parquet.iter_batches(
                    8, row_groups=[group], columns=[member.column], use_threads=False
                )
                cells, position = enumerate(cell for batch in batches for cell in batch.column(0)), None
            while position != member.position:
                position, cell = next(cells)
            value = cell.as_py()
            yield io.BytesIO((value.get("bytes") if isinstance(value, dict) else value) or b"")
