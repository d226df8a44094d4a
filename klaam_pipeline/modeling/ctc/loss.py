"""The CTC loss."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from klaam_pipeline.modeling.families import blank_id

_DEVICES_WITHOUT_CTC = ("mps",)  # torch 2.11 has no kernel for a Mac's GPU


def clip_losses(
    logits: Tensor, frames: list[int], labels: Tensor, token_counts: list[int], config: PreTrainedConfig
) -> Tensor:
    """Return each clip's CTC loss. transformers gives only their sum, which hides the clip at fault.

    The lengths are lists, since torch needs them on the host and would wait to copy them back.
    """
    device = torch.device("cpu") if logits.device.type in _DEVICES_WITHOUT_CTC else logits.device
    losses = nn.functional.ctc_loss(
        logits.log_softmax(-1, dtype=torch.float32).transpose(0, 1).to(device),
        labels.clamp(min=0).to(device),
        frames,  # type: ignore[arg-type]
        token_counts,  # type: ignore[arg-type]
        blank=blank_id(config),
        reduction="none",
        zero_infinity=config.ctc_zero_infinity,
    )
    return losses.to(logits.device)
