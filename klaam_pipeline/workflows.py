"""The steps of each command that joins several packages. The command line and the Python API call these.

Each function imports what it needs, so that a command that runs no model does not wait for torch.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from klaam_pipeline.config.options import CorpusOptions, DecodingOptions
from klaam_pipeline.config.recipe import CorpusEntry, Recipe
from klaam_pipeline.errors import InputError
from klaam_pipeline.run_layout import LM_WEIGHTS_NAME, RECIPE_NAME, REPORT_NAME, is_run

if TYPE_CHECKING:
    from klaam_pipeline.config.selection import Where
    from klaam_pipeline.data.clip_set import ClipSet
    from klaam_pipeline.data.plan import Plan
    from klaam_pipeline.evaluation.settings import EvaluationSettings
    from klaam_pipeline.evaluation.tune_lm import TuningResult
    from klaam_pipeline.lm.kneser_ney import NgramModel
    from klaam_pipeline.prepare.model_pass import ModelPass
    from klaam_pipeline.scoring.error_rates import Results
    from klaam_pipeline.scoring.protocols import ScoringRules

logger = logging.getLogger(__name__)


def prepare_corpus(
    source: str,
    output_dir: str,
    options: CorpusOptions,
    *,
    split: str | None,
    min_seconds: float | None,
    max_seconds: float | None,
    num_workers: int | None,
    overwrite: bool,
    align_model: str | None,
    align_dtype: str,
    min_align_score: float,
) -> Path:
    """Cut a corpus into clips, write its report, and return the prepared folder."""
    from klaam_pipeline.prepare import build
    from klaam_pipeline.report.page import write_report

    corpus = build.read_split(source, options, split)
    bounds = corpus.default_bounds.overridden(min_seconds, max_seconds)
    model_pass = _load_model_pass(align_model, align_dtype, min_align_score) if align_model else None
    folder = build.prepare(corpus, bounds, output_dir, None, num_workers, model_pass, overwrite=overwrite)
    if not (folder / REPORT_NAME).exists():  # it is there if nothing had to be cut
        write_report(folder)
    return folder


def plan_run(recipe: Recipe, world_size: int) -> Plan:
    """Return what a recipe would train on, without loading its model."""
    from klaam_pipeline.config import defaults
    from klaam_pipeline.config.machine import Machine
    from klaam_pipeline.data import revisions
    from klaam_pipeline.data.filters import select_trainable
    from klaam_pipeline.data.joining import join_clips
    from klaam_pipeline.data.load import load_data
    from klaam_pipeline.data.plan import make_schedule, require_world_size, summarize
    from klaam_pipeline.data.run_size import RunSize, assumed_batch_seconds
    from klaam_pipeline.frames import wav2vec2_frames
    from klaam_pipeline.modeling.model_facts import assume_model, frame_counter

    require_world_size(world_size)
    machine = Machine.guess(use_cpu=bool(recipe.training_arguments.get("use_cpu")), world_size=world_size)
    recipe = defaults.with_task_defaults(revisions.pin(recipe, revisions.find_commits(recipe)))
    train, evaluation = load_data(recipe)
    if recipe.batch_seconds == "auto":
        logger.info("Only train can find batch_seconds; this plan assumes %g", assumed_batch_seconds(recipe))
    if recipe.classifies:
        train, _ = select_trainable(train, recipe, wav2vec2_frames)
        schedule = make_schedule(recipe, train, world_size, assumed_batch_seconds(recipe))
        return summarize(schedule, train, world_size, recipe, None)

    model = assume_model(recipe)
    recipe = defaults.with_model_defaults(recipe, model, machine)
    count_frames = frame_counter(recipe, model)
    train, _ = select_trainable(train, recipe, count_frames)
    size = RunSize(
        model=model, machine=machine, train=train, evaluation=evaluation, count_frames=count_frames
    )
    recipe = size.with_defaults(recipe)
    examples = join_clips(train, recipe, count_frames)
    schedule = make_schedule(recipe, examples, world_size, assumed_batch_seconds(recipe))
    return summarize(schedule, examples, world_size, recipe, size.describe(recipe, schedule.steps))


def evaluate_model(
    settings: EvaluationSettings, decoding: DecodingOptions, folder: Path | None, *, include_trained: bool
) -> Results:
    """Score any model on a recipe's evaluation corpora. The rules default to the model's own."""
    from klaam_pipeline.evaluation.evaluate import evaluate
    from klaam_pipeline.inference.any_decoder import load_decoder
    from klaam_pipeline.modeling import pretrained
    from klaam_pipeline.report.page import write_report

    recipe = settings.recipe
    if recipe.classifies or pretrained.describes_classifier(pretrained.load_config(settings.model)):
        metrics = _evaluate_classifier(settings, decoding, folder, include_trained)
    else:
        corpora, details = _clips_to_score(settings, include_trained)
        decoder = load_decoder(settings.model, decoding)
        rules = settings.rules or decoder.rules
        metrics = evaluate(decoder, corpora, rules, folder, recipe.group_by or (), details)
    if folder:
        write_report(folder)
    return metrics


def tune_language_model(
    entry: CorpusEntry,
    model: str,
    decoding: DecodingOptions,
    rules: ScoringRules | None,
    cache_dir: str | None,
    *,
    include_trained: bool,
    overwrite: bool,
) -> TuningResult:
    """Find and save the best weights for a language model on a corpus."""
    from klaam_pipeline.evaluation.settings import EvaluationSettings
    from klaam_pipeline.evaluation.tune_lm import tune
    from klaam_pipeline.inference.decoder import Decoder
    from klaam_pipeline.storage.outputs import require_replaceable

    require_replaceable([Path(model).expanduser() / LM_WEIGHTS_NAME], overwrite=overwrite)
    settings = EvaluationSettings(recipe=Recipe(eval=(entry,), cache_dir=cache_dir), model=model)
    (clips,), details = _clips_to_score(settings, include_trained)
    decoder = Decoder(model, decoding)
    result = tune(decoder, clips, rules or decoder.model.rules, overwrite=overwrite)
    return replace(result, trained_clips=details.get("trained_clips_scored", 0))


def chosen_rules(protocol: str | None, normalization: str | None) -> ScoringRules | None:
    """Return the scoring rules that the user names, if any."""
    from klaam_pipeline.scoring.protocols import ScoringRules

    if protocol and normalization:
        raise InputError("protocol has its own normalisation, and normalization is given too; remove one")
    return ScoringRules(protocol, normalization or "default") if protocol or normalization else None


def build_language_model(
    sources: Sequence[str],
    output: Path,
    options: CorpusOptions,
    *,
    order: int,
    split: str,
    normalization: str | None,
    where: Where | None = None,
    prune: bool = True,
    overwrite: bool = False,
) -> NgramModel:
    """Estimate an n-gram model from text files, corpora and runs, and write it as an ARPA file."""
    from klaam_pipeline.inference.lm_profile import record_of, record_profile
    from klaam_pipeline.lm import arpa, kneser_ney
    from klaam_pipeline.lm.sentences import require_within_limit
    from klaam_pipeline.storage import outputs

    outputs.require_replaceable([output, record_of(output)], overwrite=overwrite)
    require_within_limit(sources)
    rules = _language_model_rules(sources, normalization)
    model = kneser_ney.estimate(_read_sentences(sources, split, options, where, rules), order, prune=prune)
    arpa.write(model, output)
    record_profile(output, rules.normalization)
    return model


def _clips_to_score(settings: EvaluationSettings, include_trained: bool) -> tuple[list[ClipSet], Results]:
    """Return the corpora to score, and what the metrics say of the model's run."""
    from klaam_pipeline.data.load import load_evaluation
    from klaam_pipeline.data.overlap import leave_out_trained
    from klaam_pipeline.report.run_page import read_run_settings
    from klaam_pipeline.storage.cache import cache_folder

    corpora = load_evaluation(settings.recipe, settings.where)
    cache = cache_folder(settings.recipe.cache_dir)
    corpora, counts = leave_out_trained(corpora, settings.model, cache, include=include_trained)
    model_settings = read_run_settings(Path(settings.model).expanduser())
    return corpora, {**counts, "model_settings": model_settings} if model_settings else {**counts}


def _evaluate_classifier(
    settings: EvaluationSettings, decoding: DecodingOptions, folder: Path | None, include_trained: bool
) -> Results:
    from klaam_pipeline.evaluation.evaluate_classifier import evaluate_classifier
    from klaam_pipeline.inference.classifier_model import ClassifierModel

    if settings.rules or decoding.lm or decoding.target_lang:
        raise InputError(
            f"{settings.model}: is a classifier; leave out lm, target_lang, normalization and protocol"
        )
    model = ClassifierModel(settings.model, decoding)
    label_column = settings.recipe.label_column or model.label_column
    recipe = replace(settings.recipe, task="classification", label_column=label_column)
    corpora, details = _clips_to_score(replace(settings, recipe=recipe), include_trained)
    return evaluate_classifier(model, corpora, recipe.group_by or (), folder, details)


def _load_model_pass(model: str, dtype: str, min_score: float) -> ModelPass:
    from klaam_pipeline.inference.acoustic_model import AcousticModel
    from klaam_pipeline.inference.alignment.aligner import Aligner
    from klaam_pipeline.prepare.model_pass import ModelPass

    return ModelPass(Aligner(AcousticModel(model, DecodingOptions(dtype=dtype))), min_score)


def _language_model_rules(sources: Sequence[str], normalization: str | None) -> ScoringRules:
    """Return the profile and the edits of the runs among the sources, or else those of a default run."""
    from klaam_pipeline.config.load import load_recipe
    from klaam_pipeline.data.selection import text_edits
    from klaam_pipeline.scoring.protocols import ScoringRules

    runs = [path for source in sources if is_run(path := Path(source).expanduser())]
    recipes = [load_recipe(run / RECIPE_NAME) for run in runs] or [Recipe()]
    rules = {
        ScoringRules(None, normalization or recipe.normalization, text_edits(recipe)) for recipe in recipes
    }
    if len(rules) == 1:
        return rules.pop()
    if normalization:
        return ScoringRules(None, normalization)
    names = "; ".join(sorted(rule.name for rule in rules))
    raise InputError(f"the runs normalise their text differently ({names}); choose with --normalization")


def _read_sentences(
    sources: Sequence[str], split: str, options: CorpusOptions, where: Where | None, rules: ScoringRules
) -> Iterator[str]:
    """Yield the normalised sentences of each source, without the text that any of them is scored on."""
    from klaam_pipeline.data.load import run_text
    from klaam_pipeline.lm.held_out_text import SHORTEST_PASSAGE, HeldOutText
    from klaam_pipeline.lm.sentences import read_held_out, read_sentences

    # A run's text comes with its replacements made.
    rules_for_run = replace(rules, edits=replace(rules.edits, replacements=()))
    run_texts: dict[str, list[str]] = {}
    held_out: set[str] = set()
    for source in sources:
        if is_run(path := Path(source).expanduser()):
            trained, scored = run_text(path, where)
            run_texts[source] = list(map(rules_for_run, trained))
            held_out |= set(map(rules_for_run, scored)).difference(run_texts[source])
        else:  # a short sentence, such as a greeting, is in any text by chance
            texts = map(rules, read_held_out(source, split, options))
            held_out |= {text for text in texts if len(text.split()) >= SHORTEST_PASSAGE}
    held_out_text = HeldOutText(held_out)
    for source in sources:
        if source in run_texts:
            yield from run_texts[source]
        else:
            yield from held_out_text.remove_from(
                map(rules, read_sentences(source, split, options, where)), source
            )
