"""What the page says of a prepared dataset."""

import base64
import unicodedata
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset, concatenate_datasets

from klaam_pipeline.clips import prepared_folder
from klaam_pipeline.clips.schema import SCORE_COLUMN
from klaam_pipeline.report.charts import histogram
from klaam_pipeline.text.normalization import normalize

CLIPS_TO_PLAY = 8
_RARE_CHARACTERS = 20
_MAX_PLAYED_SECONDS = 60  # keeps the page small


def describe_data(folder: Path) -> dict[str, Any]:
    manifest, splits, rejections = (
        prepared_folder.read_manifest(folder),
        prepared_folder.load(folder),
        prepared_folder.read_rejections(folder),
    )
    clips = concatenate_datasets(list(splits.values()))
    seconds = np.array(clips["seconds"][:])
    playable = np.flatnonzero(seconds <= _MAX_PLAYED_SECONDS)
    spread = playable[:: max(len(playable) // CLIPS_TO_PLAY, 1)]
    examples = {rejection.reason: rejection for rejection in reversed(rejections)}
    page: dict[str, Any] = {
        "title": manifest.name,
        "manifest": manifest,
        "speakers": {split: len(set(own["speaker"][:]) - {""}) for split, own in splits.items()},
        "recordings": {split: len(set(own["recording"][:])) for split, own in splits.items()},
        "charts": [histogram("Clip lengths", "seconds", seconds.tolist())],
        "rejections": [
            (examples[r], count) for r, count in Counter(r.reason for r in rejections).most_common()
        ],
        "characters": _rare_characters(clips),
        "played": {"Clips": _to_play(clips, spread)},
    }
    if SCORE_COLUMN in clips.column_names:
        scores = np.array(clips[SCORE_COLUMN][:])
        page["charts"].append(histogram("How well the text fits", SCORE_COLUMN, scores.tolist()))
        page["played"]["Clips that fit their text worst"] = _to_play(
            clips, playable[scores[playable].argsort()]
        )
    return page


def _to_play(clips: Dataset, rows: Any) -> list[dict[str, Any]]:
    chosen = (clips[row] for row in rows[:CLIPS_TO_PLAY].tolist())
    return [clip | {"flac_base64": base64.b64encode(clip["audio"]["bytes"]).decode()} for clip in chosen]


def _rare_characters(clips: Dataset) -> list[dict[str, Any]]:
    texts, ids = clips["text"][:], clips["id"][:]
    counts = Counter("".join(texts))
    return [
        {
            "character": character if character.isprintable() else "",
            "name": f"U+{ord(character):04X} {unicodedata.name(character, '').lower()}",
            "count": counts[character],
            "normalised": normalize(character),
            "id": next(id for id, text in zip(ids, texts, strict=True) if character in text),
        }
        for character in sorted(counts, key=lambda character: (counts[character], character))[
            :_RARE_CHARACTERS
        ]
    ]
