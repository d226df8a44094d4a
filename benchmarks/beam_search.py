"""Compare pruned and unpruned language models, and our beam search with other packages' decoders.

Every contender decodes the same emissions, with the untuned weights and the default beam. Times are CPU
seconds. ctc-beam-decoder and pyctcdecode (with kenlm) take part if they are installed.
"""

import argparse
import importlib
import importlib.util
import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import jiwer

from klaam_pipeline import audio, build_dataset, terminal
from klaam_pipeline.config.options import CorpusOptions, DecodingOptions
from klaam_pipeline.inference.alphabet import Alphabet, Emissions, greedy_path
from klaam_pipeline.inference.beam_search import BeamSearch
from klaam_pipeline.inference.ctc_checkpoint import CTCCheckpoint
from klaam_pipeline.inference.lm_weights import LMWeights
from klaam_pipeline.lm import arpa
from klaam_pipeline.lm.kneser_ney import estimate
from klaam_pipeline.lm.sentences import read_sentences
from klaam_pipeline.text import normalize

ORDER = 4
BEAM_SIZE = DecodingOptions().beam_size
WEIGHTS = LMWeights()
PEERS = ("ctc_beam_decoder", "pyctcdecode")
HEADER = ["decoder", "model", "MB", "load s", "audio s/s", "WER", "CER"]

Decode = Callable[[Emissions], str]
Clips = Sequence[tuple[str, Emissions]]  # each clip's reference and emissions


def load_ours(file: Path, alphabet: Alphabet) -> Decode:
    search = BeamSearch(file, alphabet, BEAM_SIZE)
    return lambda emissions: alphabet.text(search(emissions, WEIGHTS))


def load_peer(package: str, file: Path, alphabet: Alphabet) -> Decode:
    """Load a decoder with pyctcdecode's interface, with weights that score a whole sentence as ours do."""
    columns = [*alphabet.pause_ids, *alphabet.token_to_id.values()]
    decoder = importlib.import_module(package).build_ctcdecoder(
        ["", " ", *alphabet.token_to_id],
        str(file),
        unigrams=arpa.read_words(file),
        alpha=WEIGHTS.lm_weight,
        beta=WEIGHTS.word_bonus,
        unk_score_offset=-WEIGHTS.unknown_penalty / (WEIGHTS.lm_weight * math.log(10)),
    )
    return lambda emissions: decoder.decode(emissions[:, columns], beam_width=BEAM_SIZE)


def measure(load: Callable[[], Decode], alphabet: Alphabet, clips: Clips) -> list[str]:
    """Return the time to load, the speed, and the WER and CER of the folded text."""
    started = time.process_time()
    decode = load()
    loaded = time.process_time()
    hypotheses = [decode(emissions) for _, emissions in clips]
    decoding_seconds = time.process_time() - loaded

    audio_seconds = alphabet.frame_seconds * sum(len(emissions) for _, emissions in clips)
    references = [normalize(reference, "folded") for reference, _ in clips]
    hypotheses = [normalize(hypothesis, "folded") for hypothesis in hypotheses]
    return [
        f"{loaded - started:.1f}",
        f"{audio_seconds / decoding_seconds:,.0f}",
        f"{jiwer.wer(references, hypotheses):.2%}",
        f"{jiwer.cer(references, hypotheses):.2%}",
    ]


def compare(sentences: Sequence[str], alphabet: Alphabet, clips: Clips, scratch: Path) -> list[list[str]]:
    """Return a row of `HEADER` for each contender."""
    files = {name: scratch / f"{name}.arpa" for name in ("unpruned", "pruned")}
    for name, file in files.items():
        arpa.write(estimate(sentences, ORDER, prune=name == "pruned"), file)

    def load_greedy() -> Decode:
        return lambda emissions: alphabet.text(greedy_path(emissions))

    contenders: list[tuple[str, str, Callable[[Path, Alphabet], Decode]]] = [
        ("ours", name, load_ours) for name in files
    ]
    for package in filter(importlib.util.find_spec, PEERS):
        contenders.append((package, "pruned", partial(load_peer, package)))

    rows = [["greedy", "-", "-", *measure(load_greedy, alphabet, clips)]]
    for decoder, name, load in contenders:
        megabytes = f"{files[name].stat().st_size / 1e6:.1f}"
        figures = measure(partial(load, files[name], alphabet), alphabet, clips)
        rows.append([decoder, name, megabytes, *figures])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a CTC model that writes characters")
    parser.add_argument("corpus", help="the clips to decode")
    parser.add_argument("text", nargs="+", help="the language model's sources, as for `klaam-pipeline lm`")
    parser.add_argument("--split", default="dev", help="of the corpus")
    arguments = parser.parse_args()

    model = CTCCheckpoint(arguments.model, DecodingOptions())
    sentences: list[str] = []
    for source in arguments.text:
        sentences += map(model.rules, read_sentences(source, "train", CorpusOptions()))
    with TemporaryDirectory() as scratch:
        clips = []
        for clip in build_dataset(arguments.corpus, split=arguments.split, cache_dir=scratch)[
            arguments.split
        ]:
            (emissions,) = model.emit([audio.from_flac(clip["audio"]["bytes"])])
            clips.append((clip["text"], emissions))
        print(terminal.table(HEADER, compare(sentences, model.alphabet, clips, Path(scratch))))


if __name__ == "__main__":
    main()
