"""A learning rate for the pretrained layers apart from the head's, and a schedule for each stage."""

from collections.abc import Callable
from functools import partial

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from transformers import PreTrainedModel, TrainingArguments, get_scheduler

from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.modeling.families import parts_of

_IS_PRETRAINED = "is_pretrained"  # a key of the optimiser's groups

Factor = Callable[[int], float]  # a step's learning rate, as a multiple of the peak


def split_groups(optimizer: Optimizer, model: PreTrainedModel, recipe: Recipe) -> None:
    """Move the pretrained weights to groups of their own, if they have their own rate or stage."""
    if recipe.encoder_learning_rate is None and not recipe.adapter_steps:
        return
    pretrained = {
        parameter for name, parameter in parts_of(model).base.named_parameters() if "adapter" not in name
    }
    for group in list(optimizer.param_groups):
        moved = [parameter for parameter in group["params"] if parameter in pretrained]
        if moved:
            group["params"] = [parameter for parameter in group["params"] if parameter not in pretrained]
            optimizer.add_param_group(
                group | {"params": moved, "lr": _encoder_rate(recipe), _IS_PRETRAINED: True}
            )


def peak_rates(optimizer: Optimizer, recipe: Recipe) -> list[float]:
    """Return the peak learning rate of each of the optimiser's groups."""
    rate = recipe.training_arguments["learning_rate"]
    return [_encoder_rate(recipe) if group.get(_IS_PRETRAINED) else rate for group in optimizer.param_groups]


def staged_scheduler(optimizer: Optimizer, args: TrainingArguments, recipe: Recipe) -> LambdaLR | None:
    """Return a scheduler that warms up and decays once in each stage, or None if Trainer's own will do.

    The first stage peaks at learning_rate. The second peaks at the encoder's rate, for the adapter too.
    """
    boundary = recipe.adapter_steps
    if not 0 < boundary < args.max_steps:
        return None
    first = _factor(args, boundary)
    second = _factor(args, args.max_steps - boundary)
    if first is None or second is None:
        return None
    factors: list[Factor] = []
    for peak in peak_rates(optimizer, recipe):
        scale = _encoder_rate(recipe) / peak if peak else 0.0
        factors.append(partial(_staged_factor, first=first, second=second, boundary=boundary, scale=scale))
    return LambdaLR(optimizer, factors)


def _staged_factor(step: int, *, first: Factor, second: Factor, boundary: int, scale: float) -> float:
    return first(step) if step < boundary else scale * second(step - boundary)


def _factor(args: TrainingArguments, steps: int) -> Factor | None:
    """Return transformers' schedule for so many steps, unless it follows the scores and not the step."""
    scheduler = get_scheduler(
        args.lr_scheduler_type,
        torch.optim.SGD([torch.zeros(1)], lr=args.learning_rate),
        num_warmup_steps=min(args.get_warmup_steps(steps), steps // 2),
        num_training_steps=steps,
        scheduler_specific_kwargs=args.lr_scheduler_kwargs,
    )
    return scheduler.lr_lambdas[0] if isinstance(scheduler, LambdaLR) else None


def _encoder_rate(recipe: Recipe) -> float:
    if recipe.encoder_learning_rate is None:
        return recipe.training_arguments["learning_rate"]
    return recipe.encoder_learning_rate
