"""The result files of a classifier's evaluation, which `train` and `evaluate` both write."""

import base64
import heapq
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from klaam_pipeline import audio
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.evaluation.result_files import (
    WORST_CLIPS,
    describe_clips,
    describe_unheard,
    unscored_rows,
    with_categories,
)
from klaam_pipeline.inference.classifier_model import to_probabilities
from klaam_pipeline.prepare.prepared_folder import decode_clip
from klaam_pipeline.run_layout import HYPOTHESES_NAME, METRICS_NAME, WORST_CLIPS_NAME
from klaam_pipeline.scoring.labels.metrics import LabelScores, Prediction, Results
from klaam_pipeline.storage.outputs import write_json, write_json_lines

_MAX_PLAYED_SAMPLES = 30 * audio.SAMPLE_RATE  # keeps the report small


def predictions_of(
    corpora: Sequence[ClipSet], logits: NDArray[np.float64], labels: Sequence[str], group_by: Sequence[str]
) -> list[Prediction]:
    """Pair each clip with its row of `logits`, which has those of all the corpora, end to end.

    The rows without usable audio come last, with no label.
    """
    references = [label for corpus in corpora for label in corpus.targets]
    clips = zip(describe_clips(corpora, group_by), references, logits, strict=True)
    predictions = [
        Prediction(
            label=labels[int(clip_logits.argmax())],
            reference=reference,
            probabilities=to_probabilities(clip_logits, labels),
            **clip,
        )
        for clip, reference, clip_logits in clips
    ]
    unheard = describe_unheard(corpora, group_by)
    return predictions + [Prediction(label=None, reference=row["target"], **clip) for clip, row in unheard]


def write_label_evaluation(
    folder: Path | None, predictions: Sequence[Prediction], corpora: Sequence[ClipSet], details: Results
) -> Results:
    """Return the metrics, and write them to any `folder` with the predictions and the surest mistakes."""
    metrics = LabelScores(predictions).results() | details | unscored_rows(corpora)
    if folder is not None:
        folder.mkdir(parents=True, exist_ok=True)
        write_json_lines(folder / HYPOTHESES_NAME, with_categories(list(map(asdict, predictions)), corpora))
        write_json_lines(folder / WORST_CLIPS_NAME, _surest_mistakes(predictions, corpora))
        write_json(folder / METRICS_NAME, metrics)
    return metrics


def _surest_mistakes(predictions: Sequence[Prediction], corpora: Sequence[ClipSet]) -> list[dict[str, Any]]:
    """Return the wrong predictions with the highest probability, each with the start of its audio."""
    places = [(corpus, row) for corpus in corpora for row in range(len(corpus.seconds))]
    confidences = {
        number: max((prediction.probabilities or {}).values())
        for number, prediction in enumerate(predictions)
        if prediction.label not in (None, prediction.reference)
    }
    mistakes = []
    for number in heapq.nlargest(WORST_CLIPS, confidences, key=confidences.__getitem__):
        corpus, row = places[number]
        clip = corpus.clips[row]
        flac = audio.to_flac(decode_clip(clip["id"], clip["audio"]["bytes"], count=_MAX_PLAYED_SAMPLES))
        added = {"confidence": confidences[number], "flac_base64": base64.b64encode(flac).decode()}
        mistakes.append(asdict(predictions[number]) | added)
    return mistakes
