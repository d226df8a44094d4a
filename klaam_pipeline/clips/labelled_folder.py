"""The folder that `label` writes: a corpus of JSON lines, with a manifest and the rejected spans."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from klaam_pipeline.errors import InputError
from klaam_pipeline.files import write_json
from klaam_pipeline.format_version import require_readable_version

FORMAT_VERSION = 1
MANIFEST_NAME = "klaam_labels.json"
CORPUS_NAME = "train.jsonl"
REJECTED_NAME = "rejected.jsonl"


@dataclass(frozen=True, kw_only=True)
class LabelManifest:
    """How a folder was labelled, and once that has finished, what it holds."""

    settings: dict[str, Any]  # all that decides a recording's clips
    teacher: str
    recordings: int = 0
    recorded_seconds: float = 0.0
    clips: int = 0
    seconds: float = 0.0  # of the clips
    rejected: dict[str, int] = field(default_factory=dict)  # by reason
    notes: list[str] = field(default_factory=list)
    # The confidence, character errors and characters of each clip of a transcribed dev set.
    dev_clips: list[tuple[float, int, int]] = field(default_factory=list)
    suggested_threshold: float | None = None
    format_version: int = FORMAT_VERSION

    def write(self, folder: Path) -> None:
        write_json(folder / MANIFEST_NAME, asdict(self))

    @classmethod
    def read(cls, folder: Path) -> "LabelManifest":
        file = folder / MANIFEST_NAME
        damaged = InputError(f"{file}: is damaged; remove it, and run label again")
        try:
            stored = json.loads(file.read_bytes())
            version = int(stored["format_version"])
        except (ValueError, KeyError, TypeError) as error:
            raise damaged from error
        require_readable_version(file, version, FORMAT_VERSION)
        try:
            return cls(**stored)
        except TypeError as error:
            raise damaged from error


def is_labelled(folder: Path) -> bool:
    return (folder / MANIFEST_NAME).is_file()
