"""Keeping the weights of a run's best evaluations, and ending with their mean."""

import json
import logging
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import TrainingArguments

from klaam_pipeline.errors import InputError
from klaam_pipeline.files import atomic_write, write_json
from klaam_pipeline.training.validation_results import ValidationResult

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
FOLDER_NAME = "averaging"  # in a checkpoint
_WORKING_NAME = ".averaging"  # in the run's folder
_INDEX_NAME = "steps.json"

Weights = dict[str, Tensor]


class Averager:
    """Holds the trained weights of up to `count` steps on disk. Every rank calls every method.

    Each checkpoint links to the files that were held when it was saved, so a resumed run has the same ones.
    """

    def __init__(self, count: int, args: TrainingArguments) -> None:
        self._count, self._args = count, args
        self._folder = Path(args.output_dir, _WORKING_NAME)
        self._metric = (args.metric_for_best_model or "wer").removeprefix("eval_")
        self._costs: dict[int, float | None] = {}  # by step; lower is better, and None is not evaluated

    def begin(self) -> None:
        """Take up the steps of the checkpoint that the run resumes from, if any."""
        source = Path(self._args.resume_from_checkpoint or self._args.output_dir, FOLDER_NAME)
        if self._args.resume_from_checkpoint and source.exists():
            self._costs = self._best_of(_read_index(source))
        if self._args.should_save:
            shutil.rmtree(self._folder, ignore_errors=True)
            self._link_all(source, self._folder)

    def offer(self, model: nn.Module, step: int, evaluation: ValidationResult | None) -> None:
        """Keep the model's present weights if they are among the best, or without scores among the last."""
        before = self._costs
        self._costs = self._best_of(before | {step: self._cost(evaluation) if evaluation else None})
        if step not in self._costs:
            return
        weights = _trained_weights(model)
        if self._args.should_save:
            with atomic_write(_file(self._folder, step)) as draft:
                save_file(weights, draft)
            for dropped in before.keys() - self._costs.keys():
                _file(self._folder, dropped).unlink()

    def save_into(self, checkpoint: Path) -> None:
        if self._args.should_save:
            self._link_all(self._folder, checkpoint / FOLDER_NAME)
            index = {"format_version": FORMAT_VERSION, "costs": self._costs}
            write_json(checkpoint / FOLDER_NAME / _INDEX_NAME, index)

    def apply(self, model: nn.Module, evaluate: Callable[[], ValidationResult] | None) -> dict[str, Any]:
        """Give the model the mean of the kept weights, unless that scores worse. Return what was found."""
        steps = sorted(self._costs)
        if len(steps) < 2:
            logger.warning("Only %d step(s) were kept, so none are averaged; evaluate more often", len(steps))
            return {"average_steps": steps, "average_used": False}
        listed = ", ".join(map(str, steps))
        if evaluate is None:
            _set_weights(model, self._mean(steps))
            logger.info("The model is the mean of steps %s", listed)
            return {"average_steps": steps, "average_used": True}

        single_weights, single = _trained_weights(model), evaluate()
        _set_weights(model, self._mean(steps))
        mean = evaluate()
        used = self._cost(mean) <= self._cost(single)
        if not used:
            _set_weights(model, single_weights)
        logger.info(
            "The mean of steps %s has %s %.4f, and step %d alone %.4f; keeping %s",
            listed,
            self._metric,
            mean.metrics[self._metric],
            single.step,
            single.metrics[self._metric],
            "the mean" if used else f"step {single.step}",
        )
        results: dict[str, Any] = {"average_steps": steps, "average_used": used}
        for name in dict.fromkeys(["wer", "cer", self._metric]):
            results[f"average_{name}"] = mean.metrics[name]
            results[f"unaveraged_{name}"] = single.metrics[name]
        return results

    def end(self) -> None:
        """Remove the working copies. Call this once no rank reads them."""
        if self._args.should_save:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _cost(self, evaluation: ValidationResult) -> float:
        if self._metric not in evaluation.metrics:
            raise InputError(
                f"metric_for_best_model is {self._metric!r}; use one of {', '.join(evaluation.metrics)}"
            )
        score = evaluation.metrics[self._metric]
        return -score if self._args.greater_is_better else score

    def _best_of(self, costs: dict[int, float | None]) -> dict[int, float | None]:
        """Of equally good steps, the later ones are kept."""
        ranked = sorted(costs, key=lambda step: (costs[step] is None, costs[step] or 0, -step))
        return {step: costs[step] for step in sorted(ranked[: self._count])}

    def _link_all(self, source: Path, target: Path) -> None:
        target.mkdir(parents=True, exist_ok=True)
        for step in self._costs:
            try:
                _file(target, step).hardlink_to(_file(source, step))
            except OSError:  # the disk has no hard links, or the folders are on two disks
                shutil.copyfile(_file(source, step), _file(target, step))

    def _mean(self, steps: list[int]) -> Weights:
        sums: Weights = {}
        for step in steps:
            for name, weight in load_file(_file(self._folder, step)).items():
                sums[name] = sums[name] + weight if name in sums else weight
        return {name: total / len(steps) for name, total in sums.items()}


def _file(folder: Path, step: int) -> Path:
    return folder / f"step-{step}.safetensors"


def _read_index(folder: Path) -> dict[int, float | None]:
    try:
        index = json.loads((folder / _INDEX_NAME).read_bytes())
        version = index["format_version"]
        if version <= FORMAT_VERSION:
            costs = {int(step): cost for step, cost in index["costs"].items()}
            for step in costs:
                with safe_open(_file(folder, step), "pt"):
                    pass
            return costs
    except (OSError, ValueError, KeyError, TypeError, AttributeError, SafetensorError) as error:
        raise InputError(
            f"{folder}: is damaged ({error}); copy it again, or remove it to average later steps only"
        ) from error
    raise InputError(f"{folder}: has format version {version}; upgrade klaam-pipeline to resume from it")


def _trained_weights(model: nn.Module) -> Weights:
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
