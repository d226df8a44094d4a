"""What Trainer takes from a checkpoint although the command says otherwise."""

import shutil
from pathlib import Path

from transformers import Trainer

from klaam_pipeline.errors import InputError
from klaam_pipeline.training.checkpoints import folders


def apply_arguments(trainer: Trainer) -> None:
    """Call once the state, the optimiser and the scheduler are loaded."""
    args, state, scheduler = trainer.args, trainer.state, trainer.lr_scheduler
    state.compute_steps(args, args.max_steps)  # how often to log, evaluate and save
    if hasattr(scheduler, "lr_lambdas"):  # the others follow the metric, and not the step
        scheduler.base_lrs = [args.learning_rate] * len(scheduler.base_lrs)
        for group, factor in zip(trainer.optimizer.param_groups, scheduler.lr_lambdas, strict=True):
            group["initial_lr"] = args.learning_rate
            group["lr"] = args.learning_rate * factor(scheduler.last_epoch)
        scheduler._last_lr = [group["lr"] for group in trainer.optimizer.param_groups]
    if state.best_global_step:
        state.best_model_checkpoint = str(_find_best(trainer, state.best_global_step))


def _find_best(trainer: Trainer, step: int) -> Path:
    """The stored path is stale once a run has moved, or goes on in another folder."""
    own = folders.checkpoint_at(Path(trainer.args.output_dir), step)
    beside = folders.checkpoint_at(Path(trainer.args.resume_from_checkpoint).parent, step)
    if not beside.is_dir():
        raise InputError(f"{beside}: is the best checkpoint so far, and is missing; put it back")
    if trainer.args.should_save and not own.exists():
        draft = own.with_name(folders.DRAFT_NAME)
        folders.publish(shutil.copytree(beside, draft), own)
    return own
