"""What the tasks that write transcripts share: how they are scored, and what a saved model records."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.data.targets import text_edits
from klaam_pipeline.errors import InputError
from klaam_pipeline.evaluation.result_files import describe_unscored, utterances_of, write_evaluation
from klaam_pipeline.scoring.error_rates import Scores
from klaam_pipeline.scoring.protocols import ScoringRules
from klaam_pipeline.training.tasks.task import Task
from klaam_pipeline.training.validation_results import ValidationResult


class TranscriptTask(Task):
    """A task that is scored by its error rates. A subclass loads its model before it calls `__init__`."""

    name = "recognition"

    def __init__(self, recipe: Recipe) -> None:
        self._rules = ScoringRules(recipe.protocol, recipe.normalization, text_edits(recipe)).for_scoring
        self._group_by = recipe.group_by or []
        # A saved model records these, so that it is scored on text as it was trained on.
        recorded: dict[str, Any] = self.model.config.klaam_pipeline
        recorded["normalization"] = recipe.normalization
        if recipe.chars_to_ignore:
            recorded["chars_to_ignore"] = "".join(recipe.chars_to_ignore)
        if recipe.replacements:
            recorded["replacements"] = recipe.replacements

    def write_evaluation(
        self, folder: Path, evaluation: ValidationResult, corpora: Sequence[ClipSet]
    ) -> None:
        write_evaluation(folder, Scores(evaluation.utterances, evaluation.rules), corpora, {"lm": None})

    def _score_texts(
        self, step: int, corpora: Sequence[ClipSet], hypotheses: list[str], metrics: dict[str, float]
    ) -> ValidationResult:
        utterances = utterances_of(corpora, hypotheses, self._group_by)
        metrics = metrics | {"samples": len(hypotheses)}
        result = ValidationResult.score(step, utterances, self._rules, metrics, self._group_by)
        return replace(result, notes=list(describe_unscored(corpora)))


def require_words(evaluation: Sequence[ClipSet]) -> None:
    for corpus in evaluation:
        if not any(corpus.targets):
            raise InputError(f"{corpus.name}: has no words to score once normalised; check its transcripts")
