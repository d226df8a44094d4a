"""Make a loaded model ready to train: its device, forward path, checkpointing, sharding and compilation."""

import logging

from accelerate.utils import gather_object
from accelerate.utils.memory import clear_device_cache
from transformers import PreTrainedModel, TrainingArguments

from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.errors import InputError, OutOfMemoryError
from klaam_pipeline.modeling import fast_path
from klaam_pipeline.modeling.devices import disable_cudnn_attention, is_out_of_memory, limit_mps_memory
from klaam_pipeline.modeling.families import parts_of
from klaam_pipeline.modeling.features import Featurizer
from klaam_pipeline.training.precision import training_dtype
from klaam_pipeline.training.runtime import fsdp

logger = logging.getLogger(__name__)

COMPILE_KEYS = ("torch_compile", "torch_compile_backend", "torch_compile_mode")


def place_model(
    model: PreTrainedModel, featurizer: Featurizer, args: TrainingArguments, recipe: Recipe
) -> None:
    """Move the model to its device, and choose its forward path, the same on all ranks."""
    sharded = fsdp.is_sharded(args)
    if recipe.cache_frozen_layers and sharded:
        raise InputError("cache_frozen_layers does not work under FSDP; launch with configs/multi_gpu.yaml")
    disable_cudnn_attention()
    limit_mps_memory(args.device)
    if args.device.type != "cpu":
        clear_device_cache(garbage_collection=True)  # an earlier run in this process may still hold the GPU
    try:
        model.to(args.device)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise OutOfMemoryError(
            f"{args.device}: has too little memory for the model; end what else uses it, or choose another"
        ) from error
    dtype = training_dtype(args)
    candidates = fast_path.candidate_paths(model, args.device, recipe.fast_path, sharded=sharded)
    fast_path.enable_fast_path(model, featurizer, candidates, dtype, _fault_on_any_rank)
    logger.info("Training on %s", fast_path.describe_setup(model, dtype))


def prepare_model(model: PreTrainedModel, args: TrainingArguments, recipe: Recipe) -> None:
    """Apply what changes a step's memory now. Trainer would do so only after the out-of-memory check."""
    _enable_checkpointing(model, args)
    if fsdp.is_sharded(args):
        fsdp.make_shardable(model)
    if any(recipe.training_arguments.get(key) for key in COMPILE_KEYS):
        _compile_layers(model, recipe)


def _fault_on_any_rank(fault: fast_path.Fault) -> fast_path.Fault:
    faults = gather_object([fault])
    return next((found for found in faults if found), None)


def _enable_checkpointing(model: PreTrainedModel, args: TrainingArguments) -> None:
    # Later releases of transformers renamed gradient checkpointing.
    name = (
        "activation_checkpointing" if hasattr(args, "activation_checkpointing") else "gradient_checkpointing"
    )
    if not getattr(args, name):
        return
    torch_options = dict(getattr(args, f"{name}_kwargs") or {})
    model_options = {}
    for key in ("every_n_layers", "offload"):
        if key in torch_options:
            model_options[key] = torch_options.pop(key)
    enable = getattr(model, f"{name}_enable")
    enable(torch_options or None, **model_options)


def _compile_layers(model: PreTrainedModel, recipe: Recipe) -> None:
    """Compile each layer: they share one graph for any shape, where the model's would follow LayerDrop."""
    backend = recipe.training_arguments.get("torch_compile_backend") or "inductor"
    mode = recipe.training_arguments.get("torch_compile_mode")
    cached_layers = recipe.freeze_layers if recipe.cache_frozen_layers else 0
    for layer in parts_of(model).layers[cached_layers:]:
        layer.compile(backend=backend, mode=mode, dynamic=True)
