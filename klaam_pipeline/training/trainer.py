"""A Trainer that follows a schedule of bucketed batches."""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import (
    PreTrainedModel,
    ProcessorMixin,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainingArguments,
    set_seed,
)

from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.errors import InputError
from klaam_pipeline.modeling.ctc.loss import clip_losses
from klaam_pipeline.modeling.ctc.setup import save_processor
from klaam_pipeline.modeling.devices import is_out_of_memory, to_device, upload
from klaam_pipeline.modeling.encoder_parts import blank_id
from klaam_pipeline.modeling.masking import valid_frames
from klaam_pipeline.run_layout import TRAINER_STATE_NAME
from klaam_pipeline.sampling.schedule import Schedule
from klaam_pipeline.training import trainer_internals
from klaam_pipeline.training.checkpoints import folders
from klaam_pipeline.training.checkpoints.averaging import Averager
from klaam_pipeline.training.checkpoints.run_record import RunRecord
from klaam_pipeline.training.loader.batches import Batch, Batches, RankShare, make_loader
from klaam_pipeline.training.metrics import Outcome, TrainingMetrics, read_back
from klaam_pipeline.training.nan_guard import NanGuard
from klaam_pipeline.training.runtime.fsdp import complete_state
from klaam_pipeline.training.runtime.launch_checks import require_supported
from klaam_pipeline.training.runtime.signals import Interrupted, StopRequest
from klaam_pipeline.training.validation import Validator
from klaam_pipeline.training.validation_results import ValidationResult

logger = logging.getLogger(__name__)


class CTCTrainer(Trainer):
    """Trainer sees the whole run as one epoch, so a step's batches never depend on how it got there."""

    control: TrainerControl

    def __init__(
        self,
        model: PreTrainedModel,
        args: TrainingArguments,
        processor: ProcessorMixin,
        recipe: Recipe,
        schedule: Schedule,
        batches: Batches,
        evaluator: Validator | None,
        record: RunRecord,
        callbacks: Sequence[TrainerCallback] = (),
    ) -> None:
        super().__init__(
            model=model,
            args=args,
            train_dataset=batches,
            eval_dataset=evaluator and evaluator.batches,
            callbacks=list(callbacks),
        )
        require_supported(self.accelerator)
        # Leaves the scaling of the loss to compute_loss.
        self.model_accepts_loss_kwargs = True
        self.first_validation: ValidationResult | None = None
        self.latest_validation: ValidationResult | None = None
        self._recipe, self._schedule, self.evaluator, self._record = recipe, schedule, evaluator, record
        self.processor = processor
        self._folder = Path(args.output_dir)
        self._averager = Averager(recipe.average_checkpoints, args) if recipe.average_checkpoints else None
        self._meter = TrainingMetrics(schedule, batches.names, batches.ids, record.sums)
        self._guard = NanGuard(args, batches.ids)
        self._outcomes: list[Outcome] = []  # of the step under way
        self.stop_request = StopRequest()
        self._stop_votes = torch.zeros(())  # ranks that were asked to stop when the step began
        self._stop_agreed = False
        self._save_owed = False
        self._first_seed = int(np.random.SeedSequence(args.seed).generate_state(1)[0])

    def fit(self) -> dict[str, Any]:
        """Train from where the record says, and return the figures of the whole run."""
        self._guard.forget_after(self._record.step)
        if self._averager:
            self._averager.begin()
        try:
            runtime = self.train(self.args.resume_from_checkpoint).metrics["train_runtime"]
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise InputError(
                f"{self.args.device}: ran out of memory in step {self.state.global_step + 1}, though the "
                "worst batches fitted at the start; end what else uses it, or add --gradient_checkpointing"
            ) from error
        figures = {"runtime": runtime, **self._meter.run_figures()}
        return {f"train_{name}": figure for name, figure in figures.items()}

    def average(self) -> dict[str, Any]:
        """After training, apply average_checkpoints if it is set, and return what was found."""
        if self._averager is None:
            return {}
        can_score = self.evaluator and (self.args.do_eval or self.args.eval_strategy != "no")
        self.accelerator.wait_for_everyone()
        results = self._averager.apply(self.model, partial(self._score, exact=False) if can_score else None)
        self.accelerator.wait_for_everyone()
        self._averager.end()
        return results

    def get_train_dataloader(self) -> DataLoader[Batch]:
        # Not through accelerator.prepare: the batches are already divided, and it repeats some to even out.
        share = RankShare(self._schedule, self.args.process_index, self.args.world_size, self._record.step)
        return make_loader(self.train_dataset, share, self.args)

    def compute_loss(
        self, model: nn.Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        """The mean over the labels of a whole step, on all ranks and in all accumulated batches."""
        contents, config = inputs["contents"], self.model.config
        # Dropout then depends on the batch alone, and not on the rank or on where the run was resumed.
        set_seed((self._first_seed + contents.number) % 2**32)
        head_only = self.state.global_step < self._recipe.freeze_encoder_steps
        logits = model(
            inputs["features"],
            inputs["lengths"],
            inputs.get("time_mask"),
            first_layer=inputs["first_layer"],
            head_only=head_only,
        )
        losses = clip_losses(logits, inputs["frames"], inputs["labels"], inputs["label_counts"], config)
        losses = losses[: len(contents.rows)]
        valid = upload(valid_frames(inputs["frames"], logits.shape[1]), logits.device)
        empty = ~((logits.argmax(-1) != blank_id(config)) & valid).any(-1)
        self._outcomes.append(Outcome(contents, losses.detach(), empty[: len(losses)]))
        return losses.sum() * self.args.world_size / num_items_in_batch  # DDP averages the ranks

    def evaluate(
        self, *, ignore_keys: list[str] | None = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        if self.evaluator is None:
            return {}
        started, state = time.monotonic(), self.state
        evaluation = self._score(exact=not self.is_in_train)
        self.first_validation = self.first_validation or evaluation
        self.latest_validation = evaluation
        figures = evaluation.metrics | {"runtime": time.monotonic() - started}
        metrics = {f"{metric_key_prefix}_{name}": figure for name, figure in figures.items()}
        logger.info("\n%s", evaluation)
        self.log(dict(metrics))
        # Callbacks such as EarlyStoppingCallback compare with the best score before this one.
        self.control = self.callback_handler.on_evaluate(self.args, state, self.control, metrics)
        if self.is_in_train and state.global_step:
            self._keep_if_best(metrics)
            if self._averager:
                self._averager.offer(self.model, state.global_step, evaluation)
        self._meter.restart_clock()
        return metrics

    def final_metrics(self) -> dict[str, float]:
        """Score the final model in float32, from audio, unless the last step's evaluation did just that."""
        latest = self.latest_validation
        weights_changed = self.args.load_best_model_at_end or self._averager
        was_exact = (
            self.args.device.type == "cpu"  # a GPU may use TF32
            and self.args.mixed_precision == "no"
            and not self._recipe.cache_frozen_layers
        )
        if latest and latest.step == self.state.global_step and was_exact and not weights_changed:
            return {f"eval_{name}": figure for name, figure in latest.metrics.items()}
        return self.evaluate()

    def save_model(self, output_dir: str, _internal_call: bool = True) -> None:
        super().save_model(output_dir, _internal_call)
        if self.args.should_save:
            save_processor(self.processor, Path(output_dir))

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "train_runtime" in logs:  # Trainer's summary counts samples and losses by rules of its own
            return
        super().log(logs | self._meter.log_figures() if "loss" in logs else logs, start_time)

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        self._meter.restart_clock()
        if self.state.global_step < self.state.max_steps and not self._patience_is_spent():
            super()._run_epoch(*args, **kwargs)

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        prepared = super()._prepare_for_training(*args, **kwargs)
        if self.args.resume_from_checkpoint:
            trainer_internals.apply_arguments(self)
        return prepared

    def _prepare_inputs(self, inputs: Batch) -> Batch:
        return to_device(inputs, self.args.device)  # Trainer's copy waits for the device

    def _get_num_items_in_batch(self, batch_samples: Sequence[Batch], device: torch.device) -> Tensor:
        """Count the step's labels on all ranks. The same reduction tells whether any was asked to stop."""
        labels = sum(int(batch["contents"].labels.sum()) for batch in batch_samples)
        counts = upload(torch.tensor([labels, int(bool(self.stop_request))]), device)
        all_labels, self._stop_votes = self.accelerator.reduce(counts, "sum")
        return all_labels

    def _get_grad_norm(self, model: nn.Module, grad_norm: Tensor | None = None) -> Tensor:
        """Skip the step if the gradient norm is not finite. The norm is the same on all ranks."""
        norm = super()._get_grad_norm(model, grad_norm=grad_norm)
        whole_norm = norm.full_tensor() if hasattr(norm, "full_tensor") else norm
        (norm_value, stop_votes), outcomes = read_back([whole_norm, self._stop_votes], self._outcomes)
        self._outcomes, self._stop_agreed = [], bool(stop_votes)
        skipped = not np.isfinite(norm_value)
        self._meter.count_step(outcomes, skipped)
        if not skipped:
            self._guard.in_a_row = 0
            return norm
        self._guard.trace(self.state.global_step + 1, outcomes)
        # An optimiser passes over what has no gradient. fp16's scaler needs it, and skips by itself.
        if self.accelerator.scaler is None:
            model.zero_grad(set_to_none=True)
        return norm

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        state, control = self.state, self.control
        state.epoch = state.global_step / self._schedule.steps_per_epoch  # Trainer's is a share of the run
        control.should_log |= state.global_step == state.max_steps
        if self._averager and control.should_save and self.args.eval_strategy == "no":
            self._averager.offer(self.model, state.global_step, None)
        # While steps are skipped, a checkpoint could push out the last good one.
        due = control.should_save or self._save_owed
        self._save_owed = due and bool(self._guard.in_a_row)
        control.should_save = due and not self._save_owed
        stops = self._stop_agreed or (self.args.world_size == 1 and bool(self.stop_request))
        if control.should_training_stop or not stops:
            super()._maybe_log_save_evaluate(*args, **kwargs)
            return
        evaluation_due, control.should_evaluate, control.should_save = control.should_evaluate, False, False
        super()._maybe_log_save_evaluate(*args, **kwargs)
        self._save_and_stop(evaluation_due)

    def _save_checkpoint(self, *_: Any, evaluation_due: bool = False, **__: Any) -> None:
        """Every rank calls this. No random state is stored, since each batch has a seed of its own."""
        draft, step = self._folder / folders.DRAFT_NAME, self.state.global_step
        self.save_model(str(draft))
        if self._averager:
            self._averager.save_into(draft)
        if self.is_fsdp_enabled:
            complete_state(self.optimizer)
        self._save_optimizer_and_scheduler(str(draft))
        self._save_scaler(str(draft))
        tally = self._meter.gather()
        if self.args.should_save:
            self.state.save_to_json(str(draft / TRAINER_STATE_NAME))
            replace(self._record, step=step, sums=tally, evaluation_due=evaluation_due).write(draft)
            folders.publish(draft, folders.checkpoint_at(self._folder, step))
            limit = self._recipe.training_arguments["save_total_limit"]
            folders.remove_surplus(self._folder, limit, self.state.best_model_checkpoint)
        self.accelerator.wait_for_everyone()
        self._meter.restart_clock()

    def _score(self, *, exact: bool) -> ValidationResult:
        assert self.evaluator is not None
        holds_best = self.args.load_best_model_at_end and not self.is_in_train
        step = (holds_best and self.state.best_global_step) or self.state.global_step
        return self.evaluator(self.model, self.args, step, self._between_eval_batches, exact=exact)

    def _stop_is_asked(self) -> bool:
        """A signal may reach one rank only, and all must stop at the same point."""
        asked = bool(self.stop_request)
        if self.args.world_size == 1:
            return asked
        return bool(self.accelerator.reduce(torch.tensor(int(asked), device=self.args.device), "sum"))

    def _between_eval_batches(self) -> None:
        if self.is_in_train and self._stop_is_asked():
            self._save_and_stop(evaluation_due=True)

    def _save_and_stop(self, evaluation_due: bool) -> NoReturn:
        if self.state.global_step > self._record.step:
            self._save_checkpoint(evaluation_due=evaluation_due)
        raise Interrupted

    def _keep_if_best(self, metrics: dict[str, float]) -> None:
        name = self.args.metric_for_best_model
        if name and f"eval_{name.removeprefix('eval_')}" not in metrics:
            raise InputError(f"metric_for_best_model is {name!r}; use one of {', '.join(metrics)}")
        if self._determine_best_metric(metrics, None):
            self.state.best_global_step = step = self.state.global_step
            self.state.best_model_checkpoint = str(folders.checkpoint_at(self._folder, step))
            self.control.should_save = True
        elif self._patience_is_spent():
            logger.info("Stopping early: nothing has beaten step %d", self.state.best_global_step)
            self.control.should_training_stop = self.control.should_save = True

    def _patience_is_spent(self) -> bool:
        """From the log, which a checkpoint holds. The stock callback forgets its count on resuming."""
        patience, best = self._recipe.early_stopping_patience, self.state.best_global_step
        if not (patience and best):
            return False
        since = [entry for entry in self.state.log_history if "eval_wer" in entry and entry["step"] > best]
        return len(since) >= patience
