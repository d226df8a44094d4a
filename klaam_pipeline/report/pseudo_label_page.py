"""The values that the report of a model-labelled corpus shows."""

import base64
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from klaam_pipeline import audio
from klaam_pipeline.prepare.pseudo_label_folder import CORPUS_NAME, PseudoLabelManifest
from klaam_pipeline.prepare.slicing import LONGEST_CLIP_SECONDS, Bounds, Clip, cut
from klaam_pipeline.report.charts import line_chart
from klaam_pipeline.segment import AudioRef, Origin, Segment

DevClip = tuple[float, int, int]  # a confidence, character errors and characters

_STEPS = 200  # thresholds from 0 to 1
_BANDS = 5  # each with about as many clips
_CLIPS_IN_BAND = 2


@dataclass(frozen=True, kw_only=True)
class ErrorPoint:
    """The dev clips whose confidence is at least a threshold."""

    threshold: float
    cer: float
    kept_share: float  # of the characters


def error_curve(dev_clips: Sequence[DevClip]) -> list[ErrorPoint]:
    """Return a point for each threshold that keeps a clip, from the highest that keeps all."""
    if not dev_clips:
        return []
    confidences, errors, characters = np.array(dev_clips, float).T
    points = []
    for threshold in np.arange(int(confidences.min() * _STEPS), int(confidences.max() * _STEPS) + 1) / _STEPS:
        kept = confidences >= threshold
        if kept.any():
            cer = float(errors[kept].sum() / characters[kept].sum())
            kept_share = float(characters[kept].sum() / characters.sum())
            points.append(ErrorPoint(threshold=float(threshold), cer=cer, kept_share=kept_share))
    return points


def describe_pseudo_labels(folder: Path) -> dict[str, Any]:
    """Return the variables of the template labelled.html. The corpus is read a line at a time."""
    manifest = PseudoLabelManifest.read(folder)
    seconds = np.zeros(_STEPS + 1)
    # For each step of confidence, the clips that start earliest, since their audio is quickest to reach.
    examples: dict[int, list[dict[str, Any]]] = {}
    with (folder / CORPUS_NAME).open("rb") as corpus:
        for row in map(json.loads, corpus):
            step = int(round(row["confidence"] * _STEPS, 6))
            seconds[step] += row["end"] - row["start"]
            examples[step] = sorted([*examples.get(step, []), row], key=lambda row: row["start"])[
                :_CLIPS_IN_BAND
            ]
    kept_hours = seconds[::-1].cumsum()[::-1] / 3600
    curve = error_curve(manifest.dev_clips)
    lowest = min([min(examples, default=0) / _STEPS, *(point.threshold for point in curve[:1])])
    hours = [(step / _STEPS, kept_hours[step]) for step in range(int(lowest * _STEPS), _STEPS + 1)]
    errors = [(point.threshold, point.cer) for point in curve]
    charts = [
        line_chart("Hours kept", {"hours": hours}, thresholds_from=lowest),
        line_chart("True CER of the dev clips kept", {"CER": errors}, percent=True, thresholds_from=lowest),
    ]
    suggested = next((point for point in curve if point.threshold == manifest.suggested_threshold), None)
    return {
        "title": folder.resolve().name,
        "manifest": manifest,
        "charts": [chart for chart in charts if chart],
        "suggested": suggested,
        "suggested_hours": kept_hours[round(suggested.threshold * _STEPS)] if suggested else None,
        "dev_cer": curve[0].cer if curve else None,
        "bands": _bands(seconds, examples),
    }


def _bands(seconds: np.ndarray, examples: dict[int, list[dict[str, Any]]]) -> list[dict[str, Any]]:
    """Divide the range of confidence into bands of about equal hours, each with clips to play."""
    steps_by_band: dict[int, list[int]] = {}
    shares_below = (seconds.cumsum() - seconds) / max(seconds.sum(), 1e-9)
    for step in sorted(examples):
        steps_by_band.setdefault(int(shares_below[step] * _BANDS), []).append(step)
    bands = []
    for steps in reversed(steps_by_band.values()):
        rows = sorted((row for step in steps for row in examples[step]), key=lambda row: row["start"])
        bands.append(
            {
                "lowest": steps[0] / _STEPS,
                "highest": min((steps[-1] + 1) / _STEPS, 1),
                "seconds": float(seconds[steps].sum()),
                "clips": list(map(_with_audio, rows[:_CLIPS_IN_BAND])),
            }
        )
    return bands


def _with_audio(row: dict[str, Any]) -> dict[str, Any]:
    """Add a clip's audio, unless its recording has gone since."""
    file = Path(row["audio"])
    segment = Segment(
        id=row["id"],
        origin=Origin(CORPUS_NAME),
        split="train",
        recording=row["recording"],
        audio=AudioRef(file),
        start=row["start"],
        end=row["end"],
        references=(),
    )
    (clip,) = cut([segment], file, Bounds(0, LONGEST_CLIP_SECONDS))
    if not isinstance(clip, Clip):
        return row
    return row | {"flac_base64": base64.b64encode(audio.to_flac(clip.samples)).decode()}
