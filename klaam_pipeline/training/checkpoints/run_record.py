"""klaam_run.json: a run's settings, and what a checkpoint needs beside Trainer's files to resume."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

from pydantic import TypeAdapter

from klaam_pipeline.run_layout import RECORD_NAME
from klaam_pipeline.sampling.schedule import Bookmark
from klaam_pipeline.storage.atomic import write_json
from klaam_pipeline.storage.records import read_record, reporting_damage
from klaam_pipeline.training.checkpoints.migration import migrate_version_1, migrate_version_2
from klaam_pipeline.training.checkpoints.run_settings import RunSettings
from klaam_pipeline.training.metrics import RunningSums

FORMAT_VERSION = 3


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """The content of klaam_run.json. The run's folder has one, and so has each checkpoint."""

    settings: RunSettings
    batch_seconds: float  # a number, also where the recipe says auto
    step: int = 0
    sums: RunningSums = field(default_factory=RunningSums)
    evaluation_due: bool = False  # SIGTERM came before this step's evaluation was done
    bookmark: Bookmark | None = None  # where a run that streams goes on planning
    last_stale_step: int = 0  # scores up to this step were made under text rules that have been corrected

    def write(self, folder: Path) -> None:
        write_json(folder / RECORD_NAME, {"format_version": FORMAT_VERSION, **asdict(self)})

    @classmethod
    def read(cls, folder: Path) -> "RunRecord":
        """Read the record in a run's folder or a checkpoint, whichever release wrote it."""
        file = folder / RECORD_NAME
        advice = f"remove {folder}, or give another output_dir"
        stored = read_record(file, FORMAT_VERSION, advice)
        with reporting_damage(file, advice):
            version = int(stored.pop("format_version"))
            if version == 1:
                stored = migrate_version_1(stored)
            if version <= 2:
                stored = migrate_version_2(stored)
            return TypeAdapter(cls).validate_python(stored)
