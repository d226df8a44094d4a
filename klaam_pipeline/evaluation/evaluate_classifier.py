"""Scoring a classifier on corpora."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from datasets import Dataset

from klaam_pipeline import terminal
from klaam_pipeline.audio import Samples
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.errors import InputError
from klaam_pipeline.evaluation.label_files import predictions_of, write_label_evaluation
from klaam_pipeline.inference.classifier_model import ClassifierModel, ScoredRecording
from klaam_pipeline.modeling.precision import dtype_name
from klaam_pipeline.prepare.prepared_folder import decode_clip
from klaam_pipeline.scoring.labels.metrics import Results

logger = logging.getLogger(__name__)


def evaluate_classifier(
    model: ClassifierModel,
    corpora: Sequence[ClipSet],
    group_by: Sequence[str],
    folder: Path | None,
    more_details: Results,
) -> Results:
    """Label and score every clip, write the result files to any `folder`, and return the metrics."""
    for corpus in corpora:
        _check_labels(corpus, model)
    logits = []
    for corpus in corpora:
        longest_first = np.argsort(-corpus.seconds, kind="stable")
        scored = [clip.logits for clip in score_clips(model, corpus.clips, longest_first.tolist())]
        logits.append(np.stack(scored)[longest_first.argsort()])
    predictions = predictions_of(corpora, np.concatenate(logits), model.labels, group_by)
    details = {"model": model.name, "dtype": dtype_name(model.dtype), **more_details}
    return write_label_evaluation(folder, predictions, corpora, details)


def score_clips(model: ClassifierModel, clips: Dataset, rows: Sequence[int]) -> Iterator[ScoredRecording]:
    """Yield the logits of these rows of a prepared split."""
    stored = clips.select_columns(["id", "audio"])

    def samples_of(row: int) -> list[Samples]:
        clip = stored[row]
        return [decode_clip(clip["id"], clip["audio"]["bytes"])]

    with terminal.progress_bar() as progress:
        scored = model.score_each(map(samples_of, rows))
        yield from progress.track(scored, total=len(rows), description="Classifying clips")


def _check_labels(corpus: ClipSet, model: ClassifierModel) -> None:
    references = set(corpus.targets)
    unknown = sorted(references.difference(model.labels))
    if len(unknown) == len(references):
        raise InputError(
            f"{corpus.name}: has labels such as {unknown[0]}, and {model.name} knows only "
            f"{', '.join(model.labels)[:300]}; give the label_column that has those"
        )
    if unknown:
        message = "%s: the model does not know %s, so those clips count as wrong; where can leave them out"
        logger.warning(message, corpus.name, ", ".join(unknown)[:300])
