"""Measure long audio: its peak memory, or its WER where one speaker follows another with no pause.

python -m benchmarks.long_audio MODEL AUDIO
    The peak resident memory of `transcribe` and `align` on AUDIO, repeated to ten minutes and more.
python -m benchmarks.long_audio MODEL CLIPS --orders 2 3 4
    The greedy WER of clips one by one, and joined in each of these random orders. CLIPS is a table in
    Common Voice's layout, or the test data's `english` folder. Orders 0 and 1 chose the settings.
"""

import argparse
import csv
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import numpy as np
import soundfile

import klaam_pipeline as kp
from klaam_pipeline import audio, terminal
from klaam_pipeline.inference import chunking, speech

MINUTES = (10, 60, 600)
TABLE_SECONDS = 130  # of a table's clips that are used
MIN_TURN_SECONDS = 1  # of the turns that are cut from a recording


@dataclass(frozen=True)
class Clip:
    speaker: str
    samples: audio.Samples
    text: str


def peak_mebibytes(command: str, *arguments: object) -> float:
    """Run a command of klaam-pipeline, and return its peak resident memory as Linux counts it."""
    process = subprocess.Popen([sys.executable, "-m", "klaam_pipeline", command, *map(str, arguments)])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return usage.ru_maxrss / 1024


def measure_memory(model: str, source: Path) -> None:
    samples = read(source)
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


def read(file: Path) -> audio.Samples:
    return np.concatenate(list(audio.stream(file)))


def cut(samples: audio.Samples, start: float, end: float) -> audio.Samples:
    return samples[int(start * audio.SAMPLE_RATE) : int(end * audio.SAMPLE_RATE)]


def english_clips(folder: Path) -> Iterator[Clip]:
    """Yield LJ Speech's sentences, and the turns of the call and of the TextGrid's two tiers."""
    for line in (folder / "ljspeech/metadata.csv").read_text("utf-8").splitlines():
        name, _, text = line.split("|")
        yield Clip("lj", read(folder / f"ljspeech/wavs/{name}.wav"), text)
    call = read(folder / "stm/sample.wav")
    for line in (folder / "stm/sample.stm").read_text("utf-8").splitlines():
        _, _, speaker, start, end, text = line.split(maxsplit=5)
        if float(end) - float(start) >= MIN_TURN_SECONDS:
            yield Clip(speaker, cut(call, float(start), float(end)), text)
    grid = folder / "textgrid/michaelandsickmichael.TextGrid"
    recording = read(grid.with_suffix(".wav"))
    for number, tier in enumerate(grid.read_text("utf-8").split("IntervalTier")):
        for start, end, text in re.findall(r'xmin = (\S+)\s+xmax = (\S+)\s+text = "(.+)"', tier):
            if float(end) - float(start) >= MIN_TURN_SECONDS:
                yield Clip(f"tier {number}", cut(recording, float(start), float(end)), text)


def table_clips(table: Path) -> Iterator[Clip]:
    """Yield the first clip of each speaker, without the silence at its ends."""
    first_rows: dict[str, dict[str, str]] = {}
    for row in csv.DictReader(table.read_text("utf-8").splitlines(), delimiter="\t", quoting=csv.QUOTE_NONE):
        first_rows.setdefault(row["client_id"], row)
    seconds = 0.0
    for speaker, row in first_rows.items():
        samples = read(table.parent / row["path"])
        runs = [run for stretch in speech.find_speech([samples]) for run in stretch.runs]
        if runs:
            samples = cut(samples, runs[0].start, runs[-1].end)
        yield Clip(speaker, samples, row["sentence"])
        seconds += len(samples) / audio.SAMPLE_RATE
        if seconds > TABLE_SECONDS:
            return


def alternate_speakers(clips: list[Clip], seed: int) -> list[Clip]:
    rng = np.random.default_rng(seed)
    while True:
        shuffled = [clips[index] for index in rng.permutation(len(clips))]
        if all(before.speaker != after.speaker for before, after in pairwise(shuffled)):
            return shuffled


def measure_turns(model: str, source: Path, orders: list[int]) -> None:
    clips = list(english_clips(source) if source.is_dir() else table_clips(source))
    recognizer = kp.Recognizer(model, lm=False, dtype="float32")
    alone = {id(clip): recognizer.transcribe(clip.samples).text for clip in clips}
    references: list[str] = []
    hypotheses: dict[str, list[str]] = {"clip by clip": [], "cut at pauses": [], "and at speaker changes": []}
    for order in orders:
        turns = alternate_speakers(clips, order)
        joined = np.concatenate([clip.samples for clip in turns])
        references.append(" ".join(clip.text for clip in turns))
        hypotheses["clip by clip"].append(" ".join(alone[id(clip)] for clip in turns))
        with mock.patch.object(chunking, "find_changes", return_value=[]):
            hypotheses["cut at pauses"].append(recognizer.transcribe(joined).text)
        hypotheses["and at speaker changes"].append(recognizer.transcribe(joined).text)

    rows = []
    for name, texts in hypotheses.items():
        total = score(references, texts)
        each = (score([reference], [text])["wer"] for reference, text in zip(references, texts, strict=True))
        rows.append([name, *(f"{rate:.1%}" for rate in (total["wer"], total["cer"], *each))])
    print(f"{len(clips)} clips, {total['words']['reference'] // len(orders)} words")
    print(terminal.table(["decoding", "WER", "CER", *(f"WER, order {order}" for order in orders)], rows))


def score(references: list[str], hypotheses: list[str]) -> Any:
    def plain(texts: list[str]) -> list[str]:
        return [text.lower().replace("-", " ") for text in texts]

    return kp.score(references=plain(references), hypotheses=plain(hypotheses), normalization="folded")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("source", type=Path, help="AUDIO or CLIPS")
    parser.add_argument("--orders", type=int, nargs="+", help="a seed for each order of the clips")
    arguments = parser.parse_args()
    if arguments.orders:
        measure_turns(arguments.model, arguments.source, arguments.orders)
    else:
        measure_memory(arguments.model, arguments.source)


if __name__ == "__main__":
    main()
