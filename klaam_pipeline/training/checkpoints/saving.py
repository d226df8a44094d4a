"""Write a checkpoint that appears complete or not at all, and correct what Trainer restores from it."""

import shutil
from pathlib import Path
from typing import Any

from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import ExportableState

from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.errors import InputError
from klaam_pipeline.run_layout import TRAINER_STATE_NAME
from klaam_pipeline.training.checkpoints import folders
from klaam_pipeline.training.checkpoints.final_weights import Averager
from klaam_pipeline.training.checkpoints.folders import find_damage, write_checksums
from klaam_pipeline.training.checkpoints.run_record import RunRecord
from klaam_pipeline.training.learning_rates import peak_rates
from klaam_pipeline.training.runtime.distributed import fill_missing_state
from klaam_pipeline.training.trainer_internals import TrainerWithHooks


def save_checkpoint(
    trainer: TrainerWithHooks, record: RunRecord, averager: Averager | None, save_total_limit: int | None
) -> None:
    """Save the trainer's current step, and remove old checkpoints. Every rank calls this.

    No random state is stored, since each batch has a seed of its own.
    """
    folder = Path(trainer.args.output_dir)
    partial = folder / folders.PARTIAL_NAME
    with folders.writing_to(partial):
        trainer.save_model(str(partial))
        if averager:
            averager.save_into(partial)
        if trainer.is_fsdp_enabled:
            fill_missing_state(trainer.optimizer)
        trainer.save_optimizer_state(partial)
        if trainer.is_fsdp_enabled:  # every rank may write a part
            trainer.accelerator.wait_for_everyone()
        if trainer.args.should_save:
            _update_callback_states(trainer)
            trainer.state.save_to_json(str(partial / TRAINER_STATE_NAME))
            record.write(partial)
            folders.follow_umask(partial)
            write_checksums(partial)
            folders.publish(partial, folders.checkpoint_at(folder, record.step))
            folders.remove_surplus(folder, save_total_limit, trainer.state.best_model_checkpoint)
    trainer.accelerator.wait_for_everyone()


def _update_callback_states(trainer: TrainerWithHooks) -> None:
    """Store what restore_callback_states_from_checkpoint gives back to the user's callbacks."""
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, ExportableState):
            trainer.state.stateful_callbacks[type(callback).__name__] = callback.state()


class ApplyArgumentsOnResume(TrainerCallback):
    """Gives a resumed run the command's intervals and learning rate, and finds its best checkpoint."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe

    def on_train_begin(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        *,
        lr_scheduler: Any,
        **_: Any,
    ) -> None:
        if not args.resume_from_checkpoint:
            return
        state.compute_steps(args, args.max_steps)  # how often to log, evaluate and save
        if isinstance(lr_scheduler, LambdaLR):  # the others follow the metric, and not the step
            _set_peak_rates(lr_scheduler, peak_rates(lr_scheduler.optimizer, self._recipe))
        if state.best_global_step:
            state.best_model_checkpoint = str(_locate_best_checkpoint(args, state.best_global_step))


def _set_peak_rates(scheduler: LambdaLR, rates: list[float]) -> None:
    scheduler.base_lrs = list(rates)
    for group, rate in zip(scheduler.optimizer.param_groups, rates, strict=True):
        group["initial_lr"] = rate
    # Repeating its latest step makes the scheduler compute the current rate again.
    scheduler.last_epoch -= 1
    scheduler.step()


def _locate_best_checkpoint(args: TrainingArguments, step: int) -> Path:
    """Return the best checkpoint's path in output_dir, and copy it there if the run came from elsewhere.

    The path in trainer_state.json is stale once a run has moved.
    """
    source = folders.checkpoint_at(Path(args.resume_from_checkpoint).parent, step)
    target = folders.checkpoint_at(Path(args.output_dir), step)
    if not source.is_dir():
        raise InputError(f"{source}: is the best checkpoint so far, and is missing; put it back")
    if damage := find_damage(source):
        raise InputError(f"{source}: is the best checkpoint so far, and {damage}; copy it again")
    if args.should_save and not target.exists():
        partial = shutil.copytree(source, target.with_name(folders.PARTIAL_NAME))
        folders.publish(partial, target)
    return target
