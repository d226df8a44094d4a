"""A hash of an Arrow table's values, which does not depend on how the rows are stored or batched."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

_BYTES_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
_LIST_TESTS = (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list)


def hash_batches(batches: Iterable[pa.RecordBatch]) -> str:
    """Return the SHA-256 of the column names and the values, in the order of the rows."""
    hasher = _Hasher()
    for batch in batches:
        for name, column in zip(batch.column_names, batch.columns, strict=True):
            hasher.add((name,), column)
    return hasher.hexdigest()


class _Hasher:
    """Hashes each column's nulls, lengths and values apart, so that the ends of batches leave no mark."""

    def __init__(self) -> None:
        self._streams: dict[tuple[str, ...], hashlib._Hash] = defaultdict(hashlib.sha256)

    def hexdigest(self) -> str:
        digests = sorted((path, stream.hexdigest()) for path, stream in self._streams.items())
        return hashlib.sha256(json.dumps(digests).encode()).hexdigest()

    def add(self, path: tuple[str, ...], array: pa.Array) -> None:
        if isinstance(array, pa.ExtensionArray):
            array = array.storage
        self._streams[*path, "nulls"].update(array.is_null().to_numpy(zero_copy_only=False))
        if array.null_count:
            array = array.drop_null()  # what lies under a null is arbitrary
        if not len(array):
            return
        if isinstance(array, pa.StructArray):
            for name, child in zip(array.type.names, array.flatten(), strict=True):
                self.add((*path, name), child)
        elif any(is_list(array.type) for is_list in _LIST_TESTS):
            self._add_lengths(path, array.value_lengths().to_numpy())
            self.add((*path, "items"), array.flatten())
        elif array.type in _BYTES_TYPES:
            self._add_bytes(path, array.cast(pa.large_binary()))
        elif pa.types.is_integer(array.type) or pa.types.is_floating(array.type):
            self._streams[*path, str(array.type)].update(array.to_numpy())
        else:
            for value in array.to_pylist():
                self._streams[*path, "other"].update(f"{value!a}\n".encode())

    def _add_bytes(self, path: tuple[str, ...], array: pa.LargeBinaryArray) -> None:
        _, offset_buffer, data = array.buffers()
        offsets = np.frombuffer(offset_buffer, np.int64, count=len(array) + 1, offset=8 * array.offset)
        self._add_lengths(path, np.diff(offsets))
        if offsets[-1] > offsets[0]:
            self._streams[*path, "bytes"].update(memoryview(data)[offsets[0] : offsets[-1]])

    def _add_lengths(self, path: tuple[str, ...], lengths: np.ndarray) -> None:
        self._streams[*path, "lengths"].update(lengths.astype("<i8").tobytes())
