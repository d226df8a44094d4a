"""Tar, Parquet and Arrow files, whose audio is read in place. Nothing is ever unpacked to disk."""

import io
import tarfile
import zlib
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import BinaryIO, NamedTuple, cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile

from klaam_pipeline.audio.decode import SAMPLE_RATE, stream_array
from klaam_pipeline.errors import InputError
from klaam_pipeline.segment import Member

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")
MAX_MEMBER_TEXT_BYTES = 2**24
MAX_COMPRESSED_MEMBER_BYTES = 2**30  # such a member is decoded from memory
MAX_TAR_GROWTH = 100  # times its own size, beyond one such member; audio hardly compresses
RATE_COLUMNS = ("sampling_rate", "sample_rate", "sr")  # of samples that are a bare list
_TAR_ERRORS = (tarfile.TarError, EOFError, zlib.error, OSError)


class ContainerError(InputError):
    """A tar, Parquet or Arrow file that cannot be read to its end."""


class AudioCell(NamedTuple):
    """A row's audio: an Audio feature, a file's bytes, `{"array", "sampling_rate"}`, or a bare list."""

    content: pa.Scalar
    rate: pa.Scalar | None = None  # of a bare list

    def as_file(self) -> bytes:
        """Return the audio as a file, which is empty if the cell holds none."""
        if self.rate is not None:
            return _samples_as_wav(self.content, self.rate)
        if holds_samples(self.content.type) and self.content.is_valid:
            return _samples_as_wav(self.content["array"], self.content["sampling_rate"])
        value = self.content.as_py()
        return (value.get("bytes") if isinstance(value, dict) else value) or b""


def list_tar(file: Path, text_suffixes: tuple[str, ...] = ()) -> Iterator[tuple[Member, bytes]]:
    """Yield each member, with its content if it has one of `text_suffixes`. Damage raises ContainerError."""
    try:
        with tarfile.open(file) as tar:
            is_compressed = _is_compressed(tar)
            for number, info in enumerate(tar):
                if is_compressed:
                    _require_bounded_growth(file, info)
                name = PurePosixPath(info.name)
                if not info.isreg() or info.issparse() or name.name.startswith("."):
                    continue
                member = Member(
                    group=0 if is_compressed else number,
                    position=info.offset_data,
                    name="/".join(part for part in name.parts if part not in ("/", "..")),
                    size=info.size,
                )
                is_text = info.name.lower().endswith(text_suffixes) and info.size <= MAX_MEMBER_TEXT_BYTES
                content = _open_tar_member(tar, member).read() if is_text else b""
                yield member, content
            # tarfile does not notice a file that is truncated between two members.
            tar.fileobj.seek(tar.offset)
            if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it is cut short")
    except _TAR_ERRORS as error:
        raise ContainerError(str(error).splitlines()[0].rstrip(":")) from error


def open_members(file: Path, members: Sequence[Member]) -> Generator[BinaryIO, None, None]:
    """Open members, which must be in their stored order. Each can be read until the next is opened."""
    try:
        if not members[0].column:
            yield from _tar_members(file, members)
        elif file.suffix == ".arrow":
            yield from _arrow_cells(file, members)
        else:
            yield from _parquet_cells(file, members)
    except (*_TAR_ERRORS, pa.ArrowException) as error:
        raise ContainerError(str(error).splitlines()[0]) from error


def map_arrow_file(file: Path, *, validate: bool = False) -> pa.Table:
    """Return a memory-mapped Arrow stream file. `validate` checks its offsets and text, and not its audio."""
    try:
        with pa.memory_map(str(file)) as mapped:
            table = pa.ipc.open_stream(mapped).read_all()
        table.validate(full=validate)
    except (OSError, pa.ArrowException) as error:
        raise ContainerError(str(error).splitlines()[0]) from error
    return table


def holds_samples(data_type: pa.DataType) -> bool:
    """Tell whether a column's cells are `{"array", "sampling_rate"}`, both of them numbers."""
    if not pa.types.is_struct(data_type) or not {"array", "sampling_rate"} <= set(data_type.names):
        return False
    return is_sample_list(data_type.field("array").type) and _is_number(data_type.field("sampling_rate").type)


def is_sample_list(array_type: pa.DataType) -> bool:
    """Tell whether cells are lists of numbers, or a list of those for each channel."""
    sample_type = getattr(array_type, "storage_type", array_type)  # Array2D is an extension of nested lists
    if not hasattr(sample_type, "value_type"):
        return False
    while hasattr(sample_type, "value_type"):
        sample_type = sample_type.value_type
    return pa.types.is_floating(sample_type) or pa.types.is_signed_integer(sample_type)


def _is_number(data_type: pa.DataType) -> bool:
    return pa.types.is_integer(data_type) or pa.types.is_floating(data_type)


def audio_columns(schema: pa.Schema, column: str) -> list[str]:
    """Return a column of audio, and after it that of its sample rate if it is a bare list and has one."""
    rates = [name for name in RATE_COLUMNS if name in schema.names and _is_number(schema.field(name).type)]
    return [column, *rates[:1]] if is_sample_list(schema.field(column).type) else [column]


def _tar_members(file: Path, members: Sequence[Member]) -> Iterator[BinaryIO]:
    with tarfile.open(file) as tar:
        for member in members:
            # Decoders seek back and forth, and each seek back would inflate a compressed tar from its start.
            with _open_tar_member(tar, member) as content:
                if _is_compressed(tar) or member.position + member.size > file.stat().st_size:
                    yield io.BytesIO(content.read())  # reading a truncated member raises
                else:
                    yield content


def _require_bounded_growth(file: Path, info: tarfile.TarInfo) -> None:
    """Refuse a compressed tar by a member's header, before that member is inflated."""
    max_bytes = MAX_COMPRESSED_MEMBER_BYTES + MAX_TAR_GROWTH * file.stat().st_size
    if info.size > MAX_COMPRESSED_MEMBER_BYTES or info.offset_data + info.size > max_bytes:
        raise InputError(
            f"{file}: expands past the limit of {MAX_COMPRESSED_MEMBER_BYTES:,} bytes for a member, or of "
            f"{MAX_TAR_GROWTH} times its size; check it, and unpack it"
        )


def _is_compressed(tar: tarfile.TarFile) -> bool:
    return not isinstance(tar.fileobj, io.BufferedReader)


def _open_tar_member(tar: tarfile.TarFile, member: Member) -> BinaryIO:
    info = tarfile.TarInfo(member.name)
    info.offset_data = member.position
    info.size = member.size
    return cast(BinaryIO, tar.extractfile(info))


def _parquet_cells(file: Path, members: Sequence[Member]) -> Iterator[BinaryIO]:
    # Buffered, so that a row group of gigabytes is not read at once.
    with pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False) as parquet:
        group = None
        for member in members:
            if member.group != group:
                group = member.group
                cells = enumerate(cells_of_row_group(parquet, group, member.column))
                position = None
            while position != member.position:
                position, cell = next(cells)
            yield io.BytesIO(cell.as_file())


def cells_of_row_group(parquet: pq.ParquetFile, group: int, column: str) -> Iterator[AudioCell]:
    """Yield each row's audio. Few rows are read at once, since each may be a whole recording."""
    columns = audio_columns(parquet.schema_arrow, column)
    for batch in parquet.iter_batches(batch_size=4, row_groups=[group], columns=columns, use_threads=False):
        yield from (cell_at(batch, row, columns) for row in range(len(batch)))


def cell_at(table: pa.Table | pa.RecordBatch, row: int, columns: Sequence[str]) -> AudioCell:
    """Return a row's audio. `columns` are those of `audio_columns`."""
    return AudioCell(*(table[name][row] for name in columns))


def _arrow_cells(file: Path, members: Sequence[Member]) -> Iterator[BinaryIO]:
    table = map_arrow_file(file)
    columns = audio_columns(table.schema, members[0].column)
    for member in members:
        yield io.BytesIO(cell_at(table, member.position, columns).as_file())


def _samples_as_wav(array: pa.Scalar, rate: pa.Scalar) -> bytes:
    """Return an array as a 16 kHz file. It is empty if the array has no shape or no rate that audio has."""
    if not (array.is_valid and rate.is_valid):
        return b""
    if isinstance(array, pa.ExtensionScalar):
        array = array.value
    samples = array.values.to_numpy(zero_copy_only=False)
    try:
        if samples.dtype == object:  # a list for each channel, or for each frame
            samples = np.stack(samples)
        mono = np.concatenate(list(stream_array(samples, rate.as_py())))
    except ValueError:
        return b""
    buffer = io.BytesIO()
    soundfile.write(buffer, mono, SAMPLE_RATE, format="WAV", subtype="FLOAT")
    return buffer.getvalue()
