"""Compare a w2v-BERT model's exports with torch, the transformers pipeline and other runtimes, on one core.

Each contender decodes the same clips greedily, one at a time, in a new process. Its start is the time from
launching that process to the first clip's text, and its speed is that on the other clips. "Plain" is
transformers' forward pass as torch.onnx exports it, with transformers' features.
"""

import argparse
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.common.turns import isolated, mebibytes, ratios, spread

RATE = 16_000
BASELINE = "ours, float32"

Transcribe = Callable[[np.ndarray], str]


class Result(NamedTuple):
    start_seconds: float
    speed: float  # audio seconds per second
    peak_mebibytes: float
    texts: list[str]


def load_ours(model: Path, dtype: Any = "auto") -> Transcribe:
    from klaam_pipeline import Recognizer

    recognizer = Recognizer(model, lm=False, dtype=dtype, device="cpu")
    return lambda clip: recognizer.transcribe(clip).text


def load_pipeline(model: Path) -> Transcribe:
    from transformers import pipeline

    recognize = pipeline("automatic-speech-recognition", str(model), device="cpu", dtype="float32")
    return lambda clip: recognize(clip)["text"]


def load_sherpa(export: Path) -> Transcribe:
    from sherpa_onnx import OfflineRecognizer

    recognizer = OfflineRecognizer.from_w2v_bert_ctc(str(export / "model.onnx"), str(export / "tokens.txt"))

    def transcribe(clip: np.ndarray) -> str:
        stream = recognizer.create_stream()
        stream.accept_waveform(RATE, clip)
        recognizer.decode_stream(stream)
        return stream.result.text

    return transcribe


def load_onnxruntime(model: Path, file: Path) -> Transcribe:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(file, settings)
    return with_processor(model, lambda features: session.run(None, {"input_features": features})[0])


def load_openvino(model: Path, file: Path) -> Transcribe:
    os.environ["CI"] = "true"  # or else importing it sends telemetry
    import openvino

    compiled = openvino.Core().compile_model(file, "CPU", {"INFERENCE_NUM_THREADS": 1})
    return with_processor(model, lambda features: compiled(features)[0])


def with_processor(model: Path, logits_of: Callable[[np.ndarray], np.ndarray]) -> Transcribe:
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(model)

    def transcribe(clip: np.ndarray) -> str:
        features = processor(audio=clip, sampling_rate=RATE, return_tensors="np")["input_features"]
        return processor.decode(logits_of(features)[0].argmax(-1))

    return transcribe


def write_exports(model: Path, folder: Path) -> None:
    """Write those of our exports and the plain ones that the folder lacks."""
    import torch
    from onnxruntime.quantization import quantize_dynamic
    from transformers import AutoModelForCTC

    from klaam_pipeline import export

    if not (folder / "float32").exists():
        export(model, folder / "float32")
    if not (folder / "int8").exists():
        export(model, folder / "int8", dtype="int8")
    if not (folder / "plain-int8.onnx").exists():
        program: Any = torch.onnx.export(
            AutoModelForCTC.from_pretrained(model, attn_implementation="eager").eval(),  # sdpa is not traced
            (torch.zeros(1, 100, 160),),
            dynamic_shapes=({1: torch.export.Dim.DYNAMIC},),
            verbose=False,
        )
        program.save(folder / "plain.onnx", external_data=True)
        quantize_dynamic(folder / "plain.onnx", folder / "plain-int8.onnx", op_types_to_quantize=["MatMul"])


def read_clips(corpus: str, count: int) -> tuple[list[np.ndarray], list[str]]:
    """Return evenly spaced clips of a corpus's first split, and their references."""
    from klaam_pipeline import audio, build_dataset

    split = next(iter(build_dataset(corpus).values()))
    rows = [split[index * len(split) // count] for index in range(count)]
    return [audio.from_flac(row["audio"]["bytes"]) for row in rows], [row["text"] for row in rows]


def run(load: Callable[[], Transcribe], clips: list[np.ndarray], launched: float) -> Result:
    transcribe = load()
    texts = [transcribe(clips[0])]
    started = time.time()
    texts += map(transcribe, clips[1:])
    speed = sum(map(len, clips[1:])) / RATE / (time.time() - started)
    return Result(started - launched, speed, mebibytes(), texts)


def print_table(results: dict[str, list[Result]], references: list[str]) -> None:
    from klaam_pipeline import score, terminal

    rows = []
    for name, rounds in results.items():
        speeds = [result.speed for result in rounds]
        cer = score(references=references, hypotheses=rounds[0].texts, normalization="folded")["cer"]  # type: ignore[typeddict-item]
        ratio = ratios(speeds, (result.speed for result in results[BASELINE]))
        start = spread((result.start_seconds for result in rounds), 1)
        peak = f"{max(result.peak_mebibytes for result in rounds):,.0f}"
        rows.append([name, spread(speeds), ratio, start, peak, f"{cer:.1%}"])
    print(terminal.table(["", "audio s/s", f"over {BASELINE}", "start, s", "peak MiB", "CER"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("corpus")
    parser.add_argument("exports", type=Path, help="a folder in which the exports are kept between runs")
    parser.add_argument("--clips", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--bfloat16", action="store_true", help="time that too; for a CPU that has it")
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    model = arguments.model
    exports = arguments.exports
    isolated(partial(write_exports, model, exports))
    clips, references = read_clips(arguments.corpus, arguments.clips)
    contenders = {
        BASELINE: partial(load_ours, model, "float32"),
        "pipeline, float32": partial(load_pipeline, model),
        "export, float32": partial(load_ours, exports / "float32"),
        "export, int8": partial(load_ours, exports / "int8"),
        "export in sherpa-onnx, int8": partial(load_sherpa, exports / "int8"),
        "plain onnxruntime, int8": partial(load_onnxruntime, model, exports / "plain-int8.onnx"),
        "plain OpenVINO": partial(load_openvino, model, exports / "plain.onnx"),
    }
    if arguments.bfloat16:
        contenders["ours, bfloat16"] = partial(load_ours, model, "bfloat16")
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    results: dict[str, list[Result]] = {name: [] for name in contenders}
    for _ in range(arguments.rounds):
        for name, load in contenders.items():
            results[name].append(isolated(partial(run, load, clips, time.time())))
    print_table(results, references)


if __name__ == "__main__":
    main()
