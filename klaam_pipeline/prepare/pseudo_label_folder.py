"""The folder that `label` writes: a corpus of JSON lines, with a manifest and the rejected spans."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from klaam_pipeline.run_layout import PSEUDO_LABELS_NAME
from klaam_pipeline.storage.atomic import write_json
from klaam_pipeline.storage.records import read_record, reporting_damage

FORMAT_VERSION = 1
CORPUS_NAME = "train.jsonl"


@dataclass(frozen=True, kw_only=True)
class PseudoLabelManifest:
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
        write_json(folder / PSEUDO_LABELS_NAME, asdict(self))

    @classmethod
    def read(cls, folder: Path) -> "PseudoLabelManifest":
        file = folder / PSEUDO_LABELS_NAME
        advice = "remove it, and run label again"
        stored = read_record(file, FORMAT_VERSION, advice)
        with reporting_damage(file, advice):
            return cls(**stored)


def is_pseudo_labelled(folder: Path) -> bool:
    return (folder / PSEUDO_LABELS_NAME).is_file()
