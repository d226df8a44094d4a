"""The fast path's forward pass, from a model's input to the output of its top layer.

transformers' modules stay where they are, so saved models load in plain transformers. tests/modeling/fast
fails with a clear message when their arrangement changes. Nothing here waits for the device.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel
from transformers.models.wav2vec2_bert.modeling_wav2vec2_bert import (
    Wav2Vec2BertConvolutionModule,
    Wav2Vec2BertSelfAttention,
)

from klaam_pipeline.modeling.devices import upload
from klaam_pipeline.modeling.families import EncoderParts, first_output, parts_of, surviving_layers
from klaam_pipeline.modeling.fast.conformer import ChannelsLastConvolution, RelativeKeyAttention
from klaam_pipeline.modeling.fast.cpu_layers import Dropout, Linear
from klaam_pipeline.modeling.fast.feature_encoder import FastFeatureEncoder, Stage, convolve_positions
from klaam_pipeline.modeling.fast.packed_attention import Packing, attend_packed, has_flash_attention
from klaam_pipeline.modeling.masking import spec_augment, valid_frames

_ATTENTION_NAME = "klaam_packed"
# transformers' classes, and ours that differ from them in `forward` alone.
_ANYWHERE: dict[type, type] = {nn.Dropout: Dropout, nn.Linear: Linear}
_IN_LAYERS: dict[type, type] = {
    Wav2Vec2BertSelfAttention: RelativeKeyAttention,
    Wav2Vec2BertConvolutionModule: ChannelsLastConvolution,
}


def convert(model: PreTrainedModel) -> None:
    """Make the layers take the arguments that `run_layers` gives, and no others."""
    parts = parts_of(model)
    _replace_classes(model, _ANYWHERE)
    _replace_classes(parts.layers, _IN_LAYERS)
    if not parts.family.is_conformer:
        AttentionInterface.register(_ATTENTION_NAME, attend_packed)
        model.original_attention = parts.config._attn_implementation
        parts.config._attn_implementation = _ATTENTION_NAME


def revert(model: PreTrainedModel) -> None:
    """Undo `convert`."""
    config = parts_of(model).config
    originals = {replacement: original for original, replacement in (_ANYWHERE | _IN_LAYERS).items()}
    _replace_classes(model, originals)
    if config._attn_implementation == _ATTENTION_NAME:
        config._attn_implementation = model.original_attention


def encode_features(
    parts: EncoderParts, waveforms: Tensor, lengths: Sequence[int]
) -> tuple[Tensor, list[int]]:
    """Return the frozen feature encoder's output as (clips, frames, channels), and each clip's frames."""
    device_type = "cuda" if waveforms.is_cuda else "cpu"
    dtype = parts.head.weight.dtype
    if torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
    stages = [
        Stage(conv=layer.conv, norm=getattr(layer, "layer_norm", None), activation=layer.activation)
        for layer in parts.conv_layers
    ]
    # Autocast would run the norms in single precision, and so double the memory traffic.
    with torch.no_grad(), torch.autocast(device_type, enabled=False):
        feature_encoder = FastFeatureEncoder(stages, dtype)
        frames = [feature_encoder.count_frames(samples) for samples in lengths]
        return feature_encoder(waveforms, lengths), frames


def embed(
    parts: EncoderParts, features: Tensor, lengths: Sequence[int], time_mask: Tensor | None
) -> tuple[Tensor, list[int]]:
    """Return the input of the first layer as (clips, frames, hidden size), and each clip's frames."""
    frames = list(lengths)
    if parts.feature_encoder:
        features, frames = encode_features(parts, features, lengths)
    hidden = spec_augment(parts.base, parts.project(features), time_mask, use_embedding=True)
    padding = upload(~valid_frames(frames, hidden.shape[1]), hidden.device)
    hidden = hidden.masked_fill(padding[..., None], 0)
    if parts.positional_conv:
        positions = convolve_positions(parts.positional_conv.conv, hidden)
        hidden = hidden + parts.positional_conv.activation(positions)
    for module in parts.before_layers:
        hidden = module(hidden)
    return hidden, frames


def run_layers(parts: EncoderParts, hidden: Tensor, frames: Sequence[int], first_layer: int) -> Tensor:
    """Run the layers from `first_layer` on. Input and output are (clips, frames, hidden size)."""
    if first_layer == len(parts.layers):
        return hidden
    run = _run_padded if parts.family.is_conformer else _run_packed
    return run(parts, hidden, frames, first_layer)


def _run_packed(parts: EncoderParts, hidden: Tensor, frames: Sequence[int], first_layer: int) -> Tensor:
    """Run the layers on the clips laid end to end, so that no work goes into padding."""
    device = hidden.device
    head_size = parts.config.hidden_size // parts.config.num_attention_heads
    valid = valid_frames(frames, hidden.shape[1])
    valid_indices = upload(np.flatnonzero(valid), device)
    packing = Packing(
        frames=list(frames),
        edges=upload(np.cumsum([0, *frames], dtype=np.int32), device),
        longest=max(frames),
        valid=upload(valid, device),
        valid_indices=valid_indices,
        in_one_kernel=has_flash_attention(device, head_size),
    )
    packed = hidden.flatten(0, 1).index_select(0, valid_indices)[None]
    for layer in surviving_layers(parts, first_layer):
        packed = first_output(layer(packed, attention_mask=packing))
    padded = packed.new_zeros(valid.size, packed.shape[2]).index_copy(0, valid_indices, packed.squeeze(0))
    return padded.view(hidden.shape)


def _run_padded(parts: EncoderParts, hidden: Tensor, frames: Sequence[int], first_layer: int) -> Tensor:
    """Run conformer layers on the padded batch. Their convolution would reach across packed clips."""
    valid = upload(valid_frames(frames, hidden.shape[1]), hidden.device)
    key_mask = hidden.new_zeros(valid.shape).masked_fill(~valid, -torch.inf)[:, None, None]
    for layer in surviving_layers(parts, first_layer):
        hidden = first_output(layer(hidden, attention_mask=key_mask, conv_attention_mask=valid))
    return hidden


def _replace_classes(root: nn.Module, replacements: dict[type, type]) -> None:
    for module in root.modules():
        module.__class__ = replacements.get(type(module), type(module))
