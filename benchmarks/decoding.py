"""Usage: python -m benchmarks.decoding MODEL CORPUS_DIR

Beam search, long audio and alignment, for the model of recipes/commands on its corpus.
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
from klaam_pipeline.files import write_json_lines

SWAPPED_SHARE = 0.05


def command(*words: object) -> None:
    subprocess.run([sys.executable, "-m", "klaam_pipeline", *map(str, words)], check=True, stdout=sys.stderr)


def manifest(file: Path, clips: list[dict[str, Any]], corpus: Path) -> Path:
    rows = [
        {key: clip[key] for key in ("id", "start", "end", "text")}
        | {"audio": str(corpus / "mgb3/wav" / f"{clip['recording']}.flac")}
        for clip in clips
    ]
    write_json_lines(file, rows)
    return file


def word_errors(source: Path, model: Path, work: Path, *flags: object) -> int:
    command(
        "evaluate", source, "--model", model, "--output_dir", work / "scored", "--cache_dir", work, *flags
    )
    return json.loads((work / "scored/metrics.json").read_bytes())["words"]["errors"]


def beam_search(model: Path, corpus: Path, dev: list[dict[str, Any]], work: Path) -> None:
    """Each half of the dev speakers is scored with weights that were tuned on the other half."""
    lm, copy = work / "lm.arpa", work / "model"
    command("lm", corpus / "mgb3", corpus / "subtitled", "--output", lm)
    copy.mkdir()  # tune saves into it
    for file in [*model.glob("*config.json"), model / "vocab.json", model / "model.safetensors"]:
        (copy / file.name).symlink_to(file)
    recordings = sorted({clip["recording"] for clip in dev})
    halves = [
        manifest(
            work / f"half{n}.jsonl", [clip for clip in dev if clip["recording"] in recordings[n::2]], corpus
        )
        for n in (0, 1)
    ]
    greedy = searched = 0
    for tuned, scored in (halves, halves[::-1]):
        command("tune", tuned, "--model", copy, "--lm", lm, "--cache_dir", work)
        greedy += word_errors(scored, copy, work)
        searched += word_errors(scored, copy, work, "--lm", lm)
    words = sum(len(clip["text"].split()) for clip in dev)
    print(f"WER clip by clip: {greedy / words:.1%} greedy, {searched / words:.1%} with the language model")


def long_audio(recognizer: Recognizer, dev: list[dict[str, Any]]) -> None:
    joined = np.concatenate([audio.from_flac(clip["audio"]["bytes"]) for clip in dev])
    wer = jiwer.wer(" ".join(clip["text"] for clip in dev), recognizer.transcribe(joined).text)
    print(f"WER of the same clips as one recording of {len(joined) / audio.SAMPLE_RATE:.0f} s: {wer:.1%}")


def word_times(recognizer: Recognizer, corpus: Path, dev: list[dict[str, Any]]) -> None:
    truth = defaultdict(list)
    for recording, _, start, seconds, word in map(
        str.split, (corpus / "words.ctm").read_text("utf-8").splitlines()
    ):
        truth[recording].append((float(start), float(start) + float(seconds), word))
    inside: dict[str, list[bool]] = defaultdict(list)
    for recording, spans in truth.items():
        aligned = recognizer.align(
            corpus / f"mgb3/wav/{recording}.flac", " ".join(word for *_, word in spans)
        )
        inside["dev" if any(clip["recording"] == recording for clip in dev) else "train"] += [
            start <= (word.start + word.end) / 2 <= end
            for word, (start, end, _) in zip(aligned.words, spans, strict=True)
        ]
    for split, own in inside.items():
        print(f"Words of {split} with their middle in the true span: {sum(own)} of {len(own)}")


def swapped_transcripts(model: Path, corpus: Path, clips: list[dict[str, Any]], work: Path) -> None:
    chosen = np.random.default_rng(0).choice(len(clips), round(SWAPPED_SHARE * len(clips)), replace=False)
    texts = {int(row): clips[other]["text"] for row, other in zip(chosen, np.roll(chosen, 1), strict=True)}
    rows = [clip | {"text": texts.get(row, clip["text"])} for row, clip in enumerate(clips)]
    source = manifest(work / "swapped.jsonl", rows, corpus)
    command("prepare", source, "--output_dir", work / "aligned", "--align_model", model)
    worst = load_from_disk(work / "aligned")["train"].sort("align_score")["id"][: len(clips) // 10]
    found = sum(clips[row]["id"] in worst for row in texts)
    print(f"Swapped transcripts among the worst tenth: {found} of {len(texts)}")


def main(model: Path, corpus: Path) -> None:
    with TemporaryDirectory() as folder:
        work = Path(folder)
        splits = build_dataset(corpus / "mgb3", cache_dir=work)
        dev, recognizer = splits["dev"].to_list(), Recognizer(model)
        long_audio(recognizer, dev)
        beam_search(model, corpus, dev, work)
        word_times(recognizer, corpus, dev)
        swapped_transcripts(model, corpus, concatenate_datasets(list(splits.values())).to_list(), work)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*(Path(word).resolve() for word in sys.argv[1:]))
