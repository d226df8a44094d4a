"""The one place where the fast path knows how transformers builds wav2vec2 and HuBERT.

The stock modules stay where they are, so checkpoints are plain. tests/modeling/test_fast.py fails with a
clear message when their arrangement changes.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from klaam_pipeline.modeling.fast.attention import Packing, has_flash_attention, packed_attention
from klaam_pipeline.modeling.fast.dropout import Dropout
from klaam_pipeline.modeling.fast.front_end import FrontEnd, Stage
from klaam_pipeline.modeling.fast.linear import Linear
from klaam_pipeline.modeling.fast.positions import convolve_positions
from klaam_pipeline.modeling.padding import padding_is_neutral

_ATTENTION_NAME = "klaam_packed"
_QUICKER = {nn.Dropout: Dropout, nn.Linear: Linear}  # they differ in forward alone


def find_obstacle(model: PreTrainedModel) -> str | None:
    """What keeps a model off the fast path."""
    if model.config.model_type not in ("wav2vec2", "hubert"):
        return f"a {model.config.model_type} model"
    if not padding_is_neutral(model.config):
        return "a model with strided adapters or batch norm"
    if any(parameter.requires_grad for parameter in model.base_model.feature_extractor.parameters()):
        return "a front end that is trained"
    return None


def convert(model: PreTrainedModel) -> None:
    """From here on, the layers take packed clips only."""
    AttentionInterface.register(_ATTENTION_NAME, packed_attention)
    model.config._attn_implementation = _ATTENTION_NAME
    for module in model.modules():
        module.__class__ = _QUICKER.get(type(module), type(module))


def is_converted(model: PreTrainedModel) -> bool:
    return model.config._attn_implementation == _ATTENTION_NAME


def encode(base: PreTrainedModel, waves: Tensor, lengths: Sequence[int], time_mask: Tensor | None) -> Tensor:
    """(clips, frames, hidden size), with zeros past each clip's end. Nothing here waits for the device."""
    config, encoder, device = base.config, base.encoder, waves.device
    hidden, frames = _project(base, waves, lengths)
    if time_mask is not None:
        hidden = torch.where(time_mask[..., None], base.masked_spec_embed.to(hidden.dtype), hidden)
    if config.mask_feature_prob and base.training:
        hidden = _mask_features(base, hidden)

    inside = np.arange(hidden.shape[1]) < np.array(frames)[:, None]
    hidden = hidden.masked_fill(_upload(~inside, device)[..., None], 0)
    positions = encoder.pos_conv_embed
    hidden = hidden + positions.activation(convolve_positions(positions.conv, hidden))

    rows = _upload(np.flatnonzero(inside), device)
    edges = _upload(np.cumsum([0, *frames], dtype=np.int32), device)
    flash = has_flash_attention(device, config.hidden_size // config.num_attention_heads)
    packed = _transform(
        base, hidden.flatten(0, 1).index_select(0, rows), Packing(frames, edges, max(frames), flash)
    )
    return packed.new_zeros(inside.size, packed.shape[1]).index_copy(0, rows, packed).view(hidden.shape)


def _project(base: PreTrainedModel, waves: Tensor, lengths: Sequence[int]) -> tuple[Tensor, list[int]]:
    kind = "cuda" if waves.is_cuda else "cpu"
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else base.dtype
    stages = [
        Stage(layer.conv, getattr(layer, "layer_norm", None), layer.activation)
        for layer in base.feature_extractor.conv_layers
    ]
    # Autocast would run the norms in single precision, and so double the memory traffic.
    with torch.no_grad(), torch.autocast(kind, enabled=False):
        front_end = FrontEnd(stages, dtype)
        features = front_end(waves, lengths)
    return _first(base.feature_projection(features)), list(map(front_end.count_frames, lengths))


def _mask_features(base: PreTrainedModel, hidden: Tensor) -> Tensor:
    """The stock masks, drawn on one frame of ones."""
    ones = hidden.new_ones(len(hidden), 1, hidden.shape[2])
    return hidden * base._mask_hidden_states(ones, torch.zeros_like(ones[..., 0], dtype=torch.bool)).detach()


def _transform(base: PreTrainedModel, packed: Tensor, packing: Packing) -> Tensor:
    config, encoder = base.config, base.encoder
    packed = encoder.dropout(packed if config.do_stable_layer_norm else encoder.layer_norm(packed))[None]
    for layer in encoder.layers:
        if not (base.training and config.layerdrop and torch.rand([]) < config.layerdrop):
            packed = _first(layer(packed, attention_mask=packing))
    return (encoder.layer_norm(packed) if config.do_stable_layer_norm else packed).squeeze(0)


def _first(output: Tensor | tuple[Tensor, ...]) -> Tensor:
    return output[0] if isinstance(output, tuple) else output


def _upload(values: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(values)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
