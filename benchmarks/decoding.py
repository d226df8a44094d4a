"""Usage: python -m benchmarks.decoding MODEL CORPUS_DIR

Measure the accuracy of beam search, long audio and alignment for the model of recipes/commands.
"""

import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jiwer
import numpy as np
from datasets import concatenate_datasets, load_from_disk

from klaam_pipeline import Recognizer, audio, build_dataset
from klaam_pipeline.pauses import join_words
from klaam_pipeline.run_layout import METRICS_NAME
from klaam_pipeline.segment import Word
from klaam_pipeline.storage.outputs import write_json_lines

SWAPPED_SHARE = 0.05

Clips = list[dict[str, Any]]  # rows of a prepared dataset


def run_command(*arguments: object) -> None:
    command = [sys.executable, "-m", "klaam_pipeline", *map(str, arguments)]
    subprocess.run(command, check=True, stdout=sys.stderr)


def recording_file(corpus: Path, recording: str) -> Path:
    return corpus / "mgb3/wav" / f"{recording}.flac"


def write_manifest(file: Path, clips: Clips, corpus: Path) -> Path:
    """Write `clips` as a corpus of JSON lines that points into the recordings of `corpus`."""
    rows = []
    for clip in clips:
        row = {key: clip[key] for key in ("id", "start", "end", "text")}
        row["audio"] = str(recording_file(corpus, clip["recording"]))
        rows.append(row)
    write_json_lines(file, rows)
    return file


def count_word_errors(source: Path, model: Path, scratch: Path, *flags: object) -> int:
    output = scratch / "scored"
    run_command("evaluate", source, "--model", model, "--output_dir", output, "--cache_dir", scratch, *flags)
    return json.loads((output / METRICS_NAME).read_bytes())["words"]["errors"]


def measure_beam_search(model: Path, corpus: Path, dev: Clips, scratch: Path) -> None:
    """Score each half of the dev speakers with weights that were tuned on the other half."""
    lm = scratch / "lm.arpa"
    run_command("lm", corpus / "mgb3", corpus / "subtitled", "--output", lm)
    model_copy = scratch / "model"  # since tune saves into the model's folder
    model_copy.mkdir()
    for file in [*model.glob("*config.json"), model / "vocab.json", model / "model.safetensors"]:
        (model_copy / file.name).symlink_to(file)

    recordings = sorted({clip["recording"] for clip in dev})
    halves = []
    for half in (0, 1):
        clips = [clip for clip in dev if clip["recording"] in recordings[half::2]]
        halves.append(write_manifest(scratch / f"half{half}.jsonl", clips, corpus))

    greedy_errors = lm_errors = 0
    for tuning_half, scored_half in (halves, halves[::-1]):
        run_command("tune", tuning_half, "--model", model_copy, "--lm", lm, "--cache_dir", scratch)
        greedy_errors += count_word_errors(scored_half, model_copy, scratch)
        lm_errors += count_word_errors(scored_half, model_copy, scratch, "--lm", lm)
    words = sum(len(clip["text"].split()) for clip in dev)
    greedy_wer = greedy_errors / words
    lm_wer = lm_errors / words
    print(f"WER clip by clip: {greedy_wer:.1%} greedy, {lm_wer:.1%} with the language model")


def measure_long_audio(recognizer: Recognizer, dev: Clips) -> None:
    """Transcribe the dev clips joined into one recording."""
    joined = np.concatenate([audio.from_flac(clip["audio"]["bytes"]) for clip in dev])
    reference = " ".join(clip["text"] for clip in dev)
    wer = jiwer.wer(reference, recognizer.transcribe(joined).text)
    print(f"WER of the same clips as one recording of {len(joined) / audio.SAMPLE_RATE:.0f} s: {wer:.1%}")


def read_true_words(corpus: Path) -> dict[str, list[Word]]:
    """Return each recording's words with their true times."""
    words = defaultdict(list)
    for line in (corpus / "words.ctm").read_text("utf-8").splitlines():
        recording, _channel, start, duration, text = line.split()
        words[recording].append(Word(text=text, start=float(start), end=float(start) + float(duration)))
    return words


def measure_word_times(recognizer: Recognizer, corpus: Path, dev: Clips) -> None:
    """Align whole recordings, and count the words whose middle lies in their true span."""
    dev_recordings = {clip["recording"] for clip in dev}
    is_inside: dict[str, list[bool]] = defaultdict(list)
    for recording, true_words in read_true_words(corpus).items():
        alignment = recognizer.align(recording_file(corpus, recording), join_words(true_words))
        split = "dev" if recording in dev_recordings else "train"
        for word, true_word in zip(alignment.words, true_words, strict=True):
            is_inside[split].append(true_word.start <= (word.start + word.end) / 2 <= true_word.end)
    for split, outcomes in is_inside.items():
        print(f"Words of {split} with their middle in the true span: {sum(outcomes)} of {len(outcomes)}")


def measure_swapped_transcripts(model: Path, corpus: Path, clips: Clips, scratch: Path) -> None:
    """Give a few clips each other's transcripts, and count those that get the lowest alignment scores."""
    swapped = np.random.default_rng(0).choice(len(clips), round(SWAPPED_SHARE * len(clips)), replace=False)
    rows = list(clips)
    for row, other_row in zip(swapped, np.roll(swapped, 1), strict=True):
        rows[row] = clips[row] | {"text": clips[other_row]["text"]}
    source = write_manifest(scratch / "swapped.jsonl", rows, corpus)
    run_command("prepare", source, "--output_dir", scratch / "aligned", "--align_model", model)
    worst_ids = load_from_disk(scratch / "aligned")["train"].sort("align_score")["id"][: len(clips) // 10]
    found = sum(clips[row]["id"] in worst_ids for row in swapped)
    print(f"Swapped transcripts among the worst tenth: {found} of {len(swapped)}")


def main(model: Path, corpus: Path) -> None:
    with TemporaryDirectory() as folder:
        scratch = Path(folder)
        splits = build_dataset(corpus / "mgb3", cache_dir=scratch)
        dev = splits["dev"].to_list()
        all_clips = concatenate_datasets(list(splits.values())).to_list()
        recognizer = Recognizer(model, vad=False)
        measure_long_audio(recognizer, dev)
        measure_beam_search(model, corpus, dev, scratch)
        measure_word_times(recognizer, corpus, dev)
        measure_swapped_transcripts(model, corpus, all_clips, scratch)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve())
