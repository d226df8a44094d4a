"""TrainingArguments for a recipe, on this machine."""

import logging
import os
from typing import Any

import joblib
import torch
from accelerate.utils import gather_object
from transformers import PreTrainedModel, TrainingArguments
from transformers.training_args import ParallelMode

from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.config.training_arguments import other_names
from klaam_pipeline.errors import InputError, OutOfMemoryError
from klaam_pipeline.modeling import fast_path
from klaam_pipeline.modeling.devices import disable_cudnn_attention, find_accelerator, is_out_of_memory
from klaam_pipeline.modeling.encoder_parts import parts_of
from klaam_pipeline.modeling.features import Featurizer
from klaam_pipeline.sampling.schedule import Schedule
from klaam_pipeline.training.checkpoints.resume import ResumePoint
from klaam_pipeline.training.precision import precision_arguments, training_dtype
from klaam_pipeline.training.runtime import launch_checks
from klaam_pipeline.training.runtime.fsdp import make_shardable
from klaam_pipeline.training.trainer_internals import require_trainer_internals, use_one_gpu

logger = logging.getLogger(__name__)

_COMPILE_KEYS = ("torch_compile", "torch_compile_backend", "torch_compile_mode")
_MAX_LOADER_WORKERS = 8  # each loads over 1,000 s of audio a second


def make_arguments(recipe: Recipe) -> TrainingArguments:
    """Also joins the other ranks, where a launcher started several."""
    require_trainer_internals()
    given = recipe.training_arguments
    if not given.get("output_dir"):
        raise InputError("there is no folder to save the model in; give --output_dir")
    # Without use_cpu, ranks that have no GPU each believe that they are the only one.
    accelerator = None if given.get("use_cpu") else find_accelerator("--use_cpu")
    use_cpu, device = accelerator is None, accelerator or torch.device("cpu")
    if device.type == "cuda" and given.get("full_determinism"):
        raise InputError(
            "full_determinism is set, but torch has no deterministic CTC gradient on a GPU; remove it, or "
            "give --use_cpu"
        )
    settings: dict[str, Any] = {"dataloader_num_workers": 0 if use_cpu else count_loader_workers()}
    # Trainer's own push would send local paths and pickles, and into a public repository too.
    # Its own removal of old checkpoints could leave half of one.
    settings |= _with_best_model(given, recipe) | {
        "use_cpu": use_cpu,
        "push_to_hub": False,
        "hub_token": None,
        "save_total_limit": None,
    }
    for key in _COMPILE_KEYS:  # Trainer would compile the whole model, where prepare_model takes the layers
        settings.pop(key, None)
    settings |= precision_arguments(recipe.dtype, given, device)
    launch_checks.refuse_deepspeed(settings.get("deepspeed"))
    try:
        args = TrainingArguments(**settings)
    except ValueError as error:
        raise InputError(f"the training arguments are not valid: {error}") from error
    launch_checks.require_joined(args.world_size)
    if args.n_gpu > 1:
        logger.warning(
            "Training on one of %d GPUs; start with `accelerate launch` to use them all", args.n_gpu
        )
        use_one_gpu(args)  # DataParallel would cut up batches that were planned for one device
    _require_averageable(recipe, args)
    return args


def count_loader_workers() -> int:
    """Give a rank a worker for each of its cores but one, which launches the GPU's kernels."""
    cores = joblib.cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(max(cores - 1, 1), _MAX_LOADER_WORKERS)


def is_sharded(args: TrainingArguments) -> bool:
    wanted = args.fsdp or os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
    return bool(wanted) and args.parallel_mode == ParallelMode.DISTRIBUTED and not args.use_cpu


def place_model(
    model: PreTrainedModel, featurizer: Featurizer, args: TrainingArguments, recipe: Recipe
) -> None:
    """Move the model to its device, and choose its forward path, the same on all ranks."""

    def any_ranks_fault(fault: fast_path.Fault) -> fast_path.Fault:
        return next(filter(None, gather_object([fault])), None)

    if recipe.cache_frozen_layers and is_sharded(args):
        raise InputError("cache_frozen_layers does not work under FSDP; launch with configs/multi_gpu.yaml")
    disable_cudnn_attention()
    try:
        model.to(args.device)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise OutOfMemoryError(
            f"{args.device}: has too little memory for the model; end what else uses it, or choose another"
        ) from error
    candidates = fast_path.candidate_paths(model, args.device, recipe.fast_path, sharded=is_sharded(args))
    fast_path.enable_fast_path(model, featurizer, candidates, training_dtype(args), any_ranks_fault)
    logger.info("Training on %s", fast_path.describe_setup(model, training_dtype(args)))


def prepare_model(model: PreTrainedModel, args: TrainingArguments, recipe: Recipe) -> None:
    """What Trainer would do only after the worst batches have been tried."""
    name = other_names().get("gradient_checkpointing", "gradient_checkpointing")
    if getattr(args, name):
        options = dict(getattr(args, f"{name}_kwargs") or {})
        own = {key: options.pop(key) for key in ("every_n_layers", "offload") if key in options}
        getattr(model, f"{name}_enable")(options or None, **own)
    if is_sharded(args):
        make_shardable(model)
    given = recipe.training_arguments
    if any(given.get(key) for key in _COMPILE_KEYS):
        backend, mode = given.get("torch_compile_backend") or "inductor", given.get("torch_compile_mode")
        # The layers share one graph, for any shape. A graph of the whole model would follow LayerDrop.
        for layer in parts_of(model).layers[recipe.cached_layers :]:
            layer.compile(backend=backend, mode=mode, dynamic=True)


def apply_schedule(
    args: TrainingArguments, recipe: Recipe, schedule: Schedule, layerdrop: float, start: ResumePoint
) -> None:
    args.max_steps = schedule.steps
    # Trainer knows of one epoch only, so what is due every epoch is counted in steps.
    for action in ("eval", "save", "logging"):
        strategy = getattr(args, f"{action}_strategy")
        if strategy in ("epoch", "best"):  # a new best model is saved in any case
            steps = max(round(schedule.steps_per_epoch), 1) if strategy == "epoch" else schedule.steps
            setattr(args, f"{action}_strategy", type(strategy)("steps"))
            setattr(args, f"{action}_steps", steps)
    # A dropped layer, or an encoder that is still frozen, gets no gradient.
    unused = layerdrop > 0 or recipe.freeze_encoder_steps > 0
    args.ddp_find_unused_parameters = unused or bool(args.ddp_find_unused_parameters)
    args.ignore_data_skip = True  # the loader starts at the right batch by itself
    args.resume_from_checkpoint = str(start.checkpoint) if start.checkpoint else None
    if start.record:
        args.eval_on_start = start.record.evaluation_due


def _with_best_model(given: dict[str, Any], recipe: Recipe) -> dict[str, Any]:
    """Keeping the best model needs a metric, and evaluations to choose from."""
    if recipe.early_stopping_patience:
        given = {"load_best_model_at_end": True} | given
    tracked = recipe.early_stopping_patience or given.get("save_strategy") == "best"
    if not (tracked or given.get("load_best_model_at_end") or given.get("metric_for_best_model")):
        return given
    rhythm = "epoch" if "epoch" in (given.get("eval_strategy"), given.get("save_strategy")) else "steps"
    steps = given.get("eval_steps") or given.get("save_steps") or 500
    usual = {"eval_strategy": rhythm, "save_strategy": rhythm, "eval_steps": steps, "save_steps": steps}
    return usual | {"metric_for_best_model": "wer", "greater_is_better": False} | given


def _require_averageable(recipe: Recipe, args: TrainingArguments) -> None:
    if recipe.average_checkpoints and args.eval_strategy == args.save_strategy == "no":
        raise InputError(
            "average_checkpoints is set, but the run neither evaluates nor saves on its way; set "
            "eval_strategy or save_strategy to steps"
        )
