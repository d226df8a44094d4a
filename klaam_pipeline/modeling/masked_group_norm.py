"""What this package needs from the insides of transformers' models, so that padding changes nothing."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel


def padding_is_neutral(config: PreTrainedConfig) -> bool:
    """Whether a clip's output is the same in any batch. These two kinds of layer read past its end."""
    return not (getattr(config, "add_adapter", False) or getattr(config, "conv_pos_batch_norm", False))


class MaskedGroupNorm(nn.GroupNorm):
    """The first norm of wav2vec2-base, over each clip's own frames.

    The stock one takes its statistics over time, padding included, so that a clip's transcript depends on
    its batch. The parameters are the same, and checkpoints stay plain.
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
    if not hasattr(model.base_model, "feature_extractor"):
        return
    first_layer = model.base_model.feature_extractor.conv_layers[0]
    stock = getattr(first_layer, "layer_norm", None)
    if not isinstance(stock, nn.GroupNorm):
        return
    first_layer.layer_norm = MaskedGroupNorm(stock.num_groups, stock.num_channels, stock.eps)
    first_layer.layer_norm.weight, first_layer.layer_norm.bias = stock.weight, stock.bias
    model.base_model.register_forward_pre_hook(_note_valid_frames, with_kwargs=True)


def _note_valid_frames(encoder: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    layer, mask = encoder.feature_extractor.conv_layers[0], kwargs.get("attention_mask")
    (kernel,), (stride,) = layer.conv.kernel_size, layer.conv.stride
    layer.layer_norm.valid_frames = (
        None if mask is None else ((mask.sum(-1) - kernel) // stride + 1).clamp(min=1)
    )
