"""Scoring a model on a corpus."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from klaam_pipeline import audio, terminal
from klaam_pipeline.config.data_settings import CorpusEntry, DataSettings
from klaam_pipeline.config.load import make_recipe
from klaam_pipeline.config.options import CorpusOptions, DecodingOptions, PathLike
from klaam_pipeline.config.selection import Where
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.data.in_memory import as_corpus_path
from klaam_pipeline.data.load import load_evaluation
from klaam_pipeline.data.overlap import leave_out_trained
from klaam_pipeline.data.readers import StoredAudio
from klaam_pipeline.data.targets import text_edits
from klaam_pipeline.errors import InputError
from klaam_pipeline.evaluation.result_files import utterances_of, write_evaluation, write_leaderboard_manifest
from klaam_pipeline.inference import lm_weights
from klaam_pipeline.inference.alphabet import Emissions
from klaam_pipeline.inference.decoder import AnyDecoder, Decoder, load_decoder
from klaam_pipeline.inference.hotwords import read_hotwords
from klaam_pipeline.inference.model_files import is_classifier
from klaam_pipeline.inference.transcript import Transcript
from klaam_pipeline.pauses import join_words
from klaam_pipeline.prepare import prepared_folder
from klaam_pipeline.prepare.pseudo_label_folder import is_pseudo_labelled
from klaam_pipeline.report.page import write_report
from klaam_pipeline.report.run_page import read_run_settings
from klaam_pipeline.run_layout import (
    EVALUATION_NAMES,
    LEADERBOARD_NAME,
    MODEL_CONFIG_NAME,
    RECIPE_NAME,
    is_run,
)
from klaam_pipeline.sampling.bucketing import Rows
from klaam_pipeline.scoring.error_rates import Scores
from klaam_pipeline.scoring.protocols import ScoringRules
from klaam_pipeline.scoring.utterances import Results
from klaam_pipeline.storage.cache import cache_folder
from klaam_pipeline.storage.outputs import require_replaceable

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class EvaluationSettings:
    """The corpora, the model, and the scoring rules if a recipe gives them."""

    data: DataSettings
    model: str
    rules: ScoringRules | None = None
    where: Where | None = None  # the evaluation's own, which is in `data` too

    @classmethod
    def of(
        cls,
        corpus: Any,
        recipe_file: PathLike | None,
        model: PathLike | None,
        split: str | None,
        reading: CorpusOptions,
        recipe_keys: Mapping[str, Any],
    ) -> "EvaluationSettings":
        """Return the settings that the arguments of `evaluate` give. Keys that are None are not given."""
        if (corpus is None) == (recipe_file is None):
            raise InputError("name what to evaluate on once: as a corpus, or with --recipe")
        keys = {key: value for key, value in recipe_keys.items() if value is not None}
        if isinstance(keys.get("group_by"), str):
            keys["group_by"] = [keys["group_by"]]
        if recipe_file is not None:
            if reading.corrections:
                keys["corrections"] = reading.corrections
            if replace(reading, corrections=None) != CorpusOptions():
                raise InputError(f"{recipe_file}: says how its corpora are read; put those options in it")
            return _of_recipe(
                Path(recipe_file).expanduser(), model, keys | {"eval_split_name": split} if split else keys
            )
        if model is None:
            raise InputError("there is no model to evaluate; give --model")
        data = DataSettings(**keys)
        path, name = as_corpus_path(corpus, data.cache_dir)
        entry = CorpusEntry(path, name, split, **asdict(reading))
        return cls(data=replace(data, eval=(entry,)), model=os.fspath(model), where=data.where)


def _of_recipe(file: Path, model: PathLike | None, keys: Mapping[str, Any]) -> EvaluationSettings:
    file = file / RECIPE_NAME if file.is_dir() else file
    recipe = make_recipe(file, keys)
    is_in_run = (file.parent / MODEL_CONFIG_NAME).is_file()  # which may have moved since
    model = model or (file.parent if is_in_run else recipe.training_arguments.get("output_dir"))
    if not model:
        raise InputError(f"{file}: has no output_dir, and lies beside no model; give --model")
    rules = None
    if "normalization" not in recipe.task_keys.without_effect:
        rules = ScoringRules(recipe.protocol, recipe.normalization, text_edits(recipe)).for_scoring
    return EvaluationSettings(
        data=recipe, model=os.fspath(model), rules=rules, where=recipe.where if "where" in keys else None
    )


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


def evaluate_model(
    settings: EvaluationSettings, decoding: DecodingOptions, folder: Path | None, *, include_trained: bool
) -> Results:
    """Score any model on a recipe's evaluation corpora. The rules default to the model's own."""
    data = settings.data
    if data.task_keys.label_column or is_classifier(settings.model):
        metrics = _evaluate_classifier(settings, decoding, folder, include_trained)
    else:
        corpora, details = clips_to_score(settings, include_trained)
        decoder = load_decoder(settings.model, decoding)
        if decoding.hotwords:
            details["hotwords"] = len(read_hotwords(decoding.hotwords))
        rules = settings.rules or decoder.rules
        metrics = evaluate(decoder, corpora, rules, folder, data.group_by or (), details)
    if folder:
        write_report(folder)
    return metrics


def clips_to_score(settings: EvaluationSettings, include_trained: bool) -> tuple[list[ClipSet], Results]:
    """Return the corpora to score, and what the metrics say of the model's run."""
    corpora = load_evaluation(settings.data, settings.where)
    cache = cache_folder(settings.data.cache_dir)
    corpora, counts = leave_out_trained(corpora, settings.model, cache, include=include_trained)
    model_settings = read_run_settings(Path(settings.model).expanduser())
    return corpora, {**counts, "model_settings": model_settings} if model_settings else {**counts}


def _evaluate_classifier(
    settings: EvaluationSettings, decoding: DecodingOptions, folder: Path | None, include_trained: bool
) -> Results:
    from klaam_pipeline.evaluation.classify import evaluate_classifier  # these import torch
    from klaam_pipeline.inference.classifier_model import ClassifierModel

    if settings.rules or decoding.lm or decoding.hotwords or decoding.target_lang:
        raise InputError(
            f"{settings.model}: is a classifier; leave out lm, hotwords, target_lang, normalization "
            "and protocol"
        )
    model = ClassifierModel(settings.model, decoding)
    label_column = settings.data.label_column or model.label_column
    data = replace(settings.data, task="classification", label_column=label_column)
    corpora, details = clips_to_score(replace(settings, data=data), include_trained)
    return evaluate_classifier(model, corpora, data.group_by or (), folder, details)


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
    details: Results = {"model": decoder.model.name, "dtype": decoder.model.dtype_name, "lm": None}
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
    metrics = write_evaluation(folder, scores, corpora, details)
    if folder and rules.protocol == "leaderboard":
        write_leaderboard_manifest(folder, corpora, utterances)
    return metrics


def read_longest_first(corpus: ClipSet) -> tuple[Rows, Iterator[audio.Samples]]:
    """Return the rows in an order in which clips of similar length share batches, and their audio."""
    rows = np.argsort(-corpus.seconds, kind="stable")
    return rows, map(StoredAudio(corpus).decode, rows.tolist())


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


def emit_corpus(decoder: Decoder, corpus: ClipSet) -> Iterator[tuple[int, Emissions]]:
    """Yield each clip's row number and emissions.

    The longest clips come first, so that batches need little padding and a lack of memory shows at once.
    """
    rows = np.argsort(-corpus.seconds, kind="stable").tolist()
    emitted = decoder.model.emit_each(rows, StoredAudio(corpus).decode)
    with terminal.progress_bar() as progress:
        yield from progress.track(emitted, total=len(rows), description="Decoding clips")


def _describe_lm(decoder: Decoder, corpora: Sequence[ClipSet]) -> Results:
    """Return the language model's entry in the metrics."""
    digests = [lm_weights.digest_ids(corpus.column("id")) for corpus in corpora]
    tuned_on = decoder.tuned.corpus_digests if decoder.tuned else ()
    tuned_on_these_clips = any(digest in tuned_on for digest in digests)
    return {"file": str(decoder.lm), **asdict(decoder.weights), "tuned_on_these_clips": tuned_on_these_clips}
