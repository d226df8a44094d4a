"""Measure how many missed words `--hotwords` recovers, and what it costs on speech without them.

The hotwords are drawn at random from the words of one corpus that the model gets wrong. A word is recovered
if every clip that lacked it then has it. Text is scored as `folded`.
"""

import argparse
import random
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import jiwer

from klaam_pipeline import audio, build_dataset, terminal
from klaam_pipeline.config.options import DecodingOptions
from klaam_pipeline.inference.alphabet import Emissions
from klaam_pipeline.inference.decoder import Decoder
from klaam_pipeline.pauses import join_words
from klaam_pipeline.text import normalize

Clips = list[tuple[str, Emissions]]  # with their references


def emit_corpus(decoder: Decoder, location: str) -> Clips:
    rows = (row for split in build_dataset(location).values() for row in split)
    emitted = decoder.model.emit_each(rows, lambda row: audio.from_flac(row["audio"]["bytes"]))
    return [(row["text"], emissions) for row, emissions in emitted]


def decode(decoder: Decoder, clips: Clips) -> list[str]:
    return [normalize(join_words(decoder.decode(emissions)), "folded") for _, emissions in clips]


def missed_words(clips: Clips, hypotheses: Sequence[str]) -> set[str]:
    """Return the words, as they are written, that some clip's hypothesis lacks."""
    return {
        word
        for (reference, _), hypothesis in zip(clips, hypotheses, strict=True)
        for word in normalize(reference, "spoken").split()
        if normalize(word, "folded") not in hypothesis.split()
    }


def describe_change(clips: Clips, before: list[str], after: list[str]) -> str:
    references = [normalize(normalize(text, "spoken"), "folded") for text, _ in clips]
    return f"{100 * jiwer.wer(references, before):.2f} to {100 * jiwer.wer(references, after):.2f}"


def measure(
    model: str, plain: Decoder, named: Clips, other: Clips, count: int, seeds: int
) -> list[list[str]]:
    """Return a row of the table for each draw of hotwords."""
    named_before = decode(plain, named)
    other_before = decode(plain, other)
    missed = sorted(missed_words(named, named_before))
    rows = []
    for seed in range(seeds):
        hotwords = random.Random(seed).sample(missed, min(count, len(missed)))
        with TemporaryDirectory() as scratch:
            file = Path(scratch, "hotwords.txt")
            file.write_text("\n".join(hotwords), "utf-8")
            decoder = Decoder(model, DecodingOptions(hotwords=str(file), lm=None if plain.lm else False))
        named_after = decode(decoder, named)
        recovered = set(hotwords) - missed_words(named, named_after)
        changes = [
            describe_change(named, named_before, named_after),
            describe_change(other, other_before, decode(decoder, other)),
        ]
        rows.append([f"{'with LM' if plain.lm else 'no LM'}, seed {seed}", str(len(recovered)), *changes])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("corpus", help="from which the hotwords are drawn")
    parser.add_argument("other_corpus")
    parser.add_argument("--words", type=int, default=30)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    decoders = [Decoder(arguments.model, DecodingOptions())]
    if decoders[0].lm:
        decoders.append(Decoder(arguments.model, DecodingOptions(lm=False)))
    named = emit_corpus(decoders[0], arguments.corpus)
    other = emit_corpus(decoders[0], arguments.other_corpus)
    rows = []
    for plain in decoders:
        rows += measure(arguments.model, plain, named, other, arguments.words, arguments.seeds)
    print(terminal.table(["", f"recovered of {arguments.words}", "WER", "WER of the other"], rows))


if __name__ == "__main__":
    main()
