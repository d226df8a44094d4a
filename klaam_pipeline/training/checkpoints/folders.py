"""A run's checkpoint folders. Each appears and disappears by one rename, so a kill leaves none half done."""

import os
import re
import shutil
import zipfile
from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError, safe_open

from klaam_pipeline.errors import InputError
from klaam_pipeline.run_layout import CHECKPOINT_PREFIX, RECORD_NAME, TRAINER_STATE_NAME

PARTIAL_NAME = ".checkpoint.partial"
_BIN_NAME = ".checkpoint.removed"


def checkpoint_at(folder: Path, step: int) -> Path:
    return folder / f"{CHECKPOINT_PREFIX}{step}"


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix(CHECKPOINT_PREFIX))


def find_checkpoints(folder: Path) -> list[Path]:
    """From first to last."""
    found = [path for path in folder.glob("*") if re.fullmatch(rf"{CHECKPOINT_PREFIX}\d+", path.name)]
    return sorted(found, key=step_of)


def require_complete(checkpoint: Path) -> None:
    """A copy may be cut short, and Trainer would go on with a new optimiser without a word."""
    needed = (RECORD_NAME, TRAINER_STATE_NAME, "scheduler.pt", "optimizer*", "model*.safetensors")
    faults = [f"lacks {pattern}" for pattern in needed if not any(checkpoint.glob(pattern))]
    faults += [f"has a damaged {file.name}" for file in sorted(checkpoint.glob("*")) if _is_cut_short(file)]
    if faults:
        raise InputError(
            f"{checkpoint}: {faults[0]}, so it is no whole checkpoint; copy it again, or remove it to go on "
            "from the one before"
        )


def publish(draft: Path, checkpoint: Path) -> None:
    for file in draft.rglob("*"):
        if file.is_file():
            with file.open("rb+") as opened:
                os.fsync(opened.fileno())
    remove([checkpoint] if checkpoint.exists() else [])
    draft.rename(checkpoint)


def remove(checkpoints: Iterable[Path]) -> None:
    for checkpoint in checkpoints:
        bin = checkpoint.with_name(_BIN_NAME)
        shutil.rmtree(bin, ignore_errors=True)
        shutil.rmtree(checkpoint.rename(bin))


def remove_surplus(folder: Path, limit: int | None, best: str | None) -> None:
    """The newest `limit` stay, and so does the best."""
    if limit and limit > 0:
        remove(path for path in find_checkpoints(folder)[:-limit] if not (best and path == Path(best)))


def remove_unfinished(folder: Path) -> None:
    for name in (PARTIAL_NAME, _BIN_NAME):
        shutil.rmtree(folder / name, ignore_errors=True)


def _is_cut_short(file: Path) -> bool:
    if file.suffix == ".safetensors":
        try:
            with safe_open(file, "pt"):
                return False
        except SafetensorError:
            return True
    return file.suffix == ".pt" and not zipfile.is_zipfile(file)
