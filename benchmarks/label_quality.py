"""How well long recordings are cut and labelled, against a corpus's own transcripts."""

import argparse
import json
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import klaam_pipeline as kp
from klaam_pipeline import audio
from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.prepare import corpus
from klaam_pipeline.prepare.pseudo_label_folder import CORPUS_NAME
from klaam_pipeline.scoring import edits
from klaam_pipeline.segment import Segment
from klaam_pipeline.text import normalize

Row = dict[str, Any]


def joined(arguments: argparse.Namespace) -> None:
    """Compare the WER of a split's clips with that of the same clips joined into one recording."""
    clips = kp.build_dataset(arguments.corpus, split=arguments.split)[arguments.split]
    samples = [audio.from_flac(cell["bytes"]) for cell in clips["audio"][:]]
    at_pauses = kp.Recognizer(arguments.model)
    hypotheses = {
        "clip by clip": " ".join(at_pauses.transcribe(clip).text for clip in samples),
        "joined, cut at pauses": at_pauses.transcribe(np.concatenate(samples)).text,
        "joined, in plain windows": kp.Recognizer(arguments.model, vad=False)
        .transcribe(np.concatenate(samples))
        .text,
    }
    for name, text in hypotheses.items():
        rates: Any = kp.score(
            references=[" ".join(clips["text"][:])], hypotheses=[text], normalization="folded"
        )
        print(f"{name}: WER {rates['wer']:.2%}, CER {rates['cer']:.2%}")


def coverage(arguments: argparse.Namespace) -> None:
    """Give the share of the transcribed time that the labelled clips cover."""
    covered = total = 0.0
    for segments, rows in read_recordings(arguments):
        for segment in segments:
            end = segment.end or segment.start
            total += end - segment.start
            covered += sum(max(min(end, row["end"]) - max(segment.start, row["start"]), 0) for row in rows)
    print(f"The clips cover {covered / total:.1%} of {total / 60:.1f} transcribed minutes")


def confidence(arguments: argparse.Namespace) -> None:
    """Give the true CER of the clips above and below the median confidence."""
    labelled = [(segments, rows) for segments, rows in read_recordings(arguments) if rows]
    clips = [clip for segments, rows in labelled for clip in count_errors(segments, rows)]
    middle = median(clip_confidence for clip_confidence, _ in clips)
    for name, is_better in (("better", True), ("worse", False)):
        half = [counts for clip_confidence, counts in clips if (clip_confidence > middle) == is_better]
        cer = sum(counts.errors for counts in half) / sum(counts.length for counts in half)
        print(f"The {name} half, {len(half):,} clips, has a CER of {cer:.2%}")
    print(f"The median confidence is {middle:.3f}")


def count_errors(segments: list[Segment], rows: list[Row]) -> list[tuple[float, edits.EditCounts]]:
    """Return each clip's confidence and errors, against the true words that align with its own."""
    words_by_clip = [normalize(row["text"], "folded").split() for row in rows]
    clip_of_word = iter([number for number, words in enumerate(words_by_clip) for _ in words])
    reference = normalize(" ".join(segment.text for segment in segments), "folded")
    true_words: list[list[str]] = [[] for _ in rows]
    clip = 0
    for true_word, word in edits.align_words(reference, " ".join(map(" ".join, words_by_clip))):
        clip = next(clip_of_word) if word else clip
        if true_word:
            true_words[clip].append(true_word)
    return [
        (row["confidence"], edits.count_characters(" ".join(truth), " ".join(words)))
        for row, truth, words in zip(rows, true_words, words_by_clip, strict=True)
    ]


def read_recordings(arguments: argparse.Namespace) -> list[tuple[list[Segment], list[Row]]]:
    """Return the true segments and the labelled clips of each of the corpus's audio files."""
    segments = corpus.read(arguments.corpus, CorpusOptions()).only(arguments.split).segments
    rows = list(map(json.loads, (arguments.labels / CORPUS_NAME).read_bytes().splitlines()))
    return [
        (
            sorted(
                (segment for segment in segments if segment.audio.file == file),
                key=lambda segment: segment.start,
            ),
            [row for row in rows if Path(row["audio"]).name == file.name],
        )
        for file in sorted({segment.audio.file for segment in segments})
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    subparsers = parser.add_subparsers(required=True)
    for measure in (joined, coverage, confidence):
        subparser = subparsers.add_parser(measure.__name__, help=measure.__doc__)
        subparser.set_defaults(measure=measure)
        subparser.add_argument("model" if measure is joined else "labels", type=Path)
        subparser.add_argument("corpus", type=Path)
        subparser.add_argument("--split", default="dev" if measure is joined else "train")
    arguments = parser.parse_args()
    arguments.measure(arguments)


if __name__ == "__main__":
    main()
