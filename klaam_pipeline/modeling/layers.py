"""Running an encoder from one of its layers on, through the modules of transformers."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from transformers.masking_utils import create_bidirectional_mask

from klaam_pipeline.modeling.devices import upload
from klaam_pipeline.modeling.families import W2V_BERT, WHISPER, EncoderParts, first_output
from klaam_pipeline.modeling.masking import valid_frames


def surviving_layers(parts: EncoderParts, first_layer: int) -> Iterator[nn.Module]:
    """Yield the layers from `first_layer` on that LayerDrop does not skip in this pass."""
    layerdrop = parts.config.layerdrop if parts.base.training else 0
    for layer in parts.layers[first_layer:]:
        if not (layerdrop and torch.rand([]) < layerdrop):
            yield layer


def run_layers(parts: EncoderParts, hidden: Tensor, frames: Sequence[int], first_layer: int) -> Tensor:
    """Run the layers from `first_layer` on, on a padded batch. Each family takes different arguments."""
    config = parts.config
    valid = upload(valid_frames(frames, hidden.shape[1]), hidden.device)
    if config.model_type == "wavlm":
        # All layers share the position bias of the lowest.
        bias = parts.layers[0].attention.compute_bias(hidden.shape[1], hidden.shape[1])  # type: ignore[union-attr, operator]
        arguments: dict[str, Tensor | None] = {
            "attention_mask": valid,
            "position_bias": bias.repeat(len(hidden), 1, 1),
        }
    elif config.model_type == WHISPER:  # every clip fills its window
        arguments = {"attention_mask": None}
    else:
        mask = create_bidirectional_mask(config=config, inputs_embeds=hidden, attention_mask=valid)
        arguments = {"attention_mask": mask}
    if config.model_type == W2V_BERT:
        embed_positions = parts.base.encoder.embed_positions
        arguments["relative_position_embeddings"] = embed_positions(hidden) if embed_positions else None
        arguments["conv_attention_mask"] = valid
    for layer in surviving_layers(parts, first_layer):
        hidden = first_output(layer(hidden, **arguments))
    return hidden


def run_above_layers(parts: EncoderParts, hidden: Tensor) -> Tensor:
    """Run the modules between the top layer and the adapter or the head."""
    for module in parts.after_layers:
        hidden = module(hidden)
    if getattr(parts.base, "intermediate_ffn", None):
        hidden = hidden + 0.5 * parts.base.intermediate_ffn(hidden)
    return hidden
