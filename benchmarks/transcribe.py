"""Transcribing long recordings, beside the transformers pipeline with chunking.

The recordings are a corpus's clips, drawn at random and joined. Without a corpus they are noise, and no
WER is given. The contenders take turns, one recording each. Where the hardware has bf16, both run in it, and
ours in fp32 too.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import jiwer
import numpy as np
import soundfile
import torch
from datasets import Dataset

from benchmarks.common import models
from benchmarks.common.turns import isolated, ratios, spread
from klaam_pipeline import Recognizer, audio, build_dataset, terminal
from klaam_pipeline.audio import SAMPLE_RATE
from klaam_pipeline.modeling.devices import choose_device, disable_cudnn_attention
from klaam_pipeline.modeling.precision import choose_dtype, dtype_name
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


def write_noise(file: Path, seconds: float, seed: int) -> str:
    samples = np.random.default_rng(seed).integers(-3000, 3000, int(seconds * SAMPLE_RATE), dtype=np.int16)
    soundfile.write(file, samples, SAMPLE_RATE)
    return ""


def timed(transcribe: Callable[[Path], str], file: Path) -> Result:
    """On a GPU, a first pass loads the kernels."""
    if torch.cuda.is_available():
        transcribe(file)
    started = time.monotonic()
    text = transcribe(file)
    return time.monotonic() - started, text


def run_ours(dtype: str, model: str, file: Path) -> Result:
    recognizer = Recognizer(model, window_seconds=WINDOW_SECONDS, dtype=dtype)
    return timed(lambda file: recognizer.transcribe(file).text, file)


def run_pipeline(dtype: str, model: str, file: Path) -> Result:
    from transformers import pipeline

    disable_cudnn_attention()  # as ours does
    batch_size = 12 if torch.cuda.is_available() else 1  # as much audio as ours has
    offline = {"use_kernels": False}
    recognize = pipeline(
        "automatic-speech-recognition", model, batch_size=batch_size, dtype=dtype, model_kwargs=offline
    )

    def transcribe(file: Path) -> str:
        return recognize(soundfile.read(file, dtype="float32")[0], chunk_length_s=WINDOW_SECONDS)["text"]

    return timed(transcribe, file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help=f"a checkpoint, or one of {', '.join(models.SHAPES)}")
    parser.add_argument("corpus", nargs="?")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--split", default="train")
    parser.add_argument("--minutes", type=float, default=60, help="in all")
    parser.add_argument("--recordings", type=int, default=3)
    given = parser.parse_args()
    dtype = dtype_name(choose_dtype(given.dtype, choose_device(None)))
    contenders = {"ours": partial(run_ours, dtype), "pipeline": partial(run_pipeline, dtype)}
    if dtype != "float32":
        contenders["in float32, ours"] = partial(run_ours, "float32")
    results: dict[str, list[Result]] = {name: [] for name in contenders}
    references, lengths = [], []
    with TemporaryDirectory() as scratch:
        model, file = models.find_model(given.model, Path(scratch)), Path(scratch, "long.wav")
        write = write_noise
        if given.corpus:
            write = partial(join, build_dataset(given.corpus, cache_dir=scratch)[given.split])
        for seed in range(given.recordings):
            references.append(write(file, 60 * given.minutes / given.recordings, seed))
            lengths.append(soundfile.info(file).duration)
            for name, run in contenders.items():
                results[name].append(isolated(partial(run, model, file)))
    times = {name: [seconds for seconds, _ in own] for name, own in results.items()}
    rows = [
        (
            name,
            spread((length / seconds for length, seconds in zip(lengths, times[name], strict=True)), 1),
            ratios(times[name], times["ours"]),
            f"{jiwer.wer(references, [normalize(text) for _, text in own]):.2%}" if given.corpus else "-",
        )
        for name, own in results.items()
    ]
    print(terminal.table([dtype, "audio s/s", "time / ours", "WER"], rows))


if __name__ == "__main__":
    main()
