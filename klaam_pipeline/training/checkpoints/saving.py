"""Write a checkpoint that appears complete or not at all."""

from pathlib import Path

from transformers.trainer_callback import ExportableState

from klaam_pipeline.run_layout import TRAINER_STATE_NAME
from klaam_pipeline.training.checkpoints import folders
from klaam_pipeline.training.checkpoints.averaging import Averager
from klaam_pipeline.training.checkpoints.integrity import write_checksums
from klaam_pipeline.training.checkpoints.run_record import RunRecord
from klaam_pipeline.training.runtime.fsdp import fill_missing_state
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
