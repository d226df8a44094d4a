"""Write the files of a run's folder: at its start, with its final model, and with its results."""

import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from transformers import TrainingArguments

from klaam_pipeline.config.load import save_recipe
from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.data.left_out import LeftOut
from klaam_pipeline.data.plan import Plan
from klaam_pipeline.errors import InputError
from klaam_pipeline.report.page import write_report
from klaam_pipeline.run_layout import (
    FINAL_RESULT_NAMES,
    LEFT_OUT_NAME,
    MODEL_FILES,
    PLAN_NAME,
    RECIPE_NAME,
    REJECTED_NAME,
    RESULTS_NAME,
    TRAINER_STATE_NAME,
)
from klaam_pipeline.segment import OVERLAP_REASON
from klaam_pipeline.storage import locks, outputs
from klaam_pipeline.storage.outputs import write_json, write_json_lines
from klaam_pipeline.storage.records import read_json_lines, reporting_damage
from klaam_pipeline.training.checkpoints import folders
from klaam_pipeline.training.checkpoints.resume import ResumePoint
from klaam_pipeline.training.checkpoints.run_record import RunRecord
from klaam_pipeline.training.trainer import SpeechTrainer

# The loader workers of a killed run hold its lock until they notice, which takes up to 5 s.
LOCK_WAIT_SECONDS = 12
_LOCK_NAME = ".lock"
_PARTIAL_MODEL_NAME = ".model.partial"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create the folder, and keep other processes from training in it."""
    folder.mkdir(parents=True, exist_ok=True)
    with locks.holding(folder / _LOCK_NAME, timeout=LOCK_WAIT_SECONDS) as is_free:
        if not is_free:
            raise InputError(
                f"{folder}: another process is training here, and the two do not know of each other; wait "
                "for it or give another output_dir, and start ranks that belong together with --multi_gpu"
            )
        yield


def remove_stale_files(folder: Path, start: ResumePoint) -> None:
    """Remove earlier results, and the checkpoints that do not lead up to `start`."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in FINAL_RESULT_NAMES:
        (folder / name).unlink(missing_ok=True)
    folders.remove_unfinished(folder)
    last_kept_step = -1
    if start.checkpoint and start.record and start.checkpoint.parent.samefile(folder):
        last_kept_step = start.record.step
    for checkpoint in folders.find_checkpoints(folder):
        if folders.step_of(checkpoint) > last_kept_step:
            folders.remove(checkpoint)


def write_start_files(
    folder: Path, recipe: Recipe, record: RunRecord, plan: Plan, left_out: list[LeftOut]
) -> None:
    """Write the run's settings, its plan, and the clips that it leaves out."""
    write_json(folder / PLAN_NAME, asdict(plan))  # first, or the record alone would vouch for other files
    RunRecord(settings=record.settings, batch_seconds=record.batch_seconds).write(folder)
    save_recipe(replace(recipe, batch_seconds=record.batch_seconds), folder / RECIPE_NAME)
    write_json_lines(folder / LEFT_OUT_NAME, [asdict(clip) for clip in left_out])


def keep_cached_corpora(folder: Path, corpora: Iterable[ClipSet]) -> None:
    """Keep the corpora that exist only in the cache, as the copy of a Dataset does, until the run ends."""
    for corpus in corpora:
        for mark in corpus.in_use:
            if isinstance(corpus.location, Path) and mark.folder == corpus.location.resolve():
                mark.keep_for(folder)


def save_model(folder: Path, trainer: SpeechTrainer) -> None:
    """Save the final model so that each file appears complete. Every rank calls this."""
    partial = folder / _PARTIAL_MODEL_NAME
    if trainer.args.should_save:
        shutil.rmtree(partial, ignore_errors=True)
    with folders.writing_to(partial):
        trainer.save_model(str(partial))
        if not trainer.args.should_save:
            return
        trainer.state.save_to_json(str(partial / TRAINER_STATE_NAME))
        trainer.task.save_final_files(partial)
    folders.follow_umask(partial)
    for file in outputs.existing(folder, MODEL_FILES):  # transformers would load these with the new model
        if not (partial / file.name).exists():
            file.unlink()
    for file in partial.iterdir():
        outputs.publish(file, folder / file.name)
    partial.rmdir()


def write_results(folder: Path, trainer: SpeechTrainer, results: dict[str, Any]) -> None:
    """Write the last evaluation and the report, and then all_results.json, which marks the run finished."""
    validation = trainer.latest_validation
    if trainer.validator and validation and trainer.args.do_eval:
        trainer.task.write_evaluation(folder, validation, trainer.validator.corpora)
    overlapping_clips = _list_overlapping_clips(folder, is_streamed=trainer.recipe.streams_any)
    write_report(folder)
    write_json(folder / RESULTS_NAME, results | {"overlapping_clips": overlapping_clips})


def _list_overlapping_clips(folder: Path, *, is_streamed: bool) -> int:
    """Add the overlaps that streaming has met to left_out.jsonl, and return how many that lists."""
    left_out = read_json_lines(folder / LEFT_OUT_NAME)
    if is_streamed and (folder / REJECTED_NAME).exists():
        left_out += [
            clip for clip in read_json_lines(folder / REJECTED_NAME) if clip["reason"] == OVERLAP_REASON
        ]
        write_json_lines(folder / LEFT_OUT_NAME, left_out)
    return sum(clip["reason"] == OVERLAP_REASON for clip in left_out)


def read_results(folder: Path, args: TrainingArguments) -> dict[str, Any]:
    """Return what all_results.json holds. Every rank calls this, and only the first needs to see the file."""
    file = folder / RESULTS_NAME
    content = file.read_bytes() if args.process_index == 0 else b""
    first_ranks_content = gather_object([content])[0]
    with reporting_damage(file, "remove it, and the same command finishes the run"):
        return json.loads(first_ranks_content)
