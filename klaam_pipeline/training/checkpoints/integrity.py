"""Notice a checkpoint that was damaged, or copied in part. Trainer would resume from it without a word."""

import json
import zipfile
from pathlib import Path

from safetensors import SafetensorError, safe_open

from klaam_pipeline.run_layout import RECORD_NAME, TRAINER_STATE_NAME
from klaam_pipeline.storage.atomic import write_json
from klaam_pipeline.storage.fingerprints import checksum_file
from klaam_pipeline.storage.records import require_readable_version

CHECKSUMS_NAME = "checksums.json"
FORMAT_VERSION = 1
_REQUIRED_FILES = (RECORD_NAME, TRAINER_STATE_NAME, "scheduler.pt", "optimizer*", "model*.safetensors")


def write_checksums(checkpoint: Path) -> None:
    files = sorted(file for file in checkpoint.rglob("*") if file.is_file())
    checksums = {file.relative_to(checkpoint).as_posix(): checksum_file(file) for file in files}
    checksums.pop(CHECKSUMS_NAME, None)
    write_json(checkpoint / CHECKSUMS_NAME, {"format_version": FORMAT_VERSION, "xxh3_64": checksums})


def find_damage(checkpoint: Path) -> str | None:
    """Return what is wrong with a checkpoint, as in "lacks scheduler.pt", or None if it is sound."""
    for pattern in _REQUIRED_FILES:
        if not any(checkpoint.glob(pattern)):
            return f"lacks {pattern}"
    # This is all that can be checked in a checkpoint of the first release, which has no checksums.
    for file in sorted(checkpoint.glob("*")):
        if not _opens(file):
            return f"has a damaged {file.name}"
    return _find_changed_file(checkpoint) if (checkpoint / CHECKSUMS_NAME).exists() else None


def _find_changed_file(checkpoint: Path) -> str | None:
    checksums_file = checkpoint / CHECKSUMS_NAME
    stored = json.loads(checksums_file.read_bytes())
    if not isinstance(stored.get("format_version"), int):
        return f"has a damaged {CHECKSUMS_NAME}"
    require_readable_version(checksums_file, stored["format_version"], FORMAT_VERSION)
    if not isinstance(stored.get("xxh3_64"), dict):
        return f"has a damaged {CHECKSUMS_NAME}"
    for name, checksum in stored["xxh3_64"].items():
        if not (checkpoint / name).is_file():
            return f"lacks {name}"
        if checksum_file(checkpoint / name) != checksum:
            return f"has a damaged {name}, whose checksum has changed"
    return None


def _opens(file: Path) -> bool:
    try:
        if file.suffix == ".safetensors":
            with safe_open(file, "pt"):
                return True
        if file.suffix == ".json":
            return isinstance(json.loads(file.read_bytes()), dict)
    except (SafetensorError, ValueError, RecursionError):
        return False
    return file.suffix != ".pt" or zipfile.is_zipfile(file)
