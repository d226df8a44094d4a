"""A prepared folder: what `datasets.load_from_disk` opens, with a manifest and the rejected rows."""

import json
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path

import pyarrow as pa
from datasets import Audio, DatasetDict, DatasetInfo, Features
from datasets.config import HF_CACHE_HOME

from klaam_pipeline.audio import SAMPLE_RATE
from klaam_pipeline.corpora.formats.arrow import SPLITS_NAME, STATE_NAME
from klaam_pipeline.corpora.source import MANIFEST_NAME
from klaam_pipeline.corpora.splits import SPLITS
from klaam_pipeline.errors import InputError
from klaam_pipeline.files import read_lines, write_json, write_json_lines
from klaam_pipeline.format_version import require_readable_version
from klaam_pipeline.run_layout import REPORT_NAME
from klaam_pipeline.segment import Rejection

FORMAT_VERSION = 1
REJECTED_NAME = "rejected.jsonl"
FILE_NAMES = {MANIFEST_NAME, REJECTED_NAME, REPORT_NAME, SPLITS_NAME, *SPLITS}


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
        return Manifest(**{field.name: stored[field.name] for field in fields(Manifest)})
    except KeyError as error:
        raise damaged from error


def read_rejections(folder: Path) -> list[Rejection]:
    lines = read_lines(folder / REJECTED_NAME)
    return [Rejection.from_json(json.loads(line)) for line in lines if line]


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
    read_manifest(folder)  # refuses a newer format
    try:
        return DatasetDict.load_from_disk(str(folder))
    except (OSError, ValueError) as error:
        raise InputError(f"{folder}: is damaged ({error}); remove it and prepare it again") from error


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
