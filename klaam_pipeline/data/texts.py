"""Many texts in a mapped file, where a list of strings would take hundreds of bytes of memory for each."""

import mmap
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import pyarrow as pa

from klaam_pipeline.sampling.bucketing import Rows

_AT_ONCE = 8_192


def iterate(values: pa.ChunkedArray, rows: Rows | None = None) -> Iterator[Any]:
    """Yield a column's values, or those of some rows, with only a few in memory at a time."""
    for start in range(0, len(values if rows is None else rows), _AT_ONCE):
        part = values.slice(start, _AT_ONCE) if rows is None else take(values, rows[start : start + _AT_ONCE])
        yield from part.to_pylist()


def take(values: pa.ChunkedArray, rows: Rows) -> pa.ChunkedArray:
    """Return some rows. Arrow would first join all the chunks, so it is given only those that it needs."""
    first, last = (int(rows.min()), int(rows.max())) if len(rows) else (0, -1)
    return values.slice(first, last + 1 - first).take(rows - first)


class MappedTexts(Sequence[str]):
    """A list of texts that can only be read."""

    def __init__(self, values: pa.ChunkedArray, rows: Rows | None = None) -> None:
        self._values = values
        self._rows = rows

    @classmethod
    def write(cls, texts: Iterable[str], folder: Path) -> "MappedTexts":
        """Put texts into a file that has no name, and so lasts only as long as they are in use."""
        folder.mkdir(parents=True, exist_ok=True)
        schema = pa.schema({"text": pa.string()})
        remaining = iter(texts)
        with TemporaryFile(dir=folder) as file:
            with pa.ipc.new_stream(file, schema) as writer:
                while part := list(islice(remaining, _AT_ONCE)):
                    writer.write_batch(pa.record_batch([part], schema=schema))
            file.flush()
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return cls(pa.ipc.open_stream(pa.py_buffer(mapped)).read_all()["text"])

    def select(self, rows: Rows) -> "MappedTexts":
        return MappedTexts(self._values, rows if self._rows is None else self._rows[rows])

    def __len__(self) -> int:
        return len(self._values if self._rows is None else self._rows)

    def __getitem__(self, index: Any) -> Any:
        return self._values[index if self._rows is None else int(self._rows[index])].as_py()

    def __iter__(self) -> Iterator[str]:
        return iterate(self._values, self._rows)
