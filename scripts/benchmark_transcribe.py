"""Transcribing long recordings, beside the transformers pipeline with chunking.

The recordings are a corpus's clips, drawn at random and joined. The two take turns, one recording each.
"""

import argparse
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import jiwer
import numpy as np
import soundfile
from benchmarking.turns import isolated, ratios, spread
from datasets import Dataset

from klaam_pipeline import audio, build_dataset, terminal
from klaam_pipeline.audio import SAMPLE_RATE
from klaam_pipeline.text import normalize

WINDOW_SECONDS = 20
PAUSE = np.zeros(SAMPLE_RATE // 4, np.float32)

Result = tuple[float, str]  # seconds once the model is loaded, and the transcript


def join(clips: Dataset, file: Path, seconds: float, seed: int) -> str:
    rng, texts = np.random.default_rng(seed), []
    with soundfile.SoundFile(file, "w", SAMPLE_RATE, 1) as sound:
        while sound.frames < seconds * SAMPLE_RATE:
            clip = clips[int(rng.integers(len(clips)))]
            sound.write(np.concatenate([audio.from_flac(clip["audio"]["bytes"]), PAUSE]))
            texts.append(clip["text"])
    return normalize(" ".join(texts))


def run_ours(model: str, file: Path) -> Result:
    from klaam_pipeline import Recognizer

    recognizer = Recognizer(model, window_seconds=WINDOW_SECONDS)
    started = time.monotonic()
    text = recognizer.transcribe(file).text
    return time.monotonic() - started, text


def run_pipeline(model: str, file: Path) -> Result:
    import torch
    from transformers import pipeline

    batch_size = 12 if torch.cuda.is_available() else 1  # as much audio as ours has
    recognize = pipeline("automatic-speech-recognition", model, batch_size=batch_size)
    started = time.monotonic()
    text = recognize(soundfile.read(file, dtype="float32")[0], chunk_length_s=WINDOW_SECONDS)["text"]
    return time.monotonic() - started, text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("corpus")
    parser.add_argument("--split", default="train")
    parser.add_argument("--minutes", type=float, default=60, help="in all")
    parser.add_argument("--recordings", type=int, default=3)
    given = parser.parse_args()
    contenders = {"ours": run_ours, "pipeline": run_pipeline}
    results: dict[str, list[Result]] = {name: [] for name in contenders}
    references, lengths = [], []
    with TemporaryDirectory() as scratch:
        clips, file = build_dataset(given.corpus, cache_dir=scratch)[given.split], Path(scratch, "long.wav")
        for seed in range(given.recordings):
            references.append(join(clips, file, 60 * given.minutes / given.recordings, seed))
            lengths.append(soundfile.info(file).duration)
            for name, run in contenders.items():
                results[name].append(isolated(partial(run, given.model, file)))
    times = {name: [seconds for seconds, _ in own] for name, own in results.items()}
    rows = [
        (
            name,
            spread((length / seconds for length, seconds in zip(lengths, times[name], strict=True)), 1),
            ratios(times[name], times["ours"]),
            f"{jiwer.wer(references, [normalize(text) for _, text in own]):.2%}",
        )
        for name, own in results.items()
    ]
    print(terminal.table(["", "audio s/s", "time / ours", "WER"], rows))


if __name__ == "__main__":
    main()
