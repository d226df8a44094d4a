"""Scoring a model on a corpus."""

import logging
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import numpy as np

from klaam_pipeline import audio, terminal
from klaam_pipeline.clips import prepared_folder
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.errors import InputError
from klaam_pipeline.evaluation.result_files import utterances_of, write_evaluation
from klaam_pipeline.inference import lm_weights
from klaam_pipeline.inference.alphabet import Emissions
from klaam_pipeline.inference.decoder import Decoder
from klaam_pipeline.modeling.precision import dtype_name
from klaam_pipeline.run_layout import is_run
from klaam_pipeline.scoring.error_rates import Results, Scores
from klaam_pipeline.scoring.protocols import ScoringRules
from klaam_pipeline.scoring.summary import RATE_NAMES
from klaam_pipeline.segment import Word

logger = logging.getLogger(__name__)


def require_free(folder: Path) -> None:
    """An earlier evaluation may be replaced. The results of a run, and a prepared dataset, may not."""
    if folder.is_file() or is_run(folder) or prepared_folder.is_prepared(folder):
        raise InputError(
            f"{folder}: is a file, a run or a dataset; give a folder of its own, such as {folder}-dev"
        )


def evaluate(decoder: Decoder, corpus: ClipSet, rules: ScoringRules, folder: Path) -> Results:
    texts, greedy_texts = [""] * len(corpus.seconds), [""] * len(corpus.seconds)
    for row, emissions in emit_corpus(decoder, corpus):
        texts[row] = join_words(decoder.decode(emissions))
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


def join_words(words: list[Word]) -> str:
    return " ".join(word.text for word in words)


def emit_corpus(decoder: Decoder, corpus: ClipSet) -> Iterator[tuple[int, Emissions]]:
    """Longest first, so that batches pad little and too little memory shows at once."""
    clips, rows = corpus.clips.select_columns("audio"), np.argsort(-corpus.seconds, kind="stable").tolist()
    emitted = decoder.model.emit_each(rows, lambda row: audio.from_flac(clips[row]["audio"]["bytes"]))
    with terminal.progress_bar() as progress:
        yield from progress.track(emitted, total=len(rows), description="Decoding clips")
