"""Compare the speed and WER of transcribing long recordings with those of the chunked transformers pipeline.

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
from typing import NamedTuple

import jiwer
import numpy as np
import soundfile
import torch
from datasets import Dataset

from benchmarks.common import models
from benchmarks.common.turns import isolated, ratios, spread
from klaam_pipeline import Recognizer, audio, build_dataset, terminal
from klaam_pipeline.audio import SAMPLE_RATE
from klaam_pipeline.config.options import DType
from klaam_pipeline.modeling.devices import choose_device, disable_cudnn_attention
from klaam_pipeline.modeling.precision import choose_dtype, dtype_name
from klaam_pipeline.text import normalize

WINDOW_SECONDS = 20
PAUSE = np.zeros(SAMPLE_RATE // 4, np.float32)


class Result(NamedTuple):
    """One contender's pass over one recording."""

    seconds: float  # once the model is loaded
    hypothesis: str


def write_joined_clips(clips: Dataset, file: Path, seconds: float, seed: int) -> str:
    """Write a recording of random clips, and return its reference."""
    rng = np.random.default_rng(seed)
    texts = []
    with soundfile.SoundFile(file, "w", SAMPLE_RATE, 1) as sound:
        while sound.frames < seconds * SAMPLE_RATE:
            clip = clips[int(rng.integers(len(clips)))]
            sound.write(np.concatenate([audio.from_flac(clip["audio"]["bytes"]), PAUSE]))
            texts.append(clip["text"])
    return normalize(" ".join(texts))


def write_noise(file: Path, seconds: float, seed: int) -> str:
    """Write a recording of noise, and return its empty reference."""
    samples = np.random.default_rng(seed).integers(-3000, 3000, int(seconds * SAMPLE_RATE), dtype=np.int16)
    soundfile.write(file, samples, SAMPLE_RATE)
    return ""


def timed(transcribe: Callable[[Path], str], file: Path) -> Result:
    """Time one pass over `file`. On a GPU, an untimed pass first loads the kernels."""
    if torch.cuda.is_available():
        transcribe(file)
    started = time.monotonic()
    text = transcribe(file)
    return Result(seconds=time.monotonic() - started, hypothesis=text)


def run_ours(dtype: DType, model: str, file: Path, *, vad: bool) -> Result:
    recognizer = Recognizer(model, window_seconds=WINDOW_SECONDS, dtype=dtype, vad=vad)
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
        samples, _ = soundfile.read(file, dtype="float32")
        return recognize(samples, chunk_length_s=WINDOW_SECONDS)["text"]

    return timed(transcribe, file)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help=f"a checkpoint, or one of {', '.join(models.SHAPES)}")
    parser.add_argument("corpus", nargs="?")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--split", default="train")
    parser.add_argument("--minutes", type=float, default=60, help="in all")
    parser.add_argument("--recordings", type=int, default=3)
    parser.add_argument("--no_vad", dest="vad", action="store_false", help="decode in plain windows")
    return parser.parse_args()


def table_rows(
    results: dict[str, list[Result]], audio_seconds: list[float], references: list[str]
) -> list[list[str]]:
    """Return each contender's name, speed, time against ours, and WER."""
    our_times = [result.seconds for result in results["ours"]]
    rows = []
    for name, passes in results.items():
        times = [result.seconds for result in passes]
        speeds = [length / seconds for length, seconds in zip(audio_seconds, times, strict=True)]
        hypotheses = [normalize(result.hypothesis) for result in passes]
        wer = f"{jiwer.wer(references, hypotheses):.2%}" if any(references) else "-"
        rows.append([name, spread(speeds, 1), ratios(times, our_times), wer])
    return rows


def main() -> None:
    arguments = parse_arguments()
    dtype = dtype_name(choose_dtype(arguments.dtype, choose_device(None)))
    ours = partial(run_ours, vad=arguments.vad)
    contenders: dict[str, Callable[[str, Path], Result]] = {
        "ours": partial(ours, dtype),
        "pipeline": partial(run_pipeline, dtype),
    }
    if dtype != "float32":
        contenders["in float32, ours"] = partial(ours, "float32")

    results: dict[str, list[Result]] = {name: [] for name in contenders}
    references = []
    audio_seconds = []
    with TemporaryDirectory() as scratch:
        model = models.find_model(arguments.model, Path(scratch))
        file = Path(scratch, "long.wav")
        write_recording = write_noise
        if arguments.corpus:
            clips = build_dataset(arguments.corpus, cache_dir=scratch)[arguments.split]
            write_recording = partial(write_joined_clips, clips)
        for seed in range(arguments.recordings):
            references.append(write_recording(file, 60 * arguments.minutes / arguments.recordings, seed))
            audio_seconds.append(soundfile.info(file).duration)
            for name, run in contenders.items():
                results[name].append(isolated(partial(run, model, file)))
    header = [dtype, "audio s/s", "time / ours", "WER"]
    print(terminal.table(header, table_rows(results, audio_seconds, references)))


if __name__ == "__main__":
    main()
