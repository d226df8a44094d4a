"""Reject misconfigured distributed launches, and adapt a speech encoder to FSDP."""

import logging
import os
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from accelerate import Accelerator
from transformers import PreTrainedModel, TrainingArguments
from transformers.training_args import ParallelMode

from klaam_pipeline.errors import InputError
from klaam_pipeline.modeling.families import parts_of

logger = logging.getLogger(__name__)

# How torchrun, srun and two kinds of mpirun tell a process the size of its launch.
_SIZE_VARIABLES = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


def require_joined(world_size: int, environment: Mapping[str, str] = os.environ) -> None:
    """Refuse a launch of more processes than have joined. Each would train alone into the same folder."""

    def read_count(name: str) -> int:
        value = environment.get(name, "")
        return int(value) if value.isdigit() else 1

    started = {name: read_count(name) for name in _SIZE_VARIABLES}
    started["SLURM_STEP_NUM_NODES"] = read_count("SLURM_STEP_NUM_NODES") * read_count("LOCAL_WORLD_SIZE")
    for name, count in started.items():
        if count > world_size:
            raise InputError(
                f"{name}: says that {count} processes were started, but this one knows of {world_size}; "
                "start one `accelerate launch --multi_gpu` on each machine, as configs/slurm.sh does"
            )
    # What `accelerate launch` leaves behind when it is asked for several processes and starts one.
    if world_size == 1 and "ACCELERATE_USE_CPU" in environment and "MASTER_ADDR" in environment:
        logger.warning("This is the only process; `accelerate launch` starts several only with --multi_gpu")


def refuse_deepspeed(config: object) -> None:
    if config or os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true":
        raise InputError("DeepSpeed is not supported; shard the model with configs/fsdp.yaml")


def require_supported_fsdp(accelerator: Accelerator) -> None:
    """Refuse the FSDP settings with which Trainer would save no model."""
    plugin = getattr(accelerator.state, "fsdp_plugin", None)
    if plugin and (plugin.fsdp_version != 2 or "FULL_STATE_DICT" not in str(plugin.state_dict_type)):
        raise InputError(
            "FSDP must have fsdp_version 2 and FULL_STATE_DICT, or no model is saved; see configs/fsdp.yaml"
        )


def is_sharded(args: TrainingArguments) -> bool:
    """Return whether FSDP is asked for and will apply, which needs a launcher and GPUs."""
    is_requested = bool(args.fsdp) or os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
    return is_requested and args.parallel_mode == ParallelMode.DISTRIBUTED and not args.use_cpu


def make_shardable(model: PreTrainedModel) -> None:
    """Prepare the model to be sharded layer by layer."""
    parts = parts_of(model)
    # wav2vec2 does not say what its layers are, and FSDP would gather the whole model at once.
    model._no_split_modules = [type(parts.layers[0]).__name__]
    # transformers' versions raise, since there are no embeddings.
    model.get_input_embeddings = lambda: None
    model.get_output_embeddings = lambda: None
    # XLS-R's encoder is taken for a norm by its name, and wrapped. It then may not write into its input.
    encoder = getattr(parts.base, "encoder", None)
    if encoder is not None:
        encoder.register_forward_pre_hook(_clone_first_input)
    # Nothing writes into the logits, which is what this warns of.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
    if parts.config.layerdrop:
        logger.info("LayerDrop is off, since every rank must run every sharded layer")
        parts.set_layerdrop(0.0)


def fill_missing_state(optimizer: torch.optim.Optimizer) -> None:
    """Give zeros to each weight that has no optimiser state yet, or FSDP could not load the checkpoint.

    A weight has none while freeze_encoder_steps keeps it frozen.
    """
    template: dict[str, torch.Tensor] = next(iter(optimizer.state.values()), {})
    if not template:
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if not optimizer.state.get(parameter):
                optimizer.state[parameter] = {
                    key: torch.zeros_like(parameter if value.ndim else value)
                    for key, value in template.items()
                }


def _clone_first_input(_module: torch.nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return (inputs[0].clone(), *inputs[1:])
