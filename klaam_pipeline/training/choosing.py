"""Giving a run its defaults: those of the table, or those that it began with."""

from pathlib import Path

import torch
from accelerate.utils import gather_object
from transformers import IntervalStrategy, TrainingArguments

from klaam_pipeline.config import defaults
from klaam_pipeline.config.defaults import Machine
from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.data.run_size import RunSize
from klaam_pipeline.modeling.model_facts import describe_model
from klaam_pipeline.training.checkpoints.resume import earlier_settings
from klaam_pipeline.training.checkpoints.run_settings import RunSettings
from klaam_pipeline.training.runtime import fsdp


def with_starting_defaults(recipe: Recipe) -> Recipe:
    """Return the recipe with the defaults that are known before its clips are."""
    arguments = recipe.training_arguments
    if not arguments.get("output_dir"):
        return recipe  # make_arguments refuses it
    if earlier := earlier_settings(Path(arguments["output_dir"]), recipe):
        return defaults.with_recorded_defaults(recipe, earlier.defaults)
    recipe = defaults.with_task_defaults(recipe)
    if not recipe.task_keys.follows_table:
        return recipe
    machine = Machine(has_gpu=not arguments.get("use_cpu") and torch.cuda.is_available())
    model = describe_model(recipe.model_name_or_path, recipe.checkpoint_script)
    return defaults.with_model_defaults(recipe, model, machine)


def machine_of(args: TrainingArguments) -> Machine:
    has_gpu = args.device.type == "cuda"
    return Machine(has_gpu=has_gpu, world_size=args.world_size, is_sharded=fsdp.is_sharded(args))


def with_remaining_defaults(recipe: Recipe, size: RunSize, earlier: RunSettings | None) -> Recipe:
    """Return a recogniser's recipe with the defaults that follow from its clips, alike on every rank."""
    if earlier is None:
        choices = gather_object([size.with_defaults(recipe).defaults])
        # The ranks can differ only in their free disk.
        return recipe.with_defaults(min(choices, key=lambda chosen: bool(chosen.get("cache_frozen_layers"))))
    # The run may have fewer ranks now.
    accumulation, left_over = divmod(earlier.batches_per_step, size.machine.world_size)
    if "gradient_accumulation_steps" in earlier.defaults and not left_over:
        return recipe.with_defaults({"gradient_accumulation_steps": accumulation})
    return recipe


def update_arguments(args: TrainingArguments, recipe: Recipe) -> None:
    """Give `args` the defaults that were chosen after it was built, which is when the ranks join."""
    chosen = {key: value for key, value in recipe.defaults.items() if key not in recipe.given}
    for key in chosen.keys() & recipe.training_arguments.keys():
        value = recipe.training_arguments[key]
        setattr(args, key, IntervalStrategy(value) if key == "eval_strategy" else value)
    if "metric_for_best_model" in chosen:
        args.greater_is_better = recipe.higher_is_better
