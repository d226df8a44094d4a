"""Choose a run's final weights: those of its best evaluation, or the mean of its best."""

import logging
import math
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.errors import InputError
from klaam_pipeline.storage.atomic import write_json
from klaam_pipeline.storage.records import read_record, reporting_damage
from klaam_pipeline.training.checkpoints import folders
from klaam_pipeline.training.checkpoints.folders import write_tensors
from klaam_pipeline.training.tasks.task import Evaluation

logger = logging.getLogger(__name__)


FORMAT_VERSION = 1
FOLDER_NAME = "averaging"  # in a checkpoint
_WORKING_NAME = ".averaging"  # in the run's folder
_INDEX_NAME = "steps.json"

Weights = dict[str, Tensor]
Costs = dict[int, float | None]  # by step; lower is better, and None is not evaluated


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


class Averager(TrainerCallback):
    """Holds the trained weights of `average_checkpoints` steps on disk. Every rank calls every method.

    Each checkpoint links to the files that were held when it was saved, so a resumed run has the same ones.
    """

    def __init__(self, recipe: Recipe, args: TrainingArguments) -> None:
        self._count = recipe.average_checkpoints
        self._args = args
        self._folder = Path(args.output_dir, _WORKING_NAME)
        self._metric = recipe.ranking_metric
        self._higher_is_better = recipe.higher_is_better
        self._costs: Costs = {}

    def on_train_begin(self, args: TrainingArguments, *_: Any, **__: Any) -> None:
        """Start with the steps that the resumed checkpoint holds, if any."""
        source = Path(args.resume_from_checkpoint or args.output_dir, FOLDER_NAME)
        if args.resume_from_checkpoint and source.exists():
            self._costs = self._select_best(_read_index(source))
        if args.should_save:
            shutil.rmtree(self._folder, ignore_errors=True)
            self._link_files(source, self._folder)

    def on_step_end(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        *,
        model: nn.Module,
        **_: Any,
    ) -> None:
        """In a run without evaluations, keep the weights of each checkpoint."""
        if control.should_save and args.eval_strategy == "no":
            self.keep_if_among_best(model, state.global_step, None)

    def keep_if_among_best(self, model: nn.Module, step: int, evaluation: Evaluation | None) -> None:
        """Keep the model's current weights if they are among the best, or without scores among the last."""
        previous = self._costs
        cost = self._cost(evaluation) if evaluation else None
        self._costs = self._select_best(previous | {step: cost})
        if step not in self._costs:
            return
        weights = _copy_trained_weights(model)
        if self._args.should_save:
            write_tensors(_weights_file(self._folder, step), weights)
            for dropped_step in previous.keys() - self._costs.keys():
                _weights_file(self._folder, dropped_step).unlink()

    def save_into(self, checkpoint: Path) -> None:
        if self._args.should_save:
            self._link_files(self._folder, checkpoint / FOLDER_NAME)
            index = {"format_version": FORMAT_VERSION, "costs": self._costs}
            write_json(checkpoint / FOLDER_NAME / _INDEX_NAME, index)

    def apply(self, model: nn.Module, evaluate: Callable[[], Evaluation] | None) -> dict[str, Any]:
        """Give the model the mean of the kept weights, unless that scores worse.

        Return the entries for all_results.json.
        """
        steps = sorted(self._costs)
        if len(steps) < 2:
            logger.warning("Only %d step(s) were kept, so none are averaged; evaluate more often", len(steps))
            return {"average_steps": steps, "average_used": False}
        listed_steps = ", ".join(map(str, steps))
        if evaluate is None:
            _set_weights(model, self._mean_weights(steps))
            logger.info("The model is the mean of steps %s", listed_steps)
            return {"average_steps": steps, "average_used": True}

        unaveraged_weights = _copy_trained_weights(model)
        unaveraged = evaluate()
        _set_weights(model, self._mean_weights(steps))
        averaged = evaluate()
        keeps_mean = self._cost(averaged) <= self._cost(unaveraged)
        if not keeps_mean:
            _set_weights(model, unaveraged_weights)
        logger.info(
            "The mean of steps %s has %s %.4f, and step %d alone %.4f; keeping %s",
            listed_steps,
            self._metric,
            averaged.metrics[self._metric],
            unaveraged.step,
            unaveraged.metrics[self._metric],
            "the mean" if keeps_mean else f"step {unaveraged.step}",
        )
        results: dict[str, Any] = {"average_steps": steps, "average_used": keeps_mean}
        for name in filter(averaged.metrics.__contains__, ("wer", "cer", "accuracy", self._metric)):
            results[f"average_{name}"] = averaged.metrics[name]
            results[f"unaveraged_{name}"] = unaveraged.metrics[name]
        return results

    def remove_working_files(self) -> None:
        """Remove the copies outside the checkpoints. Call this once no rank reads them."""
        if self._args.should_save:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _cost(self, evaluation: Evaluation) -> float:
        if self._metric not in evaluation.metrics:
            raise InputError(
                f"metric_for_best_model is {self._metric!r}; use one of {', '.join(evaluation.metrics)}"
            )
        score = evaluation.metrics[self._metric]
        return -score if self._higher_is_better else score

    def _select_best(self, costs: Costs) -> Costs:
        """Return the `count` best steps. Evaluated steps come first, and of equally good ones the later."""
        ranked = sorted(costs, key=lambda step: (costs[step] is None, costs[step] or 0, -step))
        return {step: costs[step] for step in sorted(ranked[: self._count])}

    def _link_files(self, source: Path, target: Path) -> None:
        target.mkdir(parents=True, exist_ok=True)
        for step in self._costs:
            try:
                _weights_file(target, step).hardlink_to(_weights_file(source, step))
            except OSError:  # the disk has no hard links, or the folders are on two disks
                shutil.copyfile(_weights_file(source, step), _weights_file(target, step))

    def _mean_weights(self, steps: list[int]) -> Weights:
        sums: Weights = {}
        for step in steps:
            for name, weight in load_file(_weights_file(self._folder, step)).items():
                sums[name] = sums[name] + weight if name in sums else weight
        return {name: total / len(steps) for name, total in sums.items()}


def _weights_file(folder: Path, step: int) -> Path:
    return folder / f"step-{step}.safetensors"


def _read_index(folder: Path) -> Costs:
    """Return the steps that a checkpoint holds, after checking that each one's file opens."""
    advice = f"copy it again, or remove {folder} to average later steps only"
    try:
        index = read_record(folder / _INDEX_NAME, FORMAT_VERSION, advice)
        with reporting_damage(folder / _INDEX_NAME, advice):
            costs = {int(step): cost for step, cost in index["costs"].items()}
        for step in costs:
            with safe_open(_weights_file(folder, step), "pt"):
                pass
    except (OSError, SafetensorError) as error:
        raise InputError(f"{folder}: is damaged ({error}); {advice}") from error
    return costs


def _copy_trained_weights(model: nn.Module) -> Weights:
    """Return whole copies in main memory. Under FSDP, a rank holds only a part of each parameter."""
    weights = {}
    for name, parameter in _trained_parameters(model).items():
        whole = parameter.full_tensor() if isinstance(parameter, DTensor) else parameter
        weights[name] = whole.detach().to("cpu", copy=True).contiguous()
    return weights


def _set_weights(model: nn.Module, weights: Weights) -> None:
    for name, parameter in _trained_parameters(model).items():
        weight = weights[name]
        if isinstance(parameter, DTensor):
            weight = distribute_tensor(weight, parameter.device_mesh, parameter.placements)
        parameter.detach().copy_(weight)


def _trained_parameters(model: nn.Module) -> dict[str, Tensor]:
    if hasattr(model, "reshard"):  # after a forward pass, FSDP leaves gathered copies in their place
        model.reshard()  # type: ignore[operator]
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
