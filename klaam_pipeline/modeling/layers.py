"""Running an encoder from one of its layers on, through the modules of transformers."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from klaam_pipeline.modeling.devices import upload
from klaam_pipeline.modeling.families import EncoderParts, first_output
from klaam_pipeline.modeling.masking import valid_frames


def surviving_layers(parts: EncoderParts, first_layer: int) -> Iterator[nn.Module]:
    """Yield the layers from `first_layer` on that LayerDrop does not skip in this pass."""
    layerdrop = parts.config.layerdrop if parts.base.training else 0
    for layer in parts.layers[first_layer:]:
        if not (layerdrop and torch.rand([]) < layerdrop):
            yield layer


def run_layers(parts: EncoderParts, hidden: Tensor, frames: Sequence[int], first_layer: int) -> Tensor:
    """Run the layers from `first_layer` on, on a padded batch."""
    valid = upload(valid_frames(frames, hidden.shape[1]), hidden.device)
    arguments = parts.family.layer_arguments(parts, hidden, valid)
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
