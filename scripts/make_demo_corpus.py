"""Synthesise the demo's two corpora with espeak-ng, into klaam_pipeline/demo/corpora."""

import csv
import io
import itertools
import random
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile
import soxr

from klaam_pipeline.audio import Samples
from klaam_pipeline.text import normalize, to_arabic, to_buckwalter

CORPORA = Path(__file__).parents[1] / "klaam_pipeline/demo/corpora"
RATE = 22_050  # Hz, espeak-ng's own

# espeak-ng needs the vowel marks to pronounce a word.
VERBS = ["ذَهَبَ", "رَجَعَ", "وَصَلَ", "سَافَرَ", "خَرَجَ", "نَظَرَ"]
PEOPLE = ["الوَلَدُ", "المُعَلِّمُ", "الطَّبِيبُ", "صَدِيقِي", "أَخِي", "الضَّيْفُ"]
PLACES = ["السُّوقِ", "البَيْتِ", "المَدْرَسَةِ", "البَحْرِ", "المَزْرَعَةِ", "الشَّارِعِ"]
TIMES = ["اليَوْمَ", "أَمْسِ", "صَبَاحًا", "لَيْلًا", ""]
VOICES = ["m1", "m2", "m3", "f1", "f2", "f3"]

Line = tuple[float, float, str]  # start and end in seconds, and the sentence


def speak(sentence: str, voice: str, rng: random.Random) -> Samples:
    command = ["espeak-ng", "-v", f"ar+{voice}", "-s", str(rng.randint(150, 175)), "-z", "--stdout", sentence]
    wav = subprocess.run(command, capture_output=True, check=True).stdout
    return soundfile.read(io.BytesIO(wav), dtype="float32")[0] * 0.7


def record(
    sentences: Iterator[str], count: int, voices: list[str], rng: random.Random
) -> tuple[Samples, list[Line]]:
    """Return one long recording of sentences with pauses between them."""
    pieces: list[Samples] = []
    lines = []
    for sentence in itertools.islice(sentences, count):
        pieces.append(np.zeros(int(rng.uniform(0.4, 0.9) * RATE), np.float32))
        start = sum(map(len, pieces)) / RATE
        pieces.append(speak(sentence, rng.choice(voices), rng))
        lines.append((start - 0.05, start + len(pieces[-1]) / RATE + 0.1, sentence))
    return np.concatenate([*pieces, np.zeros(RATE, np.float32)]), lines


def write_programmes(sentences: Iterator[str], rng: random.Random) -> None:
    """Write MGB-3's layout: Buckwalter transcripts with the times in their ids."""
    (CORPORA / "programmes/wav").mkdir(parents=True)
    for split, numbers, count in [("adapt", [1, 2, 3], 36), ("dev", [4], 20)]:
        rows = []
        for name in (f"synthetic_{number:02}" for number in numbers):
            samples, lines = record(sentences, count, VOICES[:2] + VOICES[3:5], rng)
            file = CORPORA / f"programmes/wav/{name}.opus"
            resampled = soxr.resample(samples, RATE, 24_000)
            soundfile.write(file, resampled, 24_000, format="OGG", subtype="OPUS", compression_level=0.92)
            rows += [
                f"{name}_{start:.3f}_{end:.3f} {to_buckwalter(normalize(text))}\n"
                for start, end, text in lines
            ]
        folder = CORPORA / "programmes" / split / "espeak"
        folder.mkdir(parents=True)
        (folder / "text_noverlap.bw").write_text("".join(rows), encoding="utf-8")


def write_subtitled(sentences: Iterator[str], rng: random.Random) -> None:
    """Write stereo MP3 with SRT beside it, vowel marks and punctuation included."""
    (CORPORA / "subtitled").mkdir()
    for number, voice in enumerate([VOICES[2], VOICES[5]], start=1):
        samples, lines = record(sentences, 24, [voice], rng)
        file = CORPORA / f"subtitled/synthetic_{number:02}.mp3"
        stereo = np.stack([samples, 0.8 * samples], axis=1)
        soundfile.write(file, stereo, RATE, compression_level=0.75, bitrate_mode="CONSTANT")
        cues = [
            f"{index}\n{clock(start)} --> {clock(end)}\n{text}.\n"
            for index, (start, end, text) in enumerate(lines, 1)
        ]
        file.with_suffix(".srt").write_text("\n".join(cues), encoding="utf-8")


def write_table() -> None:
    """Write the programmes' transcripts again as the CSV file that the tutorial starts from."""
    with CORPORA.with_name("talks.csv").open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(["audio", "start", "end", "text"])
        for transcripts in sorted(CORPORA.glob("programmes/*/espeak/text_noverlap.bw")):
            for line in transcripts.read_text(encoding="utf-8").splitlines():
                id, text = line.split(" ", 1)
                recording, start, end = id.rsplit("_", 2)
                table.writerow([f"{recording}.opus", start, end, to_arabic(text)])


def clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds, 3), 60)
    return f"00:{minutes:02.0f}:{rest:06.3f}".replace(".", ",")


def main() -> None:
    rng = random.Random(0)
    # Each sentence is used once, so none of dev's is trained on.
    sentences = [
        f"{verb} {person} إِلَى {place} {time}".strip()
        for verb, person, place, time in itertools.product(VERBS, PEOPLE, PLACES, TIMES)
    ]
    rng.shuffle(sentences)
    unused = iter(sentences)
    for corpus in ("programmes", "subtitled"):
        shutil.rmtree(CORPORA / corpus, ignore_errors=True)
    write_programmes(unused, rng)
    write_subtitled(unused, rng)
    write_table()


if __name__ == "__main__":
    main()
