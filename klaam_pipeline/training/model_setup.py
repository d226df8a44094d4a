"""Make a loaded model ready to train: its precision, device, forward path, sharding and compilation."""

import logging
import os
from typing import Any

import torch
from accelerate.utils import gather_object
from accelerate.utils.memory import clear_device_cache
from transformers import PreTrainedModel, TrainingArguments

from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.errors import InputError, OutOfMemoryError
from klaam_pipeline.modeling import fast_path
from klaam_pipeline.modeling.devices import disable_cudnn_attention, is_out_of_memory, limit_mps_memory
from klaam_pipeline.modeling.families import family_of, parts_of
from klaam_pipeline.modeling.features import Featurizer
from klaam_pipeline.modeling.precision import has_native_bfloat16
from klaam_pipeline.training.runtime import distributed

logger = logging.getLogger(__name__)

COMPILE_KEYS = ("torch_compile", "torch_compile_backend", "torch_compile_mode")
_LAUNCHER_VARIABLE = "ACCELERATE_MIXED_PRECISION"
_MIXED_PRECISION = {"float32": "no", "bfloat16": "bf16", "float16": "fp16"}  # as accelerate names them


def place_model(
    model: PreTrainedModel, featurizer: Featurizer, args: TrainingArguments, recipe: Recipe
) -> None:
    """Move the model to its device, and choose its forward path, the same on all ranks."""
    sharded = distributed.is_sharded(args)
    if recipe.cache_frozen_layers and sharded:
        raise InputError("cache_frozen_layers does not work under FSDP; launch with configs/multi_gpu.yaml")
    if sharded and (recipe.lora_rank or family_of(model.config).has_decoder(model)):
        subject = "lora_rank" if recipe.lora_rank else "Whisper's decoder"
        raise InputError(f"{subject} does not work under FSDP; launch with configs/multi_gpu.yaml")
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
    if distributed.is_sharded(args):
        distributed.make_shardable(model)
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


def precision_arguments(
    dtype: str | None, training_arguments: dict[str, Any], device: torch.device
) -> dict[str, bool]:
    """Return the bf16 and fp16 of TrainingArguments, and override accelerate's config with them.

    Args:
        dtype: The recipe's key.
        training_arguments: The recipe's, which may hold bf16 and fp16.
        device: The device that will train.
    """
    flags = {key: value for key, value in training_arguments.items() if key in ("bf16", "fp16")}
    if flags.get("bf16") and flags.get("fp16"):
        raise InputError("bf16 and fp16 are both set; remove one")
    chosen = _choose_mixed_precision(dtype, flags, device)
    if chosen == "fp16" and device.type == "cpu":
        logger.warning("fp16 needs a GPU; training in full precision")
        chosen = "no"
    if chosen == "bf16" and device.type == "cpu" and not has_native_bfloat16(device):
        logger.warning("This CPU emulates bfloat16, which is slower than float32; try --dtype float32")
    if _LAUNCHER_VARIABLE in os.environ:  # transformers lets it win over bf16=False
        os.environ[_LAUNCHER_VARIABLE] = chosen
    return {"bf16": chosen == "bf16", "fp16": chosen == "fp16"}


def training_dtype(args: TrainingArguments) -> torch.dtype:
    """Return the type that the forward pass computes in. The weights stay in float32."""
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(args.mixed_precision, torch.float32)


def _choose_mixed_precision(dtype: str | None, flags: dict[str, bool], device: torch.device) -> str:
    """Return no, bf16 or fp16. dtype decides first, then the flags, the launcher's config and the device."""
    if dtype in _MIXED_PRECISION:
        chosen = _MIXED_PRECISION[dtype]
        for flag, is_on in flags.items():
            should_be_on = flag == chosen
            if is_on != should_be_on:
                raise InputError(f"dtype is {dtype}, but {flag} is {str(is_on).lower()}; remove one")
        return chosen
    for flag, is_on in flags.items():
        if is_on:
            return flag
    launched_with = os.environ.get(_LAUNCHER_VARIABLE, "no")
    if launched_with != "no" and launched_with not in flags:
        return launched_with
    if flags:
        return "no"
    if device.type == "cuda":
        return "bf16" if has_native_bfloat16(device) else "fp16"
    return "bf16" if dtype == "auto" and has_native_bfloat16(device) else "no"
