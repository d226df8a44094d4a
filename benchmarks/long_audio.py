"""Usage: python -m benchmarks.long_audio MODEL AUDIO

Peak memory of `transcribe` and `align`, as Linux counts it, on AUDIO repeated to ten minutes and more.
"""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import soundfile

from klaam_pipeline import audio

MINUTES = (10, 60, 600)


def peak_mebibytes(*words: object) -> float:
    process = subprocess.Popen([sys.executable, "-m", "klaam_pipeline", *map(str, words)])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{words[0]} failed")
    return usage.ru_maxrss / 1024


def main(model: str, source: Path) -> None:
    samples = np.concatenate(list(audio.stream(source)))
    for minutes in MINUTES:
        with TemporaryDirectory() as scratch:
            file, out = Path(scratch, "long.wav"), Path(scratch, "out")
            with soundfile.SoundFile(file, "w", audio.SAMPLE_RATE, channels=1) as long:
                while long.frames < minutes * 60 * audio.SAMPLE_RATE:
                    long.write(samples)
            transcribing = peak_mebibytes("transcribe", file, "--model", model, "--output_dir", out)
            aligning = peak_mebibytes("align", file, out / "long.txt", "--model", model, "--output_dir", out)
            words = len((out / "long.txt").read_text("utf-8").split())
        print(f"{minutes} min, {words:,} words: transcribe {transcribing:.0f}, align {aligning:.0f} MiB")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(sys.argv[1], Path(sys.argv[2]))
