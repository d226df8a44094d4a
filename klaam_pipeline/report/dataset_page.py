"""The values that the report of a prepared dataset shows."""

import base64
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset, concatenate_datasets
from numpy.typing import NDArray

from klaam_pipeline.prepare import prepared_folder
from klaam_pipeline.prepare.groups import measure_groups
from klaam_pipeline.prepare.schema import SCORE_COLUMN, has_scores
from klaam_pipeline.report.charts import histogram
from klaam_pipeline.segment import Rejection
from klaam_pipeline.text.normalization import normalize

_CLIPS_TO_PLAY = 8
_RARE_CHARACTERS = 20
_MAX_PLAYED_SECONDS = 60  # keeps the page small


def describe_dataset(folder: Path) -> dict[str, Any]:
    """Return the variables of the template data.html."""
    manifest = prepared_folder.read_manifest(folder)
    splits = prepared_folder.load(folder)
    all_clips = concatenate_datasets(list(splits.values()))
    seconds = np.array(all_clips["seconds"][:])
    playable_rows = np.flatnonzero(seconds <= _MAX_PLAYED_SECONDS)
    stride = max(len(playable_rows) // _CLIPS_TO_PLAY, 1)
    charts = [histogram("Clip lengths", "seconds", seconds.tolist())]
    played = {"Clips": _clips_to_play(all_clips, playable_rows[::stride])}
    scores = (
        all_clips.data.column(SCORE_COLUMN).to_numpy() if has_scores(all_clips.data.schema) else np.empty(0)
    )
    if np.isfinite(scores).any():  # NaN where a clip has none
        charts.append(histogram("How well the text fits", SCORE_COLUMN, scores[np.isfinite(scores)].tolist()))
        worst_first = playable_rows[scores[playable_rows].argsort()]
        played["Clips that fit their text worst"] = _clips_to_play(all_clips, worst_first)
    return {
        "title": manifest.name,
        "manifest": manifest,
        "speakers": {split: len(set(clips["speaker"][:]) - {""}) for split, clips in splits.items()},
        "recordings": {split: len(set(clips["recording"][:])) for split, clips in splits.items()},
        "charts": charts,
        "groups": measure_groups(all_clips.data.table),
        "rejections": _count_by_reason(prepared_folder.read_rejections(folder)),
        "characters": _rare_characters(all_clips),
        "played": played,
    }


def _count_by_reason(rejections: Sequence[Rejection]) -> list[tuple[Rejection, int]]:
    """Return the first rejection of each reason with the reason's count, the commonest first."""
    first_by_reason = {rejection.reason: rejection for rejection in reversed(rejections)}
    counts = Counter(rejection.reason for rejection in rejections)
    return [(first_by_reason[reason], count) for reason, count in counts.most_common()]


def _clips_to_play(clips: Dataset, rows: NDArray[np.intp]) -> list[dict[str, Any]]:
    """Return the first few of these rows, with their audio as the page embeds it."""
    chosen = [clips[row] for row in rows[:_CLIPS_TO_PLAY].tolist()]
    return [clip | {"flac_base64": base64.b64encode(clip["audio"]["bytes"]).decode()} for clip in chosen]


def _rare_characters(clips: Dataset) -> list[dict[str, Any]]:
    """Return a table row for each of the rarest characters in the transcripts, which are often mistakes."""
    texts = clips["text"][:]
    ids = clips["id"][:]
    counts = Counter("".join(texts))
    rarest_first = sorted(counts, key=lambda character: (counts[character], character))
    table = []
    for character in rarest_first[:_RARE_CHARACTERS]:
        first_row = next(row for row, text in enumerate(texts) if character in text)
        table.append(
            {
                "character": character if character.isprintable() else "",
                "name": f"U+{ord(character):04X} {unicodedata.name(character, '').lower()}",
                "count": counts[character],
                "normalized": normalize(character),
                "id": ids[first_row],
            }
        )
    return table
