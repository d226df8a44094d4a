"""Generated corpora whose clips are as long as real ones."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import soundfile
from numpy.typing import NDArray

# Percentiles, in seconds, of the 36,795 clips from 0.5 to 20 s in the test sets of SADA, MASC, MGB-2,
# Casablanca and Common Voice, as measured by Elm's Open Universal Arabic ASR Leaderboard.
PERCENTILES = {
    0: 0.5, 1: 0.69, 2: 0.84, 5: 1.18, 10: 1.68, 20: 2.5, 30: 3.09, 40: 3.56, 50: 4.03, 60: 4.61, 70: 5.36,
    80: 6.38, 85: 7.06, 90: 7.89, 93: 8.54, 96: 9.8, 98: 12.4, 99: 14.92, 99.5: 17.05, 99.9: 19.27, 100: 20,
}  # fmt: skip
GAP_SECONDS = 0.5
LETTERS = list("ابتثجحخدذرزسشصضطظعغفقكلمنهويأةى")
_WORDS_PER_SECOND = 2.2

Columns = Mapping[str, Sequence[object]]


def draw_lengths(clips: int, percentiles: Mapping[float, float] = PERCENTILES) -> NDArray[np.float64]:
    """Return clip lengths that follow the percentiles, in random order."""
    lengths = np.interp(np.linspace(0, 100, clips), list(percentiles), list(percentiles.values()))
    np.random.default_rng(0).shuffle(lengths)
    return lengths


def write_recording(
    file: Path, lengths: NDArray[np.float64], rate: int, channels: int, columns: Columns | None = None
) -> None:
    """Write a recording of noise, with train.jsonl beside it. The rows take the columns' values in turn."""
    rng = np.random.default_rng(0)
    starts = (lengths + GAP_SECONDS).cumsum() - lengths - GAP_SECONDS
    file.parent.mkdir(parents=True, exist_ok=True)
    with soundfile.SoundFile(file, "w", rate, channels) as sound:
        for _ in range(math.ceil(starts[-1] + lengths[-1])):
            sound.write(rng.integers(-3000, 3000, (rate, channels), dtype=np.int16))
    rows = (
        {
            "audio": file.name,
            "start": round(start, 3),
            "duration": round(seconds, 3),
            "text": _text(seconds, rng),
            **{name: values[number % len(values)] for name, values in (columns or {}).items()},
        }
        for number, (start, seconds) in enumerate(zip(starts.tolist(), lengths.tolist(), strict=True))
    )
    file.with_name("train.jsonl").write_text("\n".join(map(json.dumps, rows)))


def write_prepared(
    folder: Path, lengths: NDArray[np.float64], copies: int = 1, columns: Columns | None = None
) -> Path:
    """Write a prepared folder. Its copies are hard links, so a corpus of any size fits on the disk."""
    from klaam_pipeline import build_dataset
    from klaam_pipeline.prepare import prepared_folder

    write_recording(folder / "source/noise.wav", lengths, 16_000, 1, columns)
    once = build_dataset(folder / "source", folder / "once", max_seconds=max(math.ceil(lengths.max()), 20))
    manifest = prepared_folder.read_manifest(folder / "once")
    prepared = folder / "prepared"
    prepared.mkdir()
    shards = sorted(folder.glob("once/train/*.arrow")) * copies
    prepared_folder.write_split(prepared / "train", shards, once["train"].data.schema, manifest.fingerprint)
    clips = copies * manifest.clips["train"]
    seconds = copies * manifest.seconds["train"]
    prepared_folder.write_metadata(
        prepared, replace(manifest, clips={"train": clips}, seconds={"train": seconds}), []
    )
    return prepared


def _text(seconds: float, rng: np.random.Generator) -> str:
    words = range(math.ceil(seconds * _WORDS_PER_SECOND))
    return " ".join("".join(rng.choice(LETTERS, rng.integers(2, 7))) for _ in words)
