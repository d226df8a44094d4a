"""Running a classifier: scoring it on corpora, and labelling audio files and prepared clips."""

import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from datasets import Dataset

from klaam_pipeline import audio, terminal
from klaam_pipeline.audio import Samples
from klaam_pipeline.audio.inputs import as_recording
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.errors import InputError
from klaam_pipeline.evaluation.result_files import predictions_of, write_evaluation
from klaam_pipeline.inference.classifier import Classification, classify_each
from klaam_pipeline.inference.classifier_model import ClassifierModel, ScoredRecording
from klaam_pipeline.prepare import prepared_folder
from klaam_pipeline.prepare.prepared_folder import decode_clip
from klaam_pipeline.scoring.accuracy import LabelScores
from klaam_pipeline.scoring.utterances import Results, Row
from klaam_pipeline.segment import CLIP_COLUMNS, require_distinct_labels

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
    details = {"model": model.name, "dtype": model.dtype_name, **more_details}
    return write_evaluation(folder, LabelScores(predictions), corpora, details)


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
    require_distinct_labels([*references, *model.labels], f"{corpus.name} and {model.name}")
    unknown = sorted(references.difference(model.labels))
    if len(unknown) == len(references):
        raise InputError(
            f"{corpus.name}: has labels such as {unknown[0]}, and {model.name} knows only "
            f"{', '.join(model.labels)[:300]}; give the label_column that has those"
        )
    if unknown:
        message = "%s: the model does not know %s, so those clips count as wrong; where can leave them out"
        logger.warning(message, corpus.name, ", ".join(unknown)[:300])


def find_inputs(paths: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """Return the audio files in `paths`, and the prepared folders."""
    prepared = list(filter(prepared_folder.is_prepared, paths))
    files = [file for path in paths if path not in prepared for file in audio.files_in(path)]
    return list(dict.fromkeys(files)), prepared


def classify_files(model: ClassifierModel, files: Sequence[Path], track: str) -> Iterator[Row | InputError]:
    """Yield a row for each file, or the error that says why it has none."""
    recordings = [as_recording(file, audio.SAMPLE_RATE, track) for file in files]
    for file, result in zip(files, classify_each(model, recordings), strict=True):
        yield (
            result if isinstance(result, InputError) else {"audio": os.fspath(file), **_cells(result, model)}
        )


def classify_prepared(model: ClassifierModel, folder: Path) -> Iterator[Row]:
    """Yield a row for each clip of each split."""
    for clips in prepared_folder.load(folder).values():
        for id, scored in zip(clips["id"][:], score_clips(model, clips, range(len(clips))), strict=True):
            yield {"id": id, **_cells(Classification.of(scored, model.labels), model)}


def _cells(result: Classification, model: ClassifierModel) -> Row:
    """The label is also under the name of the column that the model was trained on, such as dialect."""
    cells: Row = {"label": result.label}
    if model.label_column not in CLIP_COLUMNS:
        cells[model.label_column] = result.label
    confidence = result.probabilities[result.label]
    return cells | {
        "confidence": confidence,
        "seconds": result.seconds,
        "probabilities": result.probabilities,
    }
