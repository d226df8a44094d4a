"""A prepared folder: what `datasets.load_from_disk` opens, with a manifest and the rejected rows."""

import json
import os
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import pyarrow as pa
from datasets import Audio, DatasetDict, DatasetInfo, Features
from datasets.config import DATASET_INFO_FILENAME, HF_CACHE_HOME
from pydantic import TypeAdapter

from klaam_pipeline.audio import SAMPLE_RATE, AudioError, Samples, from_flac
from klaam_pipeline.audio.archives import map_arrow_file
from klaam_pipeline.corpora.formats.arrow import SPLITS_NAME, STATE_NAME
from klaam_pipeline.corpora.source import MANIFEST_NAME
from klaam_pipeline.corpora.splits import SPLITS
from klaam_pipeline.errors import InputError
from klaam_pipeline.files import is_partial_write, write_json, write_json_lines
from klaam_pipeline.format_version import require_readable_version
from klaam_pipeline.run_layout import REPORT_NAME
from klaam_pipeline.segment import Rejection

FORMAT_VERSION = 1
REJECTED_NAME = "rejected.jsonl"
_PREPARE_AGAIN = "run prepare again to repair it, or copy the folder again"
# What `prepare` writes, and what `map` and `filter` cache beside it.
_TOP_NAMES = (MANIFEST_NAME, REJECTED_NAME, REPORT_NAME, SPLITS_NAME, *SPLITS)
_SPLIT_FILE = re.compile(rf"{STATE_NAME}|{DATASET_INFO_FILENAME}|(data-\d+-of-\d+|cache-\w+)\.arrow")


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
    format_version: int = FORMAT_VERSION


def cache_folder(cache_dir: str | os.PathLike[str] | None) -> Path:
    """Return the folder that holds what is cached, below `cache_dir` or Hugging Face's cache."""
    return Path(cache_dir or HF_CACHE_HOME, "klaam_pipeline").expanduser()


def is_prepared(folder: Path) -> bool:
    return (folder / MANIFEST_NAME).is_file()


def read_manifest(folder: Path) -> Manifest:
    file = folder / MANIFEST_NAME
    damaged = InputError(f"{file}: is damaged; remove {folder} and prepare it again")
    try:
        stored = json.loads(file.read_bytes())
        version = int(stored["format_version"])
    except (ValueError, KeyError, TypeError) as error:
        raise damaged from error
    require_readable_version(file, version, FORMAT_VERSION)
    try:
        return TypeAdapter(Manifest).validate_python(stored)
    except ValueError as error:
        raise damaged from error


def read_rejections(folder: Path) -> list[Rejection]:
    file = folder / REJECTED_NAME
    try:
        return [Rejection.from_json(json.loads(line)) for line in file.read_bytes().splitlines() if line]
    except (OSError, ValueError, KeyError, TypeError) as error:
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
            shards = [
                file.with_name(entry["filename"]) for entry in json.loads(file.read_bytes())["_data_files"]
            ]
            rows = 0
            for file in shards:
                rows += len(map_arrow_file(file))
            if rows != clips:  # a shard that ends between two batches still opens
                return f"{folder / split}: has {rows:,} of its {clips:,} clips"
        file = folder / REJECTED_NAME
        read_rejections(folder)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return f"{file}: is {'damaged' if file.exists() else 'missing'}"
    return None


def require_replaceable(folder: Path) -> None:
    """Refuse an output folder that holds anything but an earlier preparation."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise InputError(f"{folder}: is a file; give a new or empty folder")
    was_prepared = is_prepared(folder)
    for entry in sorted(folder.rglob("*") if was_prepared else folder.iterdir()):
        name = entry.relative_to(folder).as_posix()
        is_ours = was_prepared and (
            name in _TOP_NAMES if entry.parent == folder else _SPLIT_FILE.fullmatch(entry.name)
        )
        if not (is_ours or is_partial_write(entry) or entry.name == ".DS_Store"):
            raise InputError(
                f"{folder}: holds {name}, which prepare did not write; move it, or give a new or empty folder"
            )


def update_messages(folder: Path, rejections: Sequence[Rejection]) -> None:
    """Bring the stored messages of these rows up to date.

    A row may be edited and still be rejected for the same reason. The cache key then stays the same.
    """
    if not rejections:
        return
    stored = read_rejections(folder)
    unstored = set(rejections).difference(stored)
    if not unstored:
        return
    by_row = {replace(rejection, message=""): rejection for rejection in unstored}
    updated = [by_row.get(replace(rejection, message=""), rejection) for rejection in stored]
    with suppress(OSError):  # the folder may lie on a disk that is only for reading
        write_json_lines(folder / REJECTED_NAME, [asdict(rejection) for rejection in updated])
        (folder / REPORT_NAME).unlink(missing_ok=True)  # it quotes the messages


def load(folder: Path) -> DatasetDict:
    """Open a prepared folder's splits, memory-mapped."""
    if damage := find_damage(folder):
        raise InputError(f"{damage}; {_PREPARE_AGAIN}")
    try:
        return DatasetDict.load_from_disk(str(folder))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder}: is damaged ({error!r}); remove it and prepare it again") from error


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
    write_json_lines(folder / REJECTED_NAME, [asdict(rejection) for rejection in rejections])
    write_json(folder / SPLITS_NAME, {"splits": list(manifest.clips)})
    write_json(folder / MANIFEST_NAME, asdict(manifest))
