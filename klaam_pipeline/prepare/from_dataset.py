"""Saving a `datasets.Dataset` below the cache, so that it serves wherever a corpus's path does."""

import hashlib
import json
import logging
import os
import shutil
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset, DatasetDict, IterableDataset, IterableDatasetDict

from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.corpora.audio_index import is_audio
from klaam_pipeline.corpora.formats import arrow
from klaam_pipeline.corpora.parsing.arrow_layout import find_layout, implied_label_column
from klaam_pipeline.corpora.splits import canonical_split
from klaam_pipeline.errors import InputError
from klaam_pipeline.prepare import prepared_folder, unheard
from klaam_pipeline.storage import locks
from klaam_pipeline.storage.atomic import atomic_write, write_json
from klaam_pipeline.storage.cache import InUse, cache_folder
from klaam_pipeline.storage.fingerprints import digest_value

logger = logging.getLogger(__name__)

_DATA_NAME = "data.arrow"
_TOP_FOLDER = "."  # where a single Dataset lies, so that no split's name gets into its ids
_ROWS_AT_ONCE = 1000  # views of the dataset's memory, and no copies
_BATCH_BYTES = 2**24
_BYTES_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
_LIST_TESTS = (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list)


def as_corpus_folder(
    dataset: Dataset | DatasetDict,
    cache_dir: str | os.PathLike[str] | None,
    options: CorpusOptions | None = None,
) -> Path:
    """Return a folder that holds a dataset's rows, and that can be read as a corpus.

    The folder is named by the rows' values, so it is written once, by the first process that asks for it.
    A single Dataset becomes the folder's only split, which serves for training and for evaluation.

    Args:
        dataset: Rows with audio and text. Audio that is given by path is not copied.
        cache_dir: The folder to write below. By default it is Hugging Face's cache.
        options: How the folder will be read. With them, a missing column is reported before any copying.

    Raises:
        InputError: It is no Dataset or DatasetDict, it has no rows, or it lacks a column that `options` need.
    """
    splits = _splits_of(dataset)
    if options is not None:
        for rows in splits.values():
            table = rows.data.table
            labels = options.label_column or implied_label_column(
                table.schema, options, table.slice(0, 100).select
            )
            find_layout(Path("the dataset"), table.schema, replace(options, label_column=labels))
    hashes = {name: hash_batches(_batches(rows)) for name, rows in splits.items()}
    working_dir = str(Path.cwd()) if any(map(_has_relative_paths, splits.values())) else None
    lost = {name: rows for name, clips in splits.items() if (rows := _unheard_rows(clips))}
    contents = {"splits": hashes, "working_dir": working_dir, **({"unheard": lost} if lost else {})}
    name = f"dataset-{digest_value(contents)[:16]}"
    folder = cache_folder(cache_dir).absolute() / name
    in_use = InUse(folder)
    if not folder.exists():  # it appears whole, so finding it needs no lock
        with locks.holding(folder.with_name(f".{name}.lock")):
            if not folder.exists():
                _write_folder(folder, splits, hashes, working_dir, lost)
    weakref.finalize(next(iter(splits.values())), in_use.close)
    return folder


def _splits_of(dataset: Dataset | DatasetDict) -> dict[str, Dataset]:
    """Return the splits that have rows, by the names of their folders."""
    if isinstance(dataset, IterableDataset | IterableDatasetDict):
        raise InputError(
            "the dataset is an IterableDataset, whose rows cannot be counted or indexed; load it without "
            "streaming=True, or copy it with Dataset.from_generator"
        )
    splits = _by_folder_name(dataset) if isinstance(dataset, DatasetDict) else {_TOP_FOLDER: dataset}
    for rows in splits.values():
        if not isinstance(rows, Dataset):
            raise InputError(
                f"the corpus is a {type(rows).__name__}; give a path, a Hub id, a Dataset or a DatasetDict"
            )
        if rows.format["type"] == "custom":
            logger.warning("the dataset's transform is not applied; use map instead of set_transform")
    splits = {name: rows for name, rows in splits.items() if len(rows)}
    if not splits:
        raise InputError("the dataset has no rows; check the filters that made it")
    return splits


def _by_folder_name(dataset: DatasetDict) -> dict[str, Dataset]:
    by_key = {str(key): rows for key, rows in dataset.items()}
    splits: dict[str, Dataset] = {}
    for key in arrow.splits_to_read(sorted(by_key), "the dataset"):
        name = canonical_split(key) or "train"
        if name in splits:  # as with test.clean and test.other
            name = f"{name}-{len(splits)}"
        splits[name] = by_key[key]
    return splits


def _unheard_rows(dataset: Dataset) -> list[dict[str, Any]]:
    """Return the rows without usable audio, if a dataset is a whole prepared dev or test split."""
    folders = {Path(file["filename"]).parent for file in dataset.cache_files}
    if len(folders) != 1:
        return []
    (split_folder,) = folders
    folder, split = split_folder.parent, split_folder.name
    if split == "train" or not prepared_folder.is_prepared(folder):
        return []
    is_whole = prepared_folder.read_manifest(folder).clips.get(split) == len(dataset)
    return unheard.rows_of(prepared_folder.read_rejections(folder), [split]) if is_whole else []


def _tables(dataset: Dataset) -> Iterator[pa.Table]:
    """Yield the rows as they are stored, in the dataset's order. No audio is decoded."""
    return dataset.with_format("arrow").iter(_ROWS_AT_ONCE)


def _batches(dataset: Dataset) -> Iterator[pa.RecordBatch]:
    """Yield the rows in batches. A shuffled dataset's come one by one, and are joined up to a size."""
    pending: list[pa.RecordBatch] = []
    pending_bytes = 0
    for table in _tables(dataset):
        for batch in table.to_batches():
            batch_bytes = batch.nbytes
            if pending and pending_bytes + batch_bytes > _BATCH_BYTES:
                yield _joined(pending)
                pending = []
                pending_bytes = 0
            pending.append(batch)
            pending_bytes += batch_bytes
    if pending:
        yield _joined(pending)


def _joined(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    return batches[0] if len(batches) == 1 else pa.concat_batches(batches)


def _has_relative_paths(dataset: Dataset) -> bool:
    """Tell whether any column names an audio file by a path that starts at the working directory."""
    for table in _tables(dataset):
        for column in table.columns:
            for path in _possible_paths(column):
                is_relative = is_audio(path) and not Path(path).is_absolute()
                if is_relative and os.path.isfile(path):  # noqa: PTH113, Path.is_file raises on overlong names
                    return True
    return False


def _possible_paths(column: pa.ChunkedArray) -> list[str]:
    field_names = column.type.names if pa.types.is_struct(column.type) else []
    if "path" in field_names:
        paths = pc.struct_field(column, "path")
        content = "array" if "array" in field_names else "bytes"
        if content in field_names:  # beside the audio itself, a path is only a name
            paths = paths.filter(pc.struct_field(column, content).is_null())
        column = paths
    if column.type in (pa.string(), pa.large_string()):
        return column.drop_null().to_pylist()
    return []


def _write_folder(
    folder: Path,
    splits: dict[str, Dataset],
    hashes: dict[str, str],
    working_dir: str | None,
    lost: dict[str, list[dict[str, Any]]],
) -> None:
    """Write the files of `save_to_disk` that the arrow format reads, and rename them into place.

    `save_to_disk` itself would copy a long recording into each row that names it.
    """
    draft = folder.with_name(f".{folder.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)  # what a killed process left
    try:
        for name, rows in splits.items():
            (draft / name).mkdir(parents=True, exist_ok=True)
            _write_rows(draft / name / _DATA_NAME, rows)
            state = {
                "_data_files": [{"filename": _DATA_NAME}],
                "_fingerprint": hashes[name],
                arrow.WORKING_DIR_KEY: working_dir,
                arrow.UNHEARD_KEY: lost.get(name, []),
            }
            write_json(draft / name / arrow.STATE_NAME, state)
        if _TOP_FOLDER not in splits:
            write_json(draft / arrow.SPLITS_NAME, {"splits": list(splits)})
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _write_rows(file: Path, dataset: Dataset) -> None:
    with (
        atomic_write(file) as partial_file,
        pa.OSFile(os.fspath(partial_file), "wb") as sink,
        pa.ipc.new_stream(sink, dataset.data.schema) as writer,
    ):
        for batch in _batches(dataset):
            writer.write_batch(batch)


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
