"""Masks over a batch's frames: its padding, and SpecAugment."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel
from transformers.models.wav2vec2.modeling_wav2vec2 import _compute_mask_indices

from klaam_pipeline.modeling.devices import upload


def valid_frames(lengths: Sequence[int], width: int) -> NDArray[np.bool_]:
    """Return (clips, width), which is false in the padding."""
    return np.arange(width) < np.array(lengths)[:, None]


def spec_augment(
    base: PreTrainedModel, hidden: Tensor, time_mask: Tensor | None, *, use_embedding: bool
) -> Tensor:
    """Mask the frames of `time_mask`, and in training random channels too, as transformers does.

    With `use_embedding`, a masked frame becomes the model's mask embedding if it has one, and otherwise zero.
    """
    config = base.config
    if time_mask is not None:
        if use_embedding and hasattr(base, "masked_spec_embed"):
            hidden = torch.where(time_mask[..., None], base.masked_spec_embed.to(hidden.dtype), hidden)
        else:
            hidden = hidden.masked_fill(time_mask[..., None], 0)
    if base.training and getattr(config, "apply_spec_augment", False) and config.mask_feature_prob:
        hidden = mask_channels(hidden, config.mask_feature_prob, config.mask_feature_length)
    return hidden


def mask_channels(hidden: Tensor, share: float, length: int) -> Tensor:
    """Set about `share` of each clip's channels to zero, in runs of `length`."""
    channels = _compute_mask_indices((len(hidden), hidden.shape[2]), share, length)
    return hidden.masked_fill(upload(channels, hidden.device)[:, None], 0)
