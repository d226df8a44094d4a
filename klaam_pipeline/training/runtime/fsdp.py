"""What FSDP needs of a speech encoder. accelerate expects a text model."""

import logging
import warnings

import torch
from transformers import PreTrainedModel

from klaam_pipeline.modeling.encoder_parts import parts_of

logger = logging.getLogger(__name__)


def make_shardable(model: PreTrainedModel) -> None:
    anatomy = parts_of(model)
    # wav2vec2 does not say what its layers are, and FSDP would gather the whole model at once.
    model._no_split_modules = [type(anatomy.layers[0]).__name__]
    # The stock ones raise, since there are no embeddings.
    model.get_input_embeddings = model.get_output_embeddings = lambda: None
    # XLS-R's encoder is taken for a norm by its name, and wrapped. It then may not write into its input.
    if encoder := getattr(anatomy.base, "encoder", None):
        encoder.register_forward_pre_hook(lambda _, inputs: (inputs[0].clone(), *inputs[1:]))
    # Nothing writes into the logits, which is what this warns of.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
    if anatomy.config.layerdrop:
        logger.info("LayerDrop is off, since every rank must run every sharded layer")
        anatomy.set_layerdrop(0.0)


def fill_missing_state(optimizer: torch.optim.Optimizer) -> None:
    """FSDP cannot load a checkpoint in which a weight has no state, as one that is still frozen has not."""
    example: dict[str, torch.Tensor] = next(iter(optimizer.state.values()), {})
    for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
        if example and not optimizer.state.get(parameter):
            optimizer.state[parameter] = {
                key: torch.zeros_like(parameter if value.ndim else value) for key, value in example.items()
            }
