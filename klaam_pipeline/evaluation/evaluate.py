"""Scoring a model on a corpus."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np

from klaam_pipeline import audio, terminal
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.errors import InputError
from klaam_pipeline.evaluation.leaderboard import write_leaderboard_manifest
from klaam_pipeline.evaluation.result_files import collect_metrics, utterances_of, write_evaluation
from klaam_pipeline.inference import lm_weights
from klaam_pipeline.inference.alphabet import Emissions
from klaam_pipeline.inference.any_decoder import AnyDecoder
from klaam_pipeline.inference.decoder import Decoder
from klaam_pipeline.inference.transcript import Transcript, join_words
from klaam_pipeline.modeling.precision import dtype_name
from klaam_pipeline.prepare import prepared_folder
from klaam_pipeline.prepare.pseudo_label_folder import is_pseudo_labelled
from klaam_pipeline.run_layout import EVALUATION_NAMES, LEADERBOARD_NAME, is_run
from klaam_pipeline.sampling.bucketing import Rows
from klaam_pipeline.scoring.error_rates import Results, Scores
from klaam_pipeline.scoring.protocols import ScoringRules
from klaam_pipeline.storage.outputs import require_replaceable

logger = logging.getLogger(__name__)


def require_free(folder: Path, *, for_leaderboard: bool, overwrite: bool) -> None:
    """Refuse to write results into a run or a dataset, or over someone's files."""
    if (
        folder.is_file()
        or is_run(folder)
        or prepared_folder.is_prepared(folder)
        or is_pseudo_labelled(folder)
    ):
        raise InputError(
            f"{folder}: is a file, a run or a dataset; give a folder of its own, such as {folder}-dev"
        )
    names = [*EVALUATION_NAMES, LEADERBOARD_NAME] if for_leaderboard else EVALUATION_NAMES
    require_replaceable((folder / name for name in names), overwrite=overwrite)


def evaluate(
    decoder: AnyDecoder,
    corpora: Sequence[ClipSet],
    rules: ScoringRules,
    folder: Path | None,
    group_by: Sequence[str] = (),
    more_details: Results | None = None,
) -> Results:
    """Decode and score the corpora, and return what metrics.json holds.

    The result files are written to `folder`. If that is None, nothing is written.
    """
    details: Results = {"model": decoder.model.name, "dtype": dtype_name(decoder.model.dtype), "lm": None}
    details |= more_details or {}
    if isinstance(decoder, Decoder):
        decoded = [texts for corpus in corpora for texts in _decode_clips(decoder, corpus)]
        hypotheses = [text for text, _ in decoded]
        if decoder.lm:
            details["lm"] = _describe_lm(decoder, corpora)
            details["greedy"] = Scores(utterances_of(corpora, [text for _, text in decoded]), rules).rates()
    else:
        hypotheses = [
            transcript.text for corpus in corpora for transcript in _transcribe_clips(decoder, corpus)
        ]

    utterances = utterances_of(corpora, hypotheses, group_by)
    scores = Scores(utterances, rules)
    if folder is None:
        return collect_metrics(scores, corpora, details)
    metrics = write_evaluation(folder, scores, corpora, details)
    if rules.protocol == "leaderboard":
        write_leaderboard_manifest(folder, corpora, utterances)
    return metrics


def read_longest_first(corpus: ClipSet) -> tuple[Rows, Iterator[audio.Samples]]:
    """Return the rows in an order in which clips of similar length share batches, and their audio."""
    rows = np.argsort(-corpus.seconds, kind="stable")
    return rows, map(_sample_reader(corpus), rows.tolist())


def _transcribe_clips(decoder: AnyDecoder, corpus: ClipSet) -> list[Transcript]:
    rows, clips = read_longest_first(corpus)
    transcripts = []
    with terminal.progress_bar() as progress:
        results = decoder.transcribe_each(([clip] for clip in clips), vad=False)
        for result in progress.track(results, total=len(rows), description="Decoding clips"):
            assert isinstance(result, Transcript), "the clips are decoded already"
            transcripts.append(result)
    return [transcripts[position] for position in rows.argsort()]


def _decode_clips(decoder: Decoder, corpus: ClipSet) -> list[tuple[str, str]]:
    """Return each clip's text, and if there is a language model also its text without it."""
    texts = [("", "")] * len(corpus.seconds)
    for row, emissions in emit_corpus(decoder, corpus):
        greedy = join_words(decoder.decode_greedily(emissions)) if decoder.lm else ""
        texts[row] = (join_words(decoder.decode(emissions)), greedy)
    return texts


def _sample_reader(corpus: ClipSet) -> Callable[[int], audio.Samples]:
    clips = corpus.clips.select_columns(["id", "audio"])

    def samples_of(row: int) -> audio.Samples:
        clip = clips[row]
        return prepared_folder.decode_clip(clip["id"], clip["audio"]["bytes"])

    return samples_of


def emit_corpus(decoder: Decoder, corpus: ClipSet) -> Iterator[tuple[int, Emissions]]:
    """Yield each clip's row number and emissions.

    The longest clips come first, so that batches need little padding and a lack of memory shows at once.
    """
    rows = np.argsort(-corpus.seconds, kind="stable").tolist()
    emitted = decoder.model.emit_each(rows, _sample_reader(corpus))
    with terminal.progress_bar() as progress:
        yield from progress.track(emitted, total=len(rows), description="Decoding clips")


def _describe_lm(decoder: Decoder, corpora: Sequence[ClipSet]) -> Results:
    """Return the language model's entry in the metrics."""
    digests = [lm_weights.digest_ids(corpus.column("id")) for corpus in corpora]
    tuned_on = decoder.tuned.corpus_digests if decoder.tuned else ()
    tuned_on_these_clips = any(digest in tuned_on for digest in digests)
    return {"file": str(decoder.lm), **asdict(decoder.weights), "tuned_on_these_clips": tuned_on_these_clips}
