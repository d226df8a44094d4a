"""Scoring a model on a corpus, and tuning its language model's weights on one."""

import logging
import math
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np

from klaam_pipeline import audio, terminal
from klaam_pipeline.clips import prepared_folder
from klaam_pipeline.data.load import ClipSet
from klaam_pipeline.errors import InputError
from klaam_pipeline.evaluation.result_files import utterances_of, write_evaluation
from klaam_pipeline.inference import lm_weights
from klaam_pipeline.inference.decoder import Decoder
from klaam_pipeline.inference.transcript import Emissions, Word
from klaam_pipeline.modeling.precision import dtype_name
from klaam_pipeline.scoring import edits
from klaam_pipeline.scoring.error_rates import Results, Scores
from klaam_pipeline.scoring.protocols import Rules
from klaam_pipeline.scoring.summary import RATE_NAMES

logger = logging.getLogger(__name__)

MAX_TUNING_SECONDS = 1200  # of audio, which the search decodes about 50 times


def require_free(folder: Path) -> None:
    """An earlier evaluation may be replaced. The results of a run, and a prepared dataset, may not."""
    if folder.is_file() or (folder / "plan.json").exists() or prepared_folder.is_prepared(folder):
        raise InputError(
            f"{folder}: is a file, a run or a dataset; give a folder of its own, such as {folder}-dev"
        )


def evaluate(decoder: Decoder, corpus: ClipSet, rules: Rules, folder: Path) -> Results:
    texts, greedy_texts = [""] * len(corpus.seconds), [""] * len(corpus.seconds)
    for row, emissions in _emit(decoder, corpus):
        texts[row] = _text(decoder.decode(emissions))
        greedy_texts[row] = decoder.model.alphabet.text(emissions.argmax(-1))
    utterances = utterances_of([corpus], texts)
    about: Results = {"model": decoder.model.name, "dtype": dtype_name(decoder.model.dtype), "lm": None}
    if decoder.lm:
        tuned, ids = decoder.tuned, [utterance.id for utterance in utterances]
        seen = bool(tuned and tuned.clips == lm_weights.digest_ids(ids))
        about["lm"] = {"file": str(decoder.lm), **asdict(decoder.weights), "tuned_on_these_clips": seen}
        greedy = Scores(utterances_of([corpus], greedy_texts), rules).results()
        about["greedy"] = {key: greedy[key] for key in RATE_NAMES if key in greedy}
        if seen:
            logger.warning("The language model's weights were tuned on these clips, which flatters the score")
    return write_evaluation(folder, Scores(utterances, rules), [corpus], about)


def tune(decoder: Decoder, corpus: ClipSet, rules: Rules, lm: Path) -> str:
    ids = corpus.clips["id"][:]
    if (every := math.ceil(corpus.seconds.sum() / MAX_TUNING_SECONDS)) > 1:
        corpus = corpus.select(range(0, len(ids), every))
    references = [rules(text) for text in corpus.clips["text"][:]]
    emitted = list(_emit(decoder, corpus))

    def count_errors(tried: lm_weights.Weights | None) -> tuple[int, int]:
        """Of words, and to break ties of characters. Without weights, those of greedy decoding."""
        decode = partial(decoder.decode, weights=tried) if tried else decoder.decode_greedily
        pairs = [(references[row], rules(_text(decode(own)))) for row, own in emitted]
        return (
            sum(edits.count_words(edits.align_words(*pair)).errors for pair in pairs),
            sum(edits.count_characters(*pair).errors for pair in pairs),
        )

    logger.info("Searching for weights on %s of audio", terminal.duration(corpus.seconds.sum()))
    best = lm_weights.search(count_errors)
    words = max(sum(len(reference.split()) for reference in references), 1)
    greedy, tuned = (count_errors(tried)[0] / words for tried in (None, best))
    lines = [f"On {len(references):,} clips, WER is {greedy:.2%} greedy and {tuned:.2%} with {best}"]
    if (folder := Path(decoder.model.name)).is_dir():
        lm_weights.Tuned(best, lm_weights.digest_file(lm), lm_weights.digest_ids(ids)).save(folder)
        return "\n".join([*lines, f"Saved in {folder}; --lm now uses these weights"])
    return "\n".join(
        [*lines, "The model is no local folder, so nothing is saved; give these flags with --lm"]
    )


def _text(words: list[Word]) -> str:
    return " ".join(word.text for word in words)


def _emit(decoder: Decoder, corpus: ClipSet) -> Iterator[tuple[int, Emissions]]:
    """Longest first, so that batches pad little and too little memory shows at once."""
    clips, rows = corpus.clips.select_columns("audio"), np.argsort(-corpus.seconds, kind="stable").tolist()
    emitted = decoder.model.emit_each(rows, lambda row: audio.from_flac(clips[row]["audio"]["bytes"]))
    with terminal.progress_bar() as progress:
        yield from progress.track(emitted, total=len(rows), description="Decoding clips")
