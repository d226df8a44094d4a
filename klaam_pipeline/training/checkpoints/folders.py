"""A run's checkpoint folders. Each appears and disappears by one rename, so a kill leaves none half done."""

import os
import re
import shutil
import zipfile
from pathlib import Path

from safetensors import SafetensorError, safe_open

from klaam_pipeline.errors import InputError
from klaam_pipeline.run_layout import CHECKPOINT_PREFIX, RECORD_NAME, TRAINER_STATE_NAME

PARTIAL_NAME = ".checkpoint.partial"  # a checkpoint that is being written
_REMOVED_NAME = ".checkpoint.removed"  # one that is being deleted
_REQUIRED_FILES = (RECORD_NAME, TRAINER_STATE_NAME, "scheduler.pt", "optimizer*", "model*.safetensors")


def checkpoint_at(folder: Path, step: int) -> Path:
    return folder / f"{CHECKPOINT_PREFIX}{step}"


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix(CHECKPOINT_PREFIX))


def find_checkpoints(folder: Path) -> list[Path]:
    """Return a run's checkpoints, oldest first."""
    found = [path for path in folder.glob("*") if re.fullmatch(rf"{CHECKPOINT_PREFIX}\d+", path.name)]
    return sorted(found, key=step_of)


def require_complete(checkpoint: Path) -> None:
    """Refuse a checkpoint that was copied in part. Trainer would silently resume with a new optimiser."""
    faults = [f"lacks {pattern}" for pattern in _REQUIRED_FILES if not any(checkpoint.glob(pattern))]
    faults += [f"has a damaged {file.name}" for file in sorted(checkpoint.glob("*")) if _is_truncated(file)]
    if faults:
        raise InputError(
            f"{checkpoint}: {faults[0]}, so the checkpoint is incomplete; copy it again, or remove it to "
            "resume from the one before"
        )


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


def _is_truncated(file: Path) -> bool:
    if file.suffix == ".safetensors":
        try:
            with safe_open(file, "pt"):
                return False
        except SafetensorError:
            return True
    return file.suffix == ".pt" and not zipfile.is_zipfile(file)
