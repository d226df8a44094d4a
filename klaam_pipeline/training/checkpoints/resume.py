"""Decide whether a command starts a new run, resumes one from a checkpoint, or finds it finished."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from accelerate.utils import gather_object

from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.errors import InputError
from klaam_pipeline.run_layout import (
    MANIFEST_NAME,
    MODEL_CONFIG_NAME,
    PSEUDO_LABELS_NAME,
    RECORD_NAME,
    REJECTED_NAME,
    RESULTS_NAME,
    RUN_FILES,
    SKIPPED_STEPS_NAME,
    is_run,
)
from klaam_pipeline.storage import outputs
from klaam_pipeline.text.normalization import RULES_VERSION
from klaam_pipeline.training.checkpoints.changes import find_changes
from klaam_pipeline.training.checkpoints.folders import find_checkpoints, find_damage
from klaam_pipeline.training.checkpoints.run_record import RunRecord, RunSettings

logger = logging.getLogger(__name__)

_OR_REPLACE = "give another output_dir, or replace the run with --overwrite_output_dir"


@dataclass(frozen=True, kw_only=True)
class ResumePoint:
    """Where training starts. Without a checkpoint, and unless it has finished, that is step 0."""

    checkpoint: Path | None = None
    record: RunRecord | None = None  # that checkpoint's
    finished: bool = False


def require_run_folder(folder: Path, recipe: Recipe) -> None:
    """Refuse, before any data is read, an output_dir in which a run would lose something."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: is a file; give a folder as output_dir")
    if not _has_record(folder):
        if (folder / MANIFEST_NAME).exists() or (folder / PSEUDO_LABELS_NAME).exists():
            raise InputError(f"{folder}: holds a corpus; give the run a folder of its own as output_dir")
        has_run = find_checkpoints(folder) or (is_run(folder) and (folder / MODEL_CONFIG_NAME).exists())
        if has_run and not recipe.overwrite_output_dir:
            raise InputError(f"{folder}: holds a model, but no {RECORD_NAME} to resume it by; {_OR_REPLACE}")
    may_be_finished = _has_record(folder) and (folder / RESULTS_NAME).exists()
    if recipe.overwrite_output_dir or not may_be_finished:  # a finished run writes nothing
        _require_replaceable(folder, recipe)


def _require_replaceable(folder: Path, recipe: Recipe) -> None:
    names = list(RUN_FILES)
    if not _has_record(folder):  # a run's own logs grow without a trace in the ledger
        names += [SKIPPED_STEPS_NAME, REJECTED_NAME] if recipe.streams_any else [SKIPPED_STEPS_NAME]
    outputs.require_replaceable(outputs.existing(folder, names), overwrite=recipe.overwrite)


def _has_record(folder: Path) -> bool:
    return any((source / RECORD_NAME).exists() for source in _recorded_folders(folder))


def earlier_settings(folder: Path, recipe: Recipe) -> RunSettings | None:
    """Return the settings of the run that the command would resume, before any data is read."""
    errors = []
    for source in _record_sources(folder, recipe):
        if not (source / RECORD_NAME).exists():
            continue
        try:
            settings = RunRecord.read(source).settings
        except InputError as error:  # an earlier checkpoint may be sound
            errors.append(error)
        else:
            # Another task is refused by name later, and nothing of this run applies to it.
            return settings if settings.values.get("task", "recognition") == recipe.task else None
    if errors:
        raise errors[0]
    return None


def _record_sources(folder: Path, recipe: Recipe) -> list[Path]:
    """Return the folders whose record may decide what the command does, the likeliest first."""
    if _holds_weights(folder) and not recipe.overwrite_output_dir:
        return _recorded_folders(folder)
    requested = recipe.training_arguments.get("resume_from_checkpoint")
    if not requested:
        return []
    return find_checkpoints(folder)[::-1] if _names_newest(requested) else [Path(requested)]


def _recorded_folders(folder: Path) -> list[Path]:
    """Return where a run has its record. Until it has finished, the one at its top may be stale or lost."""
    if (folder / RESULTS_NAME).exists():
        return [folder]
    return [*reversed(find_checkpoints(folder)), folder]


def kept_vocabulary(earlier: RunSettings | None) -> list[str] | None:
    """Return the vocabulary that a resumed run keeps, if other text rules than today's may have built it."""
    if earlier is None:
        return None
    has_older_rules = earlier.rules_version < RULES_VERSION
    # After its first resume, a run's record has today's version, and still the old vocabulary.
    has_corrected_text = any(corpus.corrected_in for corpus in earlier.train_corpora)
    return earlier.vocabulary if has_older_rules or has_corrected_text else None


def find_resume_point(folder: Path, recipe: Recipe, settings: RunSettings) -> ResumePoint:
    """Return where training starts. Every rank calls this, and none returns before all have looked."""
    start = _choose_resume_point(folder, recipe, settings)
    if not start.finished:
        _require_replaceable(folder, recipe)
    step = start.record.step if start.record else None
    findings = gather_object([(start.finished, step)])
    if len(set(findings)) > 1:
        raise InputError(
            f"{folder}: is not the same on all machines; put it on a shared disk, or copy it to each"
        )
    return start


def _choose_resume_point(folder: Path, recipe: Recipe, settings: RunSettings) -> ResumePoint:
    finished = (folder / RESULTS_NAME).exists()
    checkpoints = find_checkpoints(folder)
    newest = checkpoints[-1] if checkpoints else None
    resumes = recipe.training_arguments.get("resume_from_checkpoint") or not (
        finished or recipe.overwrite_output_dir
    )
    if checkpoints and resumes:
        newest = _newest_sound(checkpoints)
    requested = _requested_checkpoint(folder, recipe, newest)
    if requested and requested != newest:
        _require_sound(requested)
    if recipe.overwrite_output_dir or not _holds_weights(folder):
        return _open_checkpoint(requested, recipe, settings)

    source = newest if newest and not finished else folder
    changes = find_changes(RunRecord.read(source), settings, recipe)
    if changes.forbidden:
        listed = "; ".join(changes.forbidden)
        raise InputError(f"{source}: holds a run in which {listed}; undo that, {_OR_REPLACE}")
    if changes.adjustable:
        is_confirmed = requested and newest and requested.samefile(newest)
        if not is_confirmed:
            listed = "; ".join(changes.adjustable)
            confirm = "resume with the change by --resume_from_checkpoint last, " if newest else ""
            raise InputError(f"{source}: holds a run in which {listed}; {confirm}{_OR_REPLACE}")
    elif finished:
        return ResumePoint(finished=True)
    return _open_checkpoint(newest or requested, recipe, settings)


def _newest_sound(checkpoints: list[Path]) -> Path:
    """Return the newest checkpoint that is not damaged, and name those after it."""
    damaged: list[str] = []
    for checkpoint in reversed(checkpoints):
        damage = find_damage(checkpoint)
        if damage is None:
            for description in damaged:
                logger.warning("%s; resuming from %s, and replacing it", description, checkpoint.name)
            return checkpoint
        damaged.append(f"{checkpoint}: {damage}")
    raise InputError(f"{damaged[0]}, and no earlier checkpoint is sound; copy it again, {_OR_REPLACE}")


def _require_sound(checkpoint: Path) -> None:
    if damage := find_damage(checkpoint):
        raise InputError(f"{checkpoint}: {damage}; copy it again, or resume from another checkpoint")


def _open_checkpoint(checkpoint: Path | None, recipe: Recipe, settings: RunSettings) -> ResumePoint:
    if checkpoint is None:
        return ResumePoint()
    record = RunRecord.read(checkpoint)
    changes = find_changes(record, settings, recipe)
    if changes.forbidden:
        raise InputError(
            f"{checkpoint}: is of a run in which {'; '.join(changes.forbidden)}; undo that, or start a new "
            "run from its weights with --model_name_or_path"
        )
    if changes.corrected:
        logger.warning(
            "%s: was trained under rules that have since been corrected, so %s. The run keeps its "
            "weights, step and vocabulary, and goes on under the corrected rules; a character that its "
            "vocabulary lacks is trained as <unk>",
            checkpoint,
            "; ".join(changes.corrected),
        )
    if changes.has_stale_scores:
        last_scored_step = record.step - 1 if record.evaluation_due else record.step
        record = replace(record, last_stale_step=last_scored_step)
    return ResumePoint(checkpoint=checkpoint, record=record)


def _requested_checkpoint(folder: Path, recipe: Recipe, newest: Path | None) -> Path | None:
    """Return the checkpoint that resume_from_checkpoint names, if any."""
    requested = recipe.training_arguments.get("resume_from_checkpoint")
    if not requested:
        return None
    if _names_newest(requested):
        if newest is None:
            raise InputError(f"{folder}: holds no checkpoint; leave out resume_from_checkpoint")
        return newest
    if Path(requested).is_dir():
        return Path(requested)
    if newest is None or recipe.overwrite_output_dir:
        raise InputError(f"{requested}: folder not found; give a run's checkpoint-<step> folder, or last")
    # A requeued job still names the checkpoint that it first resumed from, which later ones have replaced.
    return None


def _names_newest(requested: object) -> bool:
    return str(requested).lower() in ("last", "true")


def _holds_weights(folder: Path) -> bool:
    """Tell whether a run has left anything to resume. A stranger's model is only a file to replace."""
    has_final_model = (folder / MODEL_CONFIG_NAME).exists() or (folder / RESULTS_NAME).exists()
    return (has_final_model and _has_record(folder)) or bool(find_checkpoints(folder))
