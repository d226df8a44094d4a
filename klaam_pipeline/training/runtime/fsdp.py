"""Adapt a speech encoder to FSDP. accelerate expects a text model."""

import logging
import os
import warnings
from typing import Any

import torch
from transformers import PreTrainedModel, TrainingArguments
from transformers.training_args import ParallelMode

from klaam_pipeline.modeling.families import parts_of

logger = logging.getLogger(__name__)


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
