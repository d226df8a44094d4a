"""klaam_run.json: a run's settings, and what a checkpoint needs beside Trainer's files to resume."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

from pydantic import TypeAdapter

from klaam_pipeline.errors import InputError
from klaam_pipeline.files import write_json
from klaam_pipeline.format_version import require_readable_version
from klaam_pipeline.run_layout import RECORD_NAME
from klaam_pipeline.sampling.streamed import Bookmark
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
        with _reporting_damage(file):
            stored = json.loads(file.read_bytes())
            version = int(stored.pop("format_version"))
        require_readable_version(file, version, FORMAT_VERSION)
        with _reporting_damage(file):
            if version == 1:
                stored = migrate_version_1(stored)
            if version <= 2:
                stored = migrate_version_2(stored)
            return TypeAdapter(cls).validate_python(stored)


@contextmanager
def _reporting_damage(file: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{file}: is damaged; remove {file.parent}, or give another output_dir") from error
