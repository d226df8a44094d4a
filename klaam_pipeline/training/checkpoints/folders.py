"""A run's checkpoint folders. Each appears and disappears by one rename, so a kill leaves none half done."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from klaam_pipeline import terminal
from klaam_pipeline.errors import InputError
from klaam_pipeline.run_layout import CHECKPOINT_PREFIX, MODEL_CONFIG_NAME

PARTIAL_NAME = ".checkpoint.partial"  # a checkpoint that is being written
_REMOVED_NAME = ".checkpoint.removed"  # one that is being deleted
_TORCH_WRITE_FAILURE = re.compile("PytorchStreamWriter|unexpected pos|iostream error|cannot be opened")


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
