"""Build the TrainingArguments for a recipe on this machine, and give the run its defaults."""

import logging
import os
from pathlib import Path
from typing import Any

import joblib
import psutil
import torch
from accelerate.utils import gather_object
from transformers import IntervalStrategy, TrainingArguments

from klaam_pipeline.config import defaults
from klaam_pipeline.config.defaults import Machine
from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.data.plan import AnySchedule
from klaam_pipeline.data.run_size import RunSize
from klaam_pipeline.errors import InputError
from klaam_pipeline.modeling.devices import find_accelerator
from klaam_pipeline.modeling.model_facts import describe_model
from klaam_pipeline.training.checkpoints.resume import ResumePoint, earlier_settings
from klaam_pipeline.training.checkpoints.run_record import RunSettings
from klaam_pipeline.training.model_setup import COMPILE_KEYS, precision_arguments
from klaam_pipeline.training.runtime import distributed, stopping
from klaam_pipeline.training.trainer_internals import require_trainer_internals, use_one_gpu

logger = logging.getLogger(__name__)

_MAX_LOADER_WORKERS = 8  # each loads over 1,000 s of audio a second
_DEFAULT_EVAL_STEPS = 500  # Trainer's default for save_steps
# Ranks wait while another machine prepares its own cache, which can outlast Trainer's 30 minutes.
_DDP_TIMEOUT_SECONDS = 6 * 3600
_THREAD_VARIABLES = {"OMP_NUM_THREADS", "MKL_NUM_THREADS"}


def make_arguments(recipe: Recipe) -> TrainingArguments:
    """Return the recipe's TrainingArguments. This also joins the other ranks, if a launcher started any."""
    require_trainer_internals()
    written = recipe.training_arguments
    if not written.get("output_dir"):
        raise InputError("there is no folder to save the model in; give --output_dir")
    device = _choose_device(written)
    # Without use_cpu, ranks that have no GPU each believe that they are the only one.
    use_cpu = device.type == "cpu"
    if use_cpu and _launcher_chose_one_thread():
        torch.set_num_threads(_count_rank_cores())

    values: dict[str, Any] = {
        "dataloader_num_workers": 0 if use_cpu else count_loader_workers(),
        "ddp_timeout": _DDP_TIMEOUT_SECONDS,
    }
    values |= _add_best_model_defaults(recipe)
    values["use_cpu"] = use_cpu
    values |= precision_arguments(recipe.dtype, written, device)
    # Trainer's push would send local paths and pickles, and into a public repository too.
    values |= {"push_to_hub": False, "hub_token": None}
    values["save_total_limit"] = None  # Trainer's removal of an old checkpoint could leave half of it
    for key in COMPILE_KEYS:  # Trainer would compile the whole model, where prepare_model takes the layers
        values.pop(key, None)

    distributed.refuse_deepspeed(values.get("deepspeed"))
    try:
        args = TrainingArguments(**values)
    except ValueError as error:
        raise InputError(f"the training arguments are not valid: {error}") from error
    args.do_eval = written["do_eval"]  # eval_strategy turns it on, and here it is the final evaluation
    distributed.require_joined(args.world_size)
    if args.n_gpu > 1:
        logger.warning(
            "Training on one of %d GPUs; start with `accelerate launch` to use them all", args.n_gpu
        )
        use_one_gpu(args)  # DataParallel would cut up batches that were planned for one device
    _require_averageable(recipe, args)
    return args


def count_loader_workers() -> int:
    """Give a rank a worker for each of its cores but one, which launches the GPU's kernels."""
    return min(max(_count_rank_cores() - 1, 1), _MAX_LOADER_WORKERS)


def apply_schedule(
    args: TrainingArguments, recipe: Recipe, schedule: AnySchedule, layerdrop: float, start: ResumePoint
) -> None:
    """Set the arguments that depend on the planned steps, the model and the checkpoint to resume from."""
    args.max_steps = schedule.steps
    # Trainer knows of one epoch only, so what is due every epoch is counted in steps.
    steps_by_strategy = {
        "epoch": max(round(schedule.steps_per_epoch), 1),
        "best": schedule.steps,  # a new best model is saved in any case
    }
    for action in ("eval", "save", "logging"):
        strategy = getattr(args, f"{action}_strategy")
        if strategy.value in steps_by_strategy:
            setattr(args, f"{action}_strategy", type(strategy).STEPS)
            setattr(args, f"{action}_steps", steps_by_strategy[strategy.value])
    # A dropped layer, or an encoder that is still frozen, gets no gradient.
    has_unused_parameters = layerdrop > 0 or recipe.freeze_encoder_steps > 0 or recipe.adapter_steps > 0
    args.ddp_find_unused_parameters = has_unused_parameters or bool(args.ddp_find_unused_parameters)
    args.ignore_data_skip = True  # the loader starts at the right batch by itself
    args.resume_from_checkpoint = str(start.checkpoint) if start.checkpoint else None
    if start.record:
        args.eval_on_start = start.record.evaluation_due


def _count_rank_cores() -> int:
    return max(joblib.cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)


def _launcher_chose_one_thread() -> bool:
    """Return whether torch has one thread only because launchers set OMP_NUM_THREADS to 1, to suit GPUs.

    The user's own 1 looks the same from here, so this reads how the launcher itself was started.
    """
    if stopping.LAUNCHER_PID is None or torch.get_num_threads() > 1:
        return False
    try:
        launcher = psutil.Process(stopping.LAUNCHER_PID)
        has_variable = any(launcher.environ().get(name) for name in _THREAD_VARIABLES)
        has_flag = any(word.replace("-", "_").startswith("__num_cpu_threads") for word in launcher.cmdline())
    except psutil.Error:
        return False
    return not (has_variable or has_flag)


def _choose_device(written: dict[str, Any]) -> torch.device:
    accelerator = None if written.get("use_cpu") else find_accelerator("--use_cpu")
    device = accelerator or torch.device("cpu")
    if device.type == "cuda" and written.get("full_determinism"):
        raise InputError(
            "full_determinism is set, but torch has no deterministic CTC gradient on a GPU; remove it, or "
            "give --use_cpu"
        )
    return device


def _add_best_model_defaults(recipe: Recipe) -> dict[str, Any]:
    """If the best model is to be kept, add what that needs: a metric, and an evaluation at each save."""
    written = recipe.training_arguments
    patience = recipe.early_stopping_patience
    tracks_best_model = (
        patience
        or written.get("save_strategy") == "best"
        or written.get("load_best_model_at_end")
        or written.get("metric_for_best_model")
    )
    if not tracks_best_model:
        return written
    strategy = "epoch" if "epoch" in (written.get("eval_strategy"), written.get("save_strategy")) else "steps"
    steps = written.get("eval_steps") or written.get("save_steps") or _DEFAULT_EVAL_STEPS
    defaults = {
        "eval_strategy": strategy,
        "save_strategy": strategy,
        "eval_steps": steps,
        "save_steps": steps,
        "metric_for_best_model": recipe.ranking_metric,
        "greater_is_better": recipe.higher_is_better,
        "load_best_model_at_end": bool(patience),
    }
    return defaults | written


def _require_averageable(recipe: Recipe, args: TrainingArguments) -> None:
    if recipe.average_checkpoints and args.eval_strategy == args.save_strategy == "no":
        raise InputError(
            "average_checkpoints is set, but the run neither evaluates nor saves on its way; set "
            "eval_strategy or save_strategy to steps"
        )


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
    return Machine(has_gpu=has_gpu, world_size=args.world_size, is_sharded=distributed.is_sharded(args))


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
