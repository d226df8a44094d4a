"""Time `label` beside `transcribe`, or beside the transformers pipeline for Whisper, and give its memory."""

import argparse
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import soundfile
import transformers

from benchmarks.common.turns import isolated, mebibytes, ratios, spread, take_turns
from klaam_pipeline import Recognizer, audio, terminal
from klaam_pipeline.config.options import DecodingOptions
from klaam_pipeline.modeling import devices, precision, pretrained
from klaam_pipeline.prepare.slicing import Bounds
from klaam_pipeline.pseudo_labels.run import LabelOptions, label

_PIPELINE_BATCH = 8


def time_label(model: str, folder: Path) -> float:
    """Each contender's time includes loading its model."""
    started = time.monotonic()
    with TemporaryDirectory() as output:
        label([folder], Path(output), LabelOptions(model=model, decoding=DecodingOptions(), bounds=Bounds()))
    return time.monotonic() - started


def time_transcribe(model: str, folder: Path) -> float:
    started = time.monotonic()
    for _ in Recognizer(model).transcribe_all(folder):
        pass
    return time.monotonic() - started


def time_pipeline(model: str, folder: Path) -> float:
    started = time.monotonic()
    device = devices.choose_device(None)
    dtype = precision.choose_dtype("auto", device)
    pipeline = transformers.pipeline("automatic-speech-recognition", model, device=device, dtype=dtype)
    recordings = (np.concatenate(list(audio.stream(file))) for file in audio.files_in(folder))
    settings = {"language": "ar", "task": "transcribe", "num_beams": 1}
    for _ in pipeline(recordings, chunk_length_s=30, batch_size=_PIPELINE_BATCH, generate_kwargs=settings):
        pass
    return time.monotonic() - started


def peak_memory(model: str, folder: Path) -> float:
    time_label(model, folder)
    return mebibytes()


def write_long_recording(source: Path, file: Path, hours: float) -> None:
    """Repeat a folder's recordings until they last so long."""
    remaining = round(hours * 3600 * audio.SAMPLE_RATE)
    samples = np.concatenate(
        [block for recording in audio.files_in(source) for block in audio.stream(recording)]
    )
    with soundfile.SoundFile(file, "w", audio.SAMPLE_RATE, 1, "PCM_16") as sound:
        while remaining > 0:
            sound.write(samples[:remaining])
            remaining -= len(samples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path, help="recordings of speech")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--hours", type=float, nargs="+", help="measure memory instead, on one recording of each length"
    )
    arguments = parser.parse_args()
    for hours in arguments.hours or ():
        with TemporaryDirectory() as scratch:
            write_long_recording(arguments.folder, Path(scratch, "long.wav"), hours)
            peak = isolated(partial(peak_memory, arguments.model, Path(scratch)))
            print(f"{hours:g} h: {peak:,.0f} MiB at the peak")
    if arguments.hours:
        return
    is_whisper = pretrained.load_config(arguments.model).model_type == "whisper"
    peer = {"pipeline": time_pipeline} if is_whisper else {"transcribe": time_transcribe}
    contenders = {
        name: partial(work, arguments.model, arguments.folder)
        for name, work in ({"label": time_label} | peer).items()
    }
    times = take_turns(contenders, arguments.rounds)
    rows = [(name, spread(seconds, 1), ratios(seconds, times["label"])) for name, seconds in times.items()]
    print(terminal.table(["", "seconds", "label's speed / this"], rows))


if __name__ == "__main__":
    main()
