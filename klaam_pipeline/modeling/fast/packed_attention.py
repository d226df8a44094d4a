"""Attention within each of several clips that are laid end to end, which needs no mask."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from klaam_pipeline.modeling.fast.cpu_dropout import dropout as drop

_CACHED_SCORES = 2**21  # a CPU takes as many heads at once as keep their scores in its cache


@dataclass(frozen=True)
class Packing:
    frames: list[int]  # of each clip
    edges: Tensor  # (clips + 1,), int32, on the device
    longest: int
    in_one_kernel: bool  # whether the device has FlashAttention


def has_flash_attention(device: torch.device, head_size: int) -> bool:
    return (
        device.type == "cuda"
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and head_size % 8 == 0
        and head_size <= 128
    )


def attend_packed(
    _: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    packing: Packing,
    *,
    dropout: float,
    scaling: float,
    **__: Any,
) -> tuple[Tensor, None]:
    """For transformers' AttentionInterface: (1, heads, frames, size) in, (frames, heads, size) out."""
    query, key, value = (part.squeeze(0).transpose(0, 1) for part in (query, key, value))
    if not (packing.in_one_kernel and query.dtype in (torch.bfloat16, torch.float16)):
        return _clip_by_clip(query, key, value, packing, dropout, scaling), None
    # torch's varlen_attn calls this too, but offers no dropout.
    edges, longest = packing.edges, packing.longest
    outputs = torch.ops.aten._flash_attention_forward(
        query, key, value, edges, edges, longest, longest, dropout, False, False, scale=scaling
    )
    return outputs[0], None


@torch.compiler.disable  # it would be compiled again for each number of clips
def _clip_by_clip(
    query: Tensor, key: Tensor, value: Tensor, packing: Packing, dropout: float, scaling: float
) -> Tensor:
    outputs = []
    for parts in zip(*(part.split(packing.frames) for part in (query, key, value)), strict=True):
        q, k, v = (part.transpose(0, 1)[None] for part in parts)
        outputs.append(attend(q, k, v, None, dropout, scaling).squeeze(0).transpose(0, 1))
    return torch.cat(outputs)


def attend(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, dropout: float, scaling: float
) -> Tensor:
    """Return the attention of (clips, heads, frames, size). `bias` is added to the scores."""
    # torch's fused CPU kernel has no dropout, and is no faster in bfloat16 than in float32.
    if not (query.is_cpu and (dropout or query.dtype == torch.bfloat16)):
        return nn.functional.scaled_dot_product_attention(query, key, value, bias, dropout, scale=scaling)
    clips, heads, frames, _ = query.shape
    step = heads if torch.compiler.is_compiling() else max(_CACHED_SCORES // (clips * frames**2), 1)
    groups = zip(*(part.split(step, dim=1) for part in (query * scaling, key, value)), strict=True)
    biases = None if bias is None else bias.split(step, dim=1)
    outputs = []
    for number, (q, k, v) in enumerate(groups):
        scores = q @ k.mT
        if biases:
            scores += biases[number]
        outputs.append(drop(scores.softmax(-1), dropout) @ v)
    return torch.cat(outputs, dim=1)
