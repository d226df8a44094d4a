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

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")


def isolated(work: Callable[[], Result]) -> Result:
    """Run `work` in a new process, so that no contender inherits another's memory, caches or threads."""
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
    """Describe values by their median and range."""
    ordered = sorted(values)
    median = f"{statistics.median(ordered):,.{digits}f}"
    if len(ordered) == 1:
        return median
    return f"{median} ({ordered[0]:,.{digits}f} to {ordered[-1]:,.{digits}f})"


def ratios(numerators: Iterable[float], denominators: Iterable[float]) -> str:
    """Describe the ratios taken round by round, since a machine's speed drifts."""
    return spread(top / bottom for top, bottom in zip(numerators, denominators, strict=True))


def mebibytes(field: str = "VmHWM", process: int | str = "self") -> float:
    """Return a process's memory. VmHWM is the peak, and RssAnon the present use without mapped files."""
    (kibibytes,) = re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{process}/status").read_text())
    return int(kibibytes) / 1024


def _prepare_process() -> None:
    multiprocessing.set_start_method(None, force=True)  # loader workers start as they do for users
    sys.stdout = sys.stderr  # keeps the libraries' logs apart from the results
