"""Where a command starts: afresh, from a checkpoint, or not at all."""

from dataclasses import dataclass
from pathlib import Path

from accelerate.utils import gather_object

from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.errors import InputError
from klaam_pipeline.run_layout import MODEL_CONFIG_NAME, RECIPE_NAME, RECORD_NAME, RESULTS_NAME
from klaam_pipeline.training.checkpoints.folders import find_checkpoints, require_whole
from klaam_pipeline.training.checkpoints.run_record import RunRecord, RunSettings

_OR_REPLACE = "give another output_dir, or replace the run with --overwrite_output_dir"


@dataclass(frozen=True)
class ResumePoint:
    checkpoint: Path | None = None
    record: RunRecord | None = None  # that checkpoint's
    finished: bool = False


def find_resume_point(folder: Path, recipe: Recipe, identity: RunSettings) -> ResumePoint:
    """Every rank calls this, and none goes on to write before all have looked."""
    start = _choose(folder, recipe, identity)
    if len(set(gather_object([(start.finished, start.record and start.record.step)]))) > 1:
        raise InputError(
            f"{folder}: is not the same on all machines; put it on a shared disk, or copy it to each"
        )
    return start


def _choose(folder: Path, recipe: Recipe, identity: RunSettings) -> ResumePoint:
    newest = next(reversed(find_checkpoints(folder)), None)
    asked = _asked_for(folder, recipe, newest)
    has_model = any((folder / name).exists() for name in (MODEL_CONFIG_NAME, RESULTS_NAME))
    if (newest or has_model) and not recipe.overwrite_output_dir:
        finished = (folder / RESULTS_NAME).exists()
        holder = newest if newest and not finished else folder
        earlier = RunRecord.read(holder)
        fixed, adjustable = _changes(earlier, recipe, identity)
        if not (fixed or adjustable):
            if finished:
                return ResumePoint(finished=True)
            asked = newest or asked
        elif fixed:
            raise InputError(f"{holder}: holds a run in which {'; '.join(fixed)}; undo that, {_OR_REPLACE}")
        elif not (asked and newest and asked.samefile(newest)):
            go_on = "go on with the change by --resume_from_checkpoint last, " * bool(newest)
            raise InputError(f"{holder}: holds a run in which {'; '.join(adjustable)}; {go_on}{_OR_REPLACE}")
    if asked is None:
        return ResumePoint()
    require_whole(asked)
    record = RunRecord.read(asked)
    if fixed := _changes(record, recipe, identity)[0]:
        raise InputError(
            f"{asked}: is of a run in which {'; '.join(fixed)}; undo that, or start a new run from its "
            "weights with --model_name_or_path"
        )
    return ResumePoint(asked, record)


def require_run_folder(folder: Path, recipe: Recipe) -> None:
    """Refuses, before any data is read, a folder whose files no run of ours wrote."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: is a file; give a folder as output_dir")
    if (folder / RECORD_NAME).exists():
        return
    if (folder / RECIPE_NAME).exists():
        raise InputError(
            f"{folder}: holds a recipe.yaml that no run wrote, and a run would replace it; rename it"
        )
    others = find_checkpoints(folder) or any(
        (folder / name).exists() for name in (MODEL_CONFIG_NAME, RESULTS_NAME)
    )
    if others and not recipe.overwrite_output_dir:
        raise InputError(f"{folder}: holds a model, but no {RECORD_NAME} to go on by; {_OR_REPLACE}")


def _asked_for(folder: Path, recipe: Recipe, newest: Path | None) -> Path | None:
    asked = recipe.training_arguments.get("resume_from_checkpoint")
    if asked and asked.lower() in ("last", "true"):
        if newest is None:
            raise InputError(f"{folder}: holds no checkpoint; leave out resume_from_checkpoint")
        return newest
    if not asked or Path(asked).is_dir():
        return Path(asked) if asked else None
    # The checkpoint that this very command went on from may have made way for later ones.
    if newest is None or recipe.overwrite_output_dir:
        raise InputError(f"{asked}: is no folder; give a run's checkpoint-<step> folder, or last")
    return None


def _changes(earlier: RunRecord, recipe: Recipe, identity: RunSettings) -> tuple[list[str], list[str]]:
    fixed = identity.fixed_changes(earlier.identity)
    if recipe.batch_seconds not in ("auto", earlier.batch_seconds):
        fixed.append(f"batch_seconds was {earlier.batch_seconds:g} and is {recipe.batch_seconds:g}")
    return fixed, identity.adjustable_changes(earlier.identity)
