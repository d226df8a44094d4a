"""The forward pass of training and decoding, and its loss."""

from collections.abc import Sequence
from contextlib import nullcontext
from types import MethodType

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from klaam_pipeline.errors import InputError
from klaam_pipeline.modeling.fast import encoder as fast
from klaam_pipeline.modeling.padding import mask_group_norm


def use_own_forward(model: PreTrainedModel) -> None:
    """On the model itself, since that is what DDP, FSDP and autocast wrap. Checkpoints stay plain."""
    mask_group_norm(model)
    model.forward = MethodType(_logits, model)


def choose_path(
    model: PreTrainedModel, device: torch.device, wanted: bool | None, sharded: bool = False
) -> None:
    """Unless asked for, the fast path is taken on a CPU alone, since it has not run on a GPU."""
    obstacle = fast.find_obstacle(model)
    if sharded or device.type not in ("cpu", "cuda"):
        obstacle = "FSDP" if sharded else f"the device {device}"
    if wanted and obstacle:
        raise InputError(f"{model.name_or_path}: the fast path does not apply to {obstacle}; drop fast_path")
    if wanted or (wanted is None and device.type == "cpu" and not obstacle):
        fast.convert(model)


def clip_losses(logits: Tensor, frames: Tensor, labels: Tensor, model: PreTrainedModel) -> Tensor:
    """Each clip's CTC loss. The stock pass gives only their sum, which hides the clip at fault."""
    return nn.functional.ctc_loss(
        logits.log_softmax(-1, dtype=torch.float32).transpose(0, 1),
        labels.clamp(min=0),
        frames,
        (labels >= 0).sum(-1),
        blank=model.config.pad_token_id,
        reduction="none",
        zero_infinity=model.config.ctc_zero_infinity,
    )


def _logits(
    model: PreTrainedModel,
    features: Tensor,
    lengths: Sequence[int],
    time_mask: Tensor | None = None,
    head_only: bool = False,
) -> Tensor:
    # In half precision a batch's shape decides near ties, and so changes error counts.
    exact = not model.training and model.lm_head.weight.dtype == torch.float32
    encode = fast.encode if fast.is_converted(model) else _encode_stock
    with torch.autocast(features.device.type, enabled=False) if exact else nullcontext():
        with torch.no_grad() if head_only else nullcontext():
            encoded = encode(model.base_model, features, lengths, time_mask)
        return model.lm_head(model.dropout(encoded))


def _encode_stock(
    base: PreTrainedModel, features: Tensor, lengths: Sequence[int], time_mask: Tensor | None
) -> Tensor:
    places = torch.arange(features.shape[1], device=features.device)
    mask = (places < places.new_tensor(lengths)[:, None]).int()
    return base(features, attention_mask=mask, mask_time_indices=time_mask).last_hidden_state
