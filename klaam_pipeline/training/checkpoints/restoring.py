"""Override what Trainer restores from a checkpoint although the command says otherwise."""

import shutil
from pathlib import Path
from typing import Any

from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.errors import InputError
from klaam_pipeline.training.checkpoints import folders
from klaam_pipeline.training.checkpoints.integrity import find_damage
from klaam_pipeline.training.learning_rates import peak_rates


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
