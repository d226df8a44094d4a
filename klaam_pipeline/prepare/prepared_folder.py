"""A prepared folder: what `datasets.load_from_disk` opens, with a manifest and the rejected rows."""

import json
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import repeat
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import Audio, DatasetDict, DatasetInfo, Features
from datasets.config import DATASET_INFO_FILENAME
from pydantic import TypeAdapter

from klaam_pipeline.audio import SAMPLE_RATE, AudioError, Samples, from_flac
from klaam_pipeline.audio.archives import map_arrow_file
from klaam_pipeline.corpora.formats.arrow import SPLITS_NAME, STATE_NAME
from klaam_pipeline.corpora.splits import SPLITS
from klaam_pipeline.errors import InputError
from klaam_pipeline.run_layout import MANIFEST_NAME, PSEUDO_LABELS_NAME, REJECTED_NAME, REPORT_NAME, is_run
from klaam_pipeline.segment import Rejection
from klaam_pipeline.storage import outputs
from klaam_pipeline.storage.atomic import write_json
from klaam_pipeline.storage.fingerprints import checksum_file
from klaam_pipeline.storage.outputs import write_json_lines
from klaam_pipeline.storage.records import (
    DAMAGE_ERRORS,
    read_record,
    reporting_damage,
)

FORMAT_VERSION = 1
_PREPARE_AGAIN = "run prepare again to repair it, or copy the folder again"
FINGERPRINTS_NAME = "klaam_fingerprints.ipc"  # in each split's folder
ORIGINS_NAME = "klaam_origins.ipc"  # there too
ORIGINS_SCHEMA = pa.schema({"file": pa.string(), "line": pa.int64(), "source_rate": pa.int32()})

SAMPLE_ORDER_NAME = "klaam_sample_order.f64"  # in the folder of train
_TOP_NAMES = (MANIFEST_NAME, REJECTED_NAME, REPORT_NAME, SPLITS_NAME)
# What `prepare` writes for a split, and what `map` and `filter` cache beside that.
_SPLIT_FILES = (
    STATE_NAME,
    DATASET_INFO_FILENAME,
    FINGERPRINTS_NAME,
    ORIGINS_NAME,
    SAMPLE_ORDER_NAME,
    "data-*-of-*.arrow",
    "cache-*.arrow",
)


@dataclass(frozen=True)
class Manifest:
    """Where a prepared folder came from, and what it holds."""

    source: str  # a path or a Hub id
    name: str
    format: str
    min_seconds: float
    max_seconds: float
    fingerprint: str  # its cache key
    clips: dict[str, int]  # by split
    seconds: dict[str, float]  # by split
    notes: list[str]  # what was changed or noticed on the way
    checksums: dict[str, str] = field(default_factory=dict)  # of the splits' files, by their paths
    uncorrected_fingerprint: str = ""  # if corrections were applied, its cache key without them
    is_reselected: bool = False  # whether the releases before these rules may have read other clips
    format_version: int = FORMAT_VERSION


def is_prepared(folder: Path) -> bool:
    return (folder / MANIFEST_NAME).is_file()


def read_manifest(folder: Path) -> Manifest:
    file = folder / MANIFEST_NAME
    advice = f"remove {folder} and prepare it again"
    stored = read_record(file, FORMAT_VERSION, advice)
    with reporting_damage(file, advice):
        return TypeAdapter(Manifest).validate_python(stored)


def read_rejections(folder: Path) -> list[Rejection]:
    file = folder / REJECTED_NAME
    try:
        return [Rejection.from_json(json.loads(line)) for line in file.read_bytes().splitlines() if line]
    except (OSError, *DAMAGE_ERRORS) as error:
        raise InputError(f"{file}: is missing or damaged; {_PREPARE_AGAIN}") from error


def find_damage(folder: Path) -> str | None:
    """Return a message that names a missing, truncated or malformed file, if the folder has one."""
    clips_by_split = read_manifest(folder).clips
    file = folder / SPLITS_NAME
    try:
        if set(json.loads(file.read_bytes())["splits"]) != clips_by_split.keys():
            return f"{file}: does not list the folder's splits"
        for split, clips in clips_by_split.items():
            file = folder / split / DATASET_INFO_FILENAME
            Features.from_dict(json.loads(file.read_bytes())["features"])
            file = folder / split / STATE_NAME
            shards = shards_of(folder / split)
            rows = 0
            for file in shards:
                rows += len(map_arrow_file(file))
            if rows != clips:  # a shard that ends between two batches still opens
                return f"{folder / split}: has {rows:,} of its {clips:,} clips"
        file = folder / REJECTED_NAME
        read_rejections(folder)
    except (OSError, *DAMAGE_ERRORS):
        return f"{file}: is {'damaged' if file.exists() else 'missing'}"
    return None


def require_replaceable(folder: Path, *, overwrite: bool) -> None:
    """Refuse an output folder in which preparing would replace someone's files."""
    if folder.is_file():
        raise InputError(f"{folder}: is a file; give a folder")
    if is_run(folder) or (folder / PSEUDO_LABELS_NAME).exists():
        raise InputError(f"{folder}: holds a run or labels; give the clips a folder of their own")
    for file in filter(Path.is_file, (folder / split for split in SPLITS)):
        raise InputError(f"{file}: is a file, where a split's folder is to be; move it, or write elsewhere")
    in_the_way = set(_files_of(folder, SPLITS)).difference(written_files(folder))
    if is_prepared(folder) and find_damage(folder) is None:  # damage is repaired, and is no edit
        in_the_way.update(outputs.existing(folder, (REJECTED_NAME, REPORT_NAME)))
    if is_prepared(folder) and not overwrite:
        in_the_way.update(edited_files(folder))
    outputs.require_replaceable(sorted(in_the_way), overwrite=overwrite)


def edited_files(folder: Path) -> list[Path]:
    """Return the files of a prepared folder's splits that someone has changed. This reads all the clips."""
    manifest = read_manifest(folder)
    resaved = [split for split in manifest.clips if is_resaved(folder / split)]
    if resaved:
        return [file for file in _files_of(folder, resaved) if file.parent != folder]
    if find_damage(folder):
        return []
    files = {folder / name: checksum for name, checksum in manifest.checksums.items()}
    return [file for file in written_files(folder) if file in files and checksum_file(file) != files[file]]


def is_resaved(split_folder: Path) -> bool:
    """Tell whether `save_to_disk` has put other rows in the place of a split's own."""
    try:
        fingerprint = json.loads((split_folder / STATE_NAME).read_bytes())["_fingerprint"]
    except (OSError, *DAMAGE_ERRORS):
        return False
    return not str(fingerprint).endswith(f"-{split_folder.name}")  # as `write_split` makes it


def written_files(folder: Path) -> list[Path]:
    """Return the files of the preparation that a folder holds, if it holds one."""
    return _files_of(folder, read_manifest(folder).clips) if is_prepared(folder) else []


def _files_of(folder: Path, splits: Iterable[str]) -> list[Path]:
    known_splits = [split for split in splits if split in SPLITS]
    return outputs.existing(
        folder, [*_TOP_NAMES, *(f"{split}/{name}" for split in known_splits for name in _SPLIT_FILES)]
    )


def update_messages(folder: Path, rejections: Sequence[Rejection]) -> None:
    """Bring the stored messages of these rows up to date.

    A row may be edited and still be rejected for the same reason. The cache key then stays the same.
    """
    if not rejections:
        return
    stored = read_rejections(folder)
    unstored = set(rejections).difference(stored)
    ledgers = outputs.Ledgers()
    if not unstored or ledgers.is_foreign(folder / REJECTED_NAME):
        return
    by_row = {_row_key(rejection): rejection for rejection in unstored}
    updated = [by_row.get(_row_key(rejection), rejection) for rejection in stored]
    with suppress(OSError):  # the folder may lie on a disk that is only for reading
        write_json_lines(folder / REJECTED_NAME, map(Rejection.to_json, updated))
        if not ledgers.is_foreign(folder / REPORT_NAME):
            (folder / REPORT_NAME).unlink(missing_ok=True)  # it quotes the messages


def _row_key(rejection: Rejection) -> Rejection:
    return replace(rejection, message="", rows=())


def require_sound(folder: Path) -> None:
    if damage := find_damage(folder):
        raise InputError(f"{damage}; {_PREPARE_AGAIN}")


def load(folder: Path) -> DatasetDict:
    """Open a prepared folder's splits, memory-mapped."""
    require_sound(folder)
    try:
        return DatasetDict.load_from_disk(str(folder))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder}: is damaged ({error!r}); remove it and prepare it again") from error


def shards_of(split_folder: Path) -> list[Path]:
    """Return a split's Arrow files, in order."""
    state = json.loads((split_folder / STATE_NAME).read_bytes())
    return [split_folder / entry["filename"] for entry in state["_data_files"]]


def write_origins(split_folder: Path, origins: pa.Table) -> None:
    """Store where each clip was read from, and the sample rate that its recording had."""
    with pa.ipc.new_stream(str(split_folder / ORIGINS_NAME), ORIGINS_SCHEMA) as writer:
        writer.write_table(origins, max_chunksize=10_000)


def read_origins(split_folder: Path) -> Iterator[dict[str, Any]]:
    """Yield what `write_origins` stored. An earlier release's folder, or an edited one, gives empty rows."""
    if not is_resaved(split_folder):
        with suppress(OSError, pa.ArrowException), pa.OSFile(str(split_folder / ORIGINS_NAME)) as file:
            for batch in pa.ipc.open_stream(file):
                yield from batch.to_pylist()
    yield from repeat(dict.fromkeys(ORIGINS_SCHEMA.names))


def decode_clip(clip_id: str, flac: bytes, first: int = 0, count: int | None = None) -> Samples:
    """Return the samples of a prepared clip, or some of them, or raise an error that names it."""
    try:
        return from_flac(flac, first, count)
    except AudioError as error:
        raise InputError(
            f"{clip_id}: this clip's audio is damaged in its prepared folder ({error}); remove that folder, "
            "and prepare it again"
        ) from None


def write_split(folder: Path, shards: list[Path], schema: pa.Schema, fingerprint: str) -> None:
    """Make Arrow files the shards of a split. Dataset.save_to_disk would copy them all once more."""
    folder.mkdir()
    names = [f"data-{number:05d}-of-{len(shards):05d}.arrow" for number in range(len(shards))]
    for shard, name in zip(shards, names, strict=True):
        try:
            (folder / name).hardlink_to(shard)
        except OSError:  # a file system without links
            shutil.copyfile(shard, folder / name)
    # Decoding through datasets needs torchcodec, so rows hold the FLAC bytes as they are.
    features = Features({**Features.from_arrow_schema(schema), "audio": Audio(SAMPLE_RATE, decode=False)})
    DatasetInfo(features=features).write_to_directory(str(folder))
    state: dict[str, object] = {
        "_data_files": [{"filename": name} for name in names],
        "_fingerprint": f"{fingerprint[:16]}-{folder.name}",
        "_format_columns": None,
        "_format_kwargs": {},
        "_format_type": None,
        "_output_all_columns": False,
        "_split": folder.name,
    }
    write_json(folder / STATE_NAME, state)


def write_metadata(folder: Path, manifest: Manifest, rejections: list[Rejection]) -> None:
    """Write the files beside the splits. The manifest comes last, since it marks the folder as prepared."""
    write_json_lines(folder / REJECTED_NAME, map(Rejection.to_json, rejections))
    write_json(folder / SPLITS_NAME, {"splits": list(manifest.clips)})
    files = [file for file in _files_of(folder, manifest.clips) if file.parent != folder]
    checksums = {file.relative_to(folder).as_posix(): checksum_file(file) for file in sorted(files)}
    write_json(folder / MANIFEST_NAME, asdict(replace(manifest, checksums=checksums)))
