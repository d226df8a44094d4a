"""A GroupNorm that ignores padding, so that a clip's output does not depend on its batch."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from klaam_pipeline.frames import convolved_length
from klaam_pipeline.modeling import adapter


def padding_is_neutral(config: PreTrainedConfig) -> bool:
    """Return whether a clip's output is the same in any batch. Batch norm and some adapters read padding."""
    return adapter.ignores_padding(config) and not getattr(config, "conv_pos_batch_norm", False)


class MaskedGroupNorm(nn.GroupNorm):
    """The first norm of wav2vec2-base, computed over each clip's valid frames.

    The one in transformers takes its statistics over time, padding included, so a clip's transcript depends
    on its batch. The parameters are the same, so saved models load in plain transformers.
    """

    # (batch,). It outlives the forward pass, which activation checkpointing repeats.
    valid_frames: Tensor | None = None

    def forward(self, input: Tensor) -> Tensor:
        if self.valid_frames is None:
            return super().forward(input)
        with torch.autocast(input.device.type, enabled=False):
            values = input.float()  # (batch, channels, frames)
            valid = torch.arange(values.shape[2], device=values.device) < self.valid_frames[:, None]
            weights = (valid / self.valid_frames[:, None])[:, :, None]
            centred = values - values @ weights
            scale = self.weight[:, None] * torch.rsqrt(centred.square() @ weights + self.eps)
            return torch.addcmul(self.bias[:, None], centred, scale).to(input.dtype)


def mask_group_norm(model: PreTrainedModel) -> None:
    """Replace the feature encoder's GroupNorm, if it has one, with a MaskedGroupNorm."""
    if not hasattr(model.base_model, "feature_extractor"):
        return
    first_layer = model.base_model.feature_extractor.conv_layers[0]
    norm = getattr(first_layer, "layer_norm", None)
    if not isinstance(norm, nn.GroupNorm):
        return
    first_layer.layer_norm = MaskedGroupNorm(norm.num_groups, norm.num_channels, norm.eps)
    first_layer.layer_norm.weight = norm.weight
    first_layer.layer_norm.bias = norm.bias
    model.base_model.register_forward_pre_hook(_set_valid_frames, with_kwargs=True)


def _set_valid_frames(encoder: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Tell the norm, before each forward pass, how many of its frames each clip fills."""
    layer = encoder.feature_extractor.conv_layers[0]
    mask = kwargs.get("attention_mask")
    if mask is None:
        layer.layer_norm.valid_frames = None
        return
    frames = convolved_length(mask.sum(-1), layer.conv.kernel_size[0], layer.conv.stride[0])
    layer.layer_norm.valid_frames = frames.clamp(min=1)
