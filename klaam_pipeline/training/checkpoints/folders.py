"""A run's checkpoint folders: each appears and disappears by one rename, and damage to it is noticed."""

import json
import os
import re
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from klaam_pipeline import terminal
from klaam_pipeline.errors import InputError
from klaam_pipeline.run_layout import CHECKPOINT_PREFIX, MODEL_CONFIG_NAME, RECORD_NAME, TRAINER_STATE_NAME
from klaam_pipeline.storage.atomic import atomic_write, write_json
from klaam_pipeline.storage.fingerprints import checksum_file
from klaam_pipeline.storage.records import require_readable_version

PARTIAL_NAME = ".checkpoint.partial"  # a checkpoint that is being written
_REMOVED_NAME = ".checkpoint.removed"  # one that is being deleted
_TORCH_WRITE_FAILURE = re.compile("PytorchStreamWriter|unexpected pos|iostream error|cannot be opened")
CHECKSUMS_NAME = "checksums.json"
FORMAT_VERSION = 1
_REQUIRED_FILES = (RECORD_NAME, TRAINER_STATE_NAME, "scheduler.pt", "optimizer*", "model*.safetensors")


def checkpoint_at(folder: Path, step: int) -> Path:
    return folder / f"{CHECKPOINT_PREFIX}{step}"


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix(CHECKPOINT_PREFIX))


def find_checkpoints(folder: Path) -> list[Path]:
    """Return a run's checkpoints, oldest first."""
    found = [path for path in folder.glob("*") if re.fullmatch(rf"{CHECKPOINT_PREFIX}\d+", path.name)]
    return sorted(found, key=step_of)


@contextmanager
def writing_to(partial: Path) -> Iterator[None]:
    """Report a failure to write `partial`, and remove it. torch and safetensors raise no OSError."""
    try:
        yield
    except (OSError, SafetensorError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not _TORCH_WRITE_FAILURE.search(str(error)):
            raise
        shutil.rmtree(partial, ignore_errors=True)
        cause = getattr(error, "strerror", None) or str(error).splitlines()[0]
        free = terminal.size(shutil.disk_usage(partial.parent).free)
        raise InputError(
            f"{partial.parent}: cannot be written ({cause}), and has {free} free; make room, and the same "
            "command resumes from the last checkpoint"
        ) from error


def follow_umask(folder: Path) -> None:
    """Give the weights the permissions of the other files. safetensors lets only their owner read them."""
    for file in folder.rglob("*.safetensors"):
        shutil.copymode(folder / MODEL_CONFIG_NAME, file)


def publish(partial: Path, checkpoint: Path) -> None:
    """Flush the files in `partial` to the disk, and rename it to `checkpoint`."""
    for file in partial.rglob("*"):
        if file.is_file():
            with file.open("rb+") as opened:
                os.fsync(opened.fileno())
    if checkpoint.exists():
        remove(checkpoint)
    partial.rename(checkpoint)


def remove(checkpoint: Path) -> None:
    """Delete a checkpoint under another name, so that half of it is never taken for a checkpoint."""
    renamed = checkpoint.with_name(_REMOVED_NAME)
    shutil.rmtree(renamed, ignore_errors=True)
    checkpoint.rename(renamed)
    shutil.rmtree(renamed)


def remove_surplus(folder: Path, limit: int | None, best_checkpoint: str | None) -> None:
    """Delete all checkpoints but the newest `limit` and the best."""
    if limit is None or limit <= 0:
        return
    best = Path(best_checkpoint) if best_checkpoint else None
    for checkpoint in find_checkpoints(folder)[:-limit]:
        if checkpoint != best:
            remove(checkpoint)


def remove_unfinished(folder: Path) -> None:
    """Delete what a kill left of a checkpoint that was being written or deleted."""
    for name in (PARTIAL_NAME, _REMOVED_NAME):
        shutil.rmtree(folder / name, ignore_errors=True)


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


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Write atomically, with the umask's permissions. A full disk raises OSError."""
    with atomic_write(path) as temporary:
        temporary.touch()
        mode = temporary.stat().st_mode
        try:
            save_file(dict(tensors), temporary)
        except SafetensorError as error:
            raise OSError(f"{path}: cannot be written ({error}); check that the disk has room") from error
        temporary.chmod(mode)  # safetensors lets only the owner read it
