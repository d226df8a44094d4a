"""Saying how much disk a large task needs, before it starts."""

import logging
import shutil
from pathlib import Path

from klaam_pipeline import terminal
from klaam_pipeline.errors import InputError

logger = logging.getLogger(__name__)

LARGE_BYTES = 100 * 2**20


def free_bytes(folder: Path) -> int:
    """Return the free space of the disk on which a folder lies, or will lie."""
    absolute = folder.absolute()
    return shutil.disk_usage(next(path for path in (absolute, *absolute.parents) if path.exists())).free


def require(folder: Path, needed: float, task: str, advice: str, *, is_slow: bool = False) -> None:
    """Refuse a task whose output does not fit in `folder`, and announce one that is large or slow."""
    free = free_bytes(folder)
    if needed > free:
        raise InputError(
            f"{folder}: has {terminal.size(free)} free, and {task} needs {terminal.size(needed)}; {advice}"
        )
    if is_slow or needed >= LARGE_BYTES:
        logger.info("%s%s needs %s of disk in %s", task[0].upper(), task[1:], terminal.size(needed), folder)
