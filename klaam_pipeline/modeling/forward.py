"""The forward pass of training, and its loss."""

from contextlib import nullcontext
from types import MethodType

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel


def use_own_forward(model: PreTrainedModel) -> None:
    """On the model itself, since that is what DDP, FSDP and autocast wrap. Checkpoints stay plain."""
    model.forward = MethodType(_logits, model)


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
    attention_mask: Tensor,
    time_mask: Tensor | None = None,
    head_only: bool = False,
) -> Tensor:
    # In half precision a batch's shape decides near ties, and so changes error counts.
    exact = not model.training and model.lm_head.weight.dtype == torch.float32
    with torch.autocast(features.device.type, enabled=False) if exact else nullcontext():
        with torch.no_grad() if head_only else nullcontext():
            encoded = model.base_model(features, attention_mask=attention_mask, mask_time_indices=time_mask)
        return model.lm_head(model.dropout(encoded.last_hidden_state))
