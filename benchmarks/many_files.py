"""Time `prepare` on many short files whose names recur in every folder, as in speaker7/3.wav."""

import argparse
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import soundfile

from benchmarks.common.turns import isolated, mebibytes
from klaam_pipeline import build_dataset, terminal

FILES_PER_FOLDER = 10


def write_corpus(folder: Path, files: int) -> None:
    """Write half a second of noise under each name, and a table whose paths are of another machine."""
    original = folder / "noise"
    rows = ["audio,text"]
    for number in range(files):
        name = f"speaker{number // FILES_PER_FOLDER}/{number % FILES_PER_FOLDER}.wav"
        file = folder / "wav" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        if number % 10_000:  # a file may have only so many links
            file.hardlink_to(original)
        else:
            soundfile.write(file, np.random.default_rng(0).uniform(-0.1, 0.1, 8_000), 16_000)
            original = file
        rows.append(f"/elsewhere/{name},نعم")
    (folder / "train.csv").write_text("\n".join(rows), encoding="utf-8")


def measure(files: int) -> tuple[float, float]:
    """Return the seconds that one worker takes, and the peak memory in MiB."""
    with TemporaryDirectory() as scratch:
        write_corpus(Path(scratch, "corpus"), files)
        started = time.monotonic()
        clips = build_dataset(Path(scratch, "corpus"), Path(scratch, "out"), num_workers=1)
        assert len(clips["train"]) == files
        return time.monotonic() - started, mebibytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, nargs="+", default=[10_000, 100_000])
    rows = []
    for files in parser.parse_args().files:
        seconds, peak = isolated(partial(measure, files))
        rows.append((f"{files:,}", f"{seconds:.1f}", f"{1000 * seconds / files:.2f}", f"{peak:.0f}"))
    print(terminal.table(["files", "seconds", "ms a file", "peak MiB"], rows))


if __name__ == "__main__":
    main()
