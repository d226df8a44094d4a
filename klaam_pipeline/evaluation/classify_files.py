"""Labelling audio files and prepared clips, as rows that a corpus can take as its metadata."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from klaam_pipeline import audio
from klaam_pipeline.errors import InputError
from klaam_pipeline.evaluation.evaluate_classifier import score_clips
from klaam_pipeline.inference.audio_input import as_recording
from klaam_pipeline.inference.classifier import Classification, classify_each
from klaam_pipeline.inference.classifier_model import ClassifierModel
from klaam_pipeline.prepare import prepared_folder
from klaam_pipeline.segment import CLIP_COLUMNS

Row = dict[str, Any]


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
