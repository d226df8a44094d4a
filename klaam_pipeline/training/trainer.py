"""A Trainer that follows a schedule of bucketed batches, for any task."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader
from transformers import (
    PrinterCallback,
    TrainerCallback,
    TrainerControl,
    TrainingArguments,
    set_seed,
)

from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.config.stages import Stages, Timing
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.data.plan import AnySchedule
from klaam_pipeline.errors import InputError, OutOfMemoryError
from klaam_pipeline.modeling.devices import is_out_of_memory, to_device, upload
from klaam_pipeline.training import learning_rates
from klaam_pipeline.training.checkpoints.final_weights import Averager, BestModelTracker
from klaam_pipeline.training.checkpoints.run_record import RunRecord
from klaam_pipeline.training.checkpoints.saving import ApplyArgumentsOnResume, save_checkpoint
from klaam_pipeline.training.loader.batches import Batches, RankShare
from klaam_pipeline.training.loader.collator import Batch
from klaam_pipeline.training.loader.workers import make_loader
from klaam_pipeline.training.metrics import BatchOutcome, TrainingMetrics, copy_to_host
from klaam_pipeline.training.nan_guard import NanGuard
from klaam_pipeline.training.progress import ProgressDisplay
from klaam_pipeline.training.rejected_clips import RejectedClips
from klaam_pipeline.training.runtime.distributed import require_supported_fsdp
from klaam_pipeline.training.runtime.stopping import GracefulStop, Interrupted, StopRequest
from klaam_pipeline.training.tasks.task import Evaluation, Pass, Task
from klaam_pipeline.training.trainer_internals import TrainerWithHooks
from klaam_pipeline.training.validation import Validator


class SpeechTrainer(TrainerWithHooks):
    """Trainer sees the whole run as one epoch, so a step's batches do not depend on where it was resumed."""

    control: TrainerControl

    def __init__(
        self,
        *,
        task: Task,
        args: TrainingArguments,
        recipe: Recipe,
        corpora: Sequence[ClipSet],
        schedule: AnySchedule,
        stages: Stages,
        timing: Timing | None,
        batches: Batches,
        validator: Validator | None,
        record: RunRecord,
        rejected: RejectedClips | None = None,
        callbacks: Sequence[TrainerCallback] = (),
    ) -> None:
        self.task = task
        self.corpora = corpora
        self.validator = validator
        self.stop_request = StopRequest()
        self.first_validation: Evaluation | None = None
        self.latest_validation: Evaluation | None = None
        self.recipe = recipe
        self._schedule = schedule
        self._stages = stages
        self._record = record
        self._rejected = rejected  # only a run that streams has any
        self._bookmark = record.bookmark
        self._saved_step = record.step
        self._first_seed = int(np.random.SeedSequence(args.seed).generate_state(1)[0])
        self._step_outcomes: list[BatchOutcome] = []
        self._stop_votes = torch.zeros(())  # ranks that had been asked to stop when the step began

        self._metrics = TrainingMetrics(schedule, batches.names, record.sums, task.failure_metric)
        self._display = ProgressDisplay(args, self._metrics, timing)
        self._best_model = BestModelTracker(recipe.early_stopping_patience)
        self._averager = Averager(recipe, args) if recipe.average_checkpoints else None
        self._nan_guard = NanGuard(args)
        self._graceful_stop = GracefulStop(self.stop_request)
        # The user's callbacks see the restored state and the previous best score; ours decide last.
        ordered = [ApplyArgumentsOnResume(recipe), self._metrics, *callbacks, self._display, self._best_model]
        if self._averager:
            ordered.append(self._averager)
        if rejected is not None:
            ordered.append(rejected)
        ordered += [self._nan_guard, self._graceful_stop]

        args.disable_tqdm = True  # Trainer then adds its plain printer, which is removed below
        eval_dataset = validator.batches if validator else None
        super().__init__(
            model=task.model, args=args, train_dataset=batches, eval_dataset=eval_dataset, callbacks=ordered
        )
        self.remove_callback(PrinterCallback)
        require_supported_fsdp(self.accelerator)

    def fit(self) -> dict[str, Any]:
        """Train from the record's step on, and return the metrics of the whole run."""
        try:
            with self._display:
                runtime = self.train(self.args.resume_from_checkpoint).metrics["train_runtime"]
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise OutOfMemoryError(
                f"{self.args.device}: ran out of memory in step {self.state.global_step + 1}, though the "
                "worst batches fitted at the start; end what else uses it, or add --gradient_checkpointing"
            ) from error
        metrics = {"runtime": runtime, **self._metrics.run_metrics()}
        empty_shares = [entry["empty"] for entry in self.state.log_history if "empty" in entry]
        if empty_shares:
            metrics["last_empty"] = empty_shares[-1]
        if self._rejected is not None:
            self._rejected.flush()
            metrics["rejected_rows"] = len(self._rejected)
        return _with_prefix("train", metrics)

    def has_steps_left(self) -> bool:
        is_complete = self.state.global_step >= self.state.max_steps
        return not (is_complete or self._best_model.is_out_of_patience(self.state))

    def create_optimizer(self, *args: Any) -> Optimizer:
        is_new = self.optimizer is None
        optimizer = super().create_optimizer(*args)
        if is_new:
            learning_rates.split_groups(optimizer, self.task.model, self.recipe)
        return optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Optimizer | None = None) -> LRScheduler:
        self.lr_scheduler = learning_rates.staged_scheduler(
            optimizer or self.optimizer, self.args, self.recipe
        )
        return super().create_scheduler(num_training_steps, optimizer)  # it keeps a scheduler that is set

    def get_train_dataloader(self) -> DataLoader[Batch]:
        # Not through accelerator.prepare: the batches are already divided, and it repeats some to even out.
        share = RankShare(
            self._schedule,
            self.args.process_index,
            self.args.world_size,
            self._record.step,
            self._record.bookmark,
            self.train_dataset.stores,
        )
        return make_loader(self.train_dataset, share, self.args)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Batch], num_batches: int, device: torch.device
    ) -> tuple[list[Batch], Tensor]:
        """Return a step's batches and its token count on all ranks. The stop votes travel with the count."""
        if self._rejected is None:
            batches = list(islice(epoch_iterator, num_batches))
        else:
            batches = self._stream_step(islice(epoch_iterator, num_batches), self._rejected, device)
        rank_tokens = sum(int(batch["contents"].tokens.sum()) for batch in batches)
        counts = upload(torch.tensor([rank_tokens, int(self.stop_request.is_set())]), device)
        step_tokens, self._stop_votes = self.accelerator.reduce(counts, "sum")
        return batches, step_tokens.clamp(min=1)  # every streamed clip of a step may have been rejected

    def _stream_step(
        self, loading: Iterator[Batch], rejected: RejectedClips, device: torch.device
    ) -> list[Batch]:
        """Return a step's batches. If any rank cannot get its own, all save the last step and stop."""
        batches = []
        failure = None
        try:
            batches = list(loading)
        except InputError as error:
            failure = error
        failed_ranks = int(bool(failure))
        if self.args.world_size > 1:
            failed_ranks = int(self.accelerator.reduce(torch.tensor(failed_ranks, device=device), "sum"))
        if failed_ranks:
            failures = gather_object([failure and (type(failure), str(failure))])
            kind, message = next(filter(None, failures))
            if self.state.global_step > self._saved_step:
                self.write_checkpoint()
            raise kind(f"{message}. The run is saved at step {self.state.global_step}, and resumes there")
        for batch in batches:
            rejected.add(batch["contents"].rejected)
        if batches:
            self._bookmark = batches[0]["contents"].bookmark
        return batches

    def training_step(self, model: nn.Module, inputs: Batch, num_items_in_batch: Any = None) -> Tensor:
        on_device = to_device(inputs, self.args.device)  # Trainer's copy would wait for the device
        return super().training_step(model, on_device, num_items_in_batch)

    def compute_loss(
        self, model: nn.Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        """Return the batch's part of the mean loss per token, over all ranks and accumulated batches."""
        contents = inputs["contents"]
        # Dropout then depends on the batch alone, and not on the rank or on where the run was resumed.
        set_seed((self._first_seed + contents.number) % 2**32)
        how = Pass(
            head_only=self.state.global_step < self.recipe.freeze_encoder_steps,
            adapter_only=self.state.global_step < self._stages.adapter_steps,
            adapter_mask_prob=self.recipe.adapter_mask_prob,
        )
        logits = self.task.logits(model, inputs, how)
        clip_count = len(contents.rows)  # 0 on a rank that has only a stand-in clip
        losses = self.task.losses(logits, inputs)[:clip_count]
        failures = self.task.failures(logits, inputs)[:clip_count]
        self._step_outcomes.append(BatchOutcome(contents=contents, losses=losses.detach(), failures=failures))
        return losses.sum() * self.args.world_size / num_items_in_batch  # DDP averages the ranks

    def check_gradient(self, norm: Tensor) -> None:
        """Skip the step if the gradient norm is not finite. This is the step's one wait for the device."""
        whole_norm = norm.full_tensor() if hasattr(norm, "full_tensor") else norm  # the same on all ranks
        (norm_value, stop_votes), outcomes = copy_to_host([whole_norm, self._stop_votes], self._step_outcomes)
        self._step_outcomes = []
        self._graceful_stop.agreed = stop_votes > 0
        is_finite = math.isfinite(norm_value)
        self._metrics.count_step(outcomes, skipped=not is_finite)
        if is_finite:
            self._nan_guard.record_finite_step()
            return
        self._nan_guard.record_skipped_step(self.state.global_step + 1, outcomes)
        # An optimiser passes over what has no gradient. fp16's scaler needs it, and skips by itself.
        if self.accelerator.scaler is None:
            self.model.zero_grad(set_to_none=True)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "train_runtime" in logs:  # Trainer's summary counts samples and losses by other rules
            return
        if "loss" in logs:
            logs = logs | self._metrics.take_log_metrics()
        super().log(logs, start_time)

    def evaluate(
        self, *, ignore_keys: list[str] | None = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """Score the evaluation corpora, show and log the result, and return its metrics."""
        if self.validator is None:
            return {}
        started = time.monotonic()
        result = self._validate(exact=not self.is_in_train)
        metrics = _with_prefix(metric_key_prefix, result.metrics | {"runtime": time.monotonic() - started})
        self.first_validation = self.first_validation or result
        self.latest_validation = result
        self._display.show_evaluation(result)
        self.log(dict(metrics))
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        if self._averager and self.is_in_train and self.state.global_step:
            self._averager.keep_if_among_best(self.model, self.state.global_step, result)
        self._metrics.restart_clock()
        return metrics

    def apply_averaging(self) -> dict[str, Any]:
        """After training, apply average_checkpoints if it is set, and return its entries for the results."""
        if self._averager is None:
            return {}
        can_score = self.validator and (self.args.do_eval or self.args.eval_strategy != "no")
        self.accelerator.wait_for_everyone()
        results = self._averager.apply(
            self.model, partial(self._validate, exact=False) if can_score else None
        )
        self.accelerator.wait_for_everyone()
        self._averager.remove_working_files()
        return results

    def final_metrics(self) -> dict[str, float]:
        """Score the final model in float32, from audio, unless the last step's evaluation did just that."""
        latest = self.latest_validation
        weights_changed = self.args.load_best_model_at_end or self._averager or self.recipe.lora_rank
        was_exact = (
            self.args.device.type == "cpu"  # a GPU may use TF32
            and self.args.mixed_precision == "no"
            and not self.recipe.cache_frozen_layers
        )
        if latest and latest.step == self.state.global_step and was_exact and not weights_changed:
            return _with_prefix("eval", latest.metrics)
        return self.evaluate()

    def save_model(self, output_dir: str) -> None:
        super().save_model(output_dir)
        if self.args.should_save:
            self.task.save_preprocessor(Path(output_dir))

    def write_checkpoint(self) -> None:
        if self._rejected is not None:
            self._rejected.flush()
        self._saved_step = self.state.global_step
        record = replace(
            self._record,
            step=self.state.global_step,
            sums=self._metrics.gather(),
            evaluation_due=self._graceful_stop.evaluation_due,
            bookmark=self._bookmark,
        )
        save_checkpoint(self, record, self._averager, self.recipe.training_arguments["save_total_limit"])
        self._metrics.restart_clock()

    def _validate(self, *, exact: bool) -> Evaluation:
        assert self.validator is not None
        step = self.state.global_step
        if self.args.load_best_model_at_end and not self.is_in_train:
            step = self.state.best_global_step or step  # the model holds that step's weights now
        latest_step = max(self.state.global_step - 1, 0)
        cached_layers = self._stages.cached_at(latest_step)  # no step has changed these layers
        return self.validator(
            self.model,
            self.args,
            step,
            self._before_validation_batch,
            exact=exact,
            cached_layers=cached_layers,
        )

    def _before_validation_batch(self) -> None:
        """Leave an evaluation during training for the resumed run to make, if the run is asked to stop."""
        self.control = self.callback_handler.on_prediction_step(self.args, self.state, self.control)
        if not (self.is_in_train and self._graceful_stop.poll_ranks(self.accelerator)):
            return
        if self.state.global_step > self._record.step:
            self._graceful_stop.evaluation_due = True
            self.write_checkpoint()
            self.callback_handler.on_save(self.args, self.state, self.control)
        raise Interrupted


def _with_prefix(prefix: str, metrics: dict[str, float]) -> dict[str, float]:
    return {f"{prefix}_{name}": value for name, value in metrics.items()}
