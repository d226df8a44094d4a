"""Usage: python -m benchmarks.long_audio MODEL AUDIO

Measure the peak resident memory of `transcribe` and `align` on AUDIO, repeated to ten minutes and more.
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


def peak_mebibytes(command: str, *arguments: object) -> float:
    """Run a command of klaam-pipeline, and return its peak resident memory as Linux counts it."""
    process = subprocess.Popen([sys.executable, "-m", "klaam_pipeline", command, *map(str, arguments)])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return usage.ru_maxrss / 1024


def main(model: str, source: Path) -> None:
    samples = np.concatenate(list(audio.stream(source)))
    for minutes in MINUTES:
        with TemporaryDirectory() as scratch:
            file = Path(scratch, "long.wav")
            with soundfile.SoundFile(file, "w", audio.SAMPLE_RATE, channels=1) as recording:
                while recording.frames < minutes * 60 * audio.SAMPLE_RATE:
                    recording.write(samples)
            transcript = Path(scratch, "out/long.txt")
            flags = ["--model", model, "--output_dir", transcript.parent]
            transcribing = peak_mebibytes("transcribe", file, "--no_vad", *flags)
            aligning = peak_mebibytes("align", file, transcript, *flags)
            words = len(transcript.read_text("utf-8").split())
        print(f"{minutes} min, {words:,} words: transcribe {transcribing:.0f}, align {aligning:.0f} MiB")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(sys.argv[1], Path(sys.argv[2]))
