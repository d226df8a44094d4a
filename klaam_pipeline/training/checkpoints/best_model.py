"""Track the best evaluation, and stop early when no later one beats it."""

import logging
import math
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from klaam_pipeline.errors import InputError
from klaam_pipeline.training.checkpoints import folders

logger = logging.getLogger(__name__)


class BestModelTracker(TrainerCallback):
    """Asks for a checkpoint at each new best score, and applies early_stopping_patience."""

    def __init__(self, patience: int | None) -> None:
        self._patience = patience
        self._is_training = False

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._is_training = True

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._is_training = False

    def on_evaluate(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        *,
        metrics: dict[str, float],
        **_: Any,
    ) -> None:
        if not (self._is_training and state.global_step and args.metric_for_best_model):
            return
        score = _select_score(metrics, args.metric_for_best_model)
        if _is_better(score, state.best_metric, args.greater_is_better):
            state.best_metric = score
            state.best_global_step = state.global_step
            state.best_model_checkpoint = str(folders.checkpoint_at(Path(args.output_dir), state.global_step))
            control.should_save = True
        elif self.is_out_of_patience(state):
            logger.info("Stopping early: nothing has beaten step %d", state.best_global_step)
            control.should_training_stop = True
            control.should_save = True

    def is_out_of_patience(self, state: TrainerState) -> bool:
        """Count the evaluations since the best one in the log, so that the count survives resuming."""
        if not (self._patience and state.best_global_step):
            return False
        evaluated_steps = [entry["step"] for entry in state.log_history if "eval_loss" in entry]
        return sum(step > state.best_global_step for step in evaluated_steps) >= self._patience


def _select_score(metrics: dict[str, float], name: str) -> float:
    key = f"eval_{name.removeprefix('eval_')}"
    if key not in metrics:
        raise InputError(f"metric_for_best_model is {name!r}; use one of {', '.join(metrics)}")
    return metrics[key]


def _is_better(score: float, best: float | None, greater_is_better: bool) -> bool:
    if best is None:
        return math.isfinite(score)
    return score > best if greater_is_better else score < best
