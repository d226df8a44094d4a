"""Cutting one 44.1 kHz stereo recording into 16 kHz mono FLAC clips, beside lhotse, each on one core."""

import argparse
import json
import os
import time
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import soundfile

from benchmarks.common import corpora
from benchmarks.common.turns import mebibytes, ratios, spread, take_turns
from klaam_pipeline import cli, terminal

RATE = 44_100  # Hz
MEAN_CLIP_SECONDS = 4.6

Result = tuple[float, float]  # seconds without the imports, and peak MiB


def time_ours(recording: Path) -> Result:
    """Time the whole command, with its report."""
    for module in ("prepare.build", "report.page"):  # the command would import them once the clock runs
        import_module(f"klaam_pipeline.{module}")
    with TemporaryDirectory() as scratch:
        started = time.monotonic()
        assert not cli.main(["prepare", str(recording.parent), f"--output_dir={scratch}/out", "--strict"])
        return time.monotonic() - started, mebibytes()


def time_lhotse(recording: Path, backend: str) -> Result:
    """Time lhotse. The channels are mixed here, since its to_mono decodes a clip once for each."""
    import lhotse

    lhotse.set_current_audio_backend(backend)
    rows = map(json.loads, recording.with_name("train.jsonl").read_text().splitlines())
    with TemporaryDirectory() as scratch:
        started = time.monotonic()
        whole = lhotse.Recording.from_file(recording)
        for number, row in enumerate(rows):
            cut = lhotse.MultiCut(str(number), row["start"], row["duration"], [0, 1], recording=whole)
            mono = cut.resample(16_000).load_audio().mean(0)
            soundfile.write(f"{scratch}/{number}.flac", mono, 16_000)
        return time.monotonic() - started, mebibytes()


def describe(audio_format: str, results: dict[str, list[Result]]) -> str:
    our_times = [seconds for seconds, _ in results["ours"]]
    rows = []
    for name, rounds in results.items():
        times, peaks = zip(*rounds, strict=True)
        rows.append((name, spread(times, 1), ratios(times, our_times), f"{max(peaks):.0f}"))
    return terminal.table([audio_format, "seconds", "this / ours", "peak MiB"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--formats", nargs="+", default=["wav", "mp3"])
    parser.add_argument("--backends", nargs="*", default=["default"], help="lhotse's, as TorchcodecBackend")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    lengths = corpora.draw_lengths(round(60 * arguments.minutes / (MEAN_CLIP_SECONDS + corpora.GAP_SECONDS)))
    for suffix in arguments.formats:
        with TemporaryDirectory() as scratch:
            recording = Path(scratch, f"long.{suffix}")
            corpora.write_recording(recording, lengths, RATE, channels=2)
            peers = {f"lhotse ({name})": partial(time_lhotse, recording, name) for name in arguments.backends}
            results = take_turns({"ours": partial(time_ours, recording), **peers}, arguments.rounds)
        print(describe(suffix, results))


if __name__ == "__main__":
    main()
