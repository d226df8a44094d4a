"""Running contenders in turn, each time in a new process, and describing the results."""

import multiprocessing
import os
import re
import statistics
import sys
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

Result = TypeVar("Result")

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")


def isolated(work: Callable[[], Result]) -> Result:
    """So that no contender inherits another's memory, caches or threads."""
    spawning = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawning, _prepare_process) as pool:
        return pool.submit(work).result()


def take_turns(contenders: Mapping[str, Callable[[], Result]], rounds: int) -> dict[str, list[Result]]:
    results: dict[str, list[Result]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            results[name].append(isolated(work))
    return results


def spread(values: Iterable[float], digits: int = 2) -> str:
    """The median, and the range."""
    ordered = sorted(values)
    low, middle, high = (f"{v:,.{digits}f}" for v in (ordered[0], statistics.median(ordered), ordered[-1]))
    return f"{middle} ({low} to {high})" if len(ordered) > 1 else middle


def ratios(numerators: Iterable[float], denominators: Iterable[float]) -> str:
    """Round by round, since a machine's speed drifts."""
    return spread(a / b for a, b in zip(numerators, denominators, strict=True))


def mebibytes(field: str = "VmHWM", process: int | str = "self") -> float:
    """VmHWM is the peak. RssAnon is the present use without mapped files, which the system can take back."""
    (kibibytes,) = re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{process}/status").read_text())
    return int(kibibytes) / 1024


def _prepare_process() -> None:
    multiprocessing.set_start_method(None, force=True)  # loader workers start as they do for users
    sys.stdout = sys.stderr  # keeps the libraries' logs apart from the results
