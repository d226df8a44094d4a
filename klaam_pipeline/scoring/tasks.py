"""Each task's scores, and scoring from files or lists for any task."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from klaam_pipeline.config.options import Script
from klaam_pipeline.errors import InputError
from klaam_pipeline.scoring.error_rates import Scores
from klaam_pipeline.scoring.labels.metrics import LabelScores
from klaam_pipeline.scoring.labels.score import score_label_files, score_label_lists
from klaam_pipeline.scoring.protocols import ScoringRules
from klaam_pipeline.scoring.score_files import score_files
from klaam_pipeline.scoring.score_texts import score_texts
from klaam_pipeline.scoring.utterances import Results, TaskScores

SCORES_BY_TASK: dict[str, type[TaskScores]] = {"recognition": Scores, "classification": LabelScores}


def scores_of(record: Mapping[str, Any]) -> type[TaskScores]:
    """Return the scores that stored metrics or a stored plan are of. A recogniser's may name no task."""
    return SCORES_BY_TASK[record.get("task", "recognition")]


def score_transcripts(
    hypotheses: Any, references: Any, other: Any, rules: ScoringRules, script: Script, reading: dict[str, Any]
) -> Results:
    """Score lists of transcripts, or files with the keywords in `reading`. `other` is a second system."""
    if not isinstance(hypotheses, Path):
        return score_texts(hypotheses, references, rules, script, other)
    annotators = [references] if isinstance(references, Path | str) else list(references)
    files = [file for file in annotators if isinstance(file, Path)]
    if not files or len(files) < len(annotators) or not (other is None or isinstance(other, Path)):
        raise InputError("hypotheses is a file, so references and compare must be pathlib.Path objects too")
    return score_files(hypotheses, files, rules, script, other, **reading)


def score_labels(hypotheses: Any, references: Any, labels: Path | None, reading: dict[str, Any]) -> Results:
    """Score lists of labels, or files with the keywords in `reading`."""
    if not isinstance(hypotheses, Path):
        return score_label_lists(hypotheses, references)
    files = references if isinstance(references, list | tuple) else [references]
    if len(files) != 1 or not isinstance(files[0], Path):
        raise InputError("a clip has one right label; give the references as one file, a pathlib.Path")
    return score_label_files(hypotheses, files[0], labels=labels, **reading)
