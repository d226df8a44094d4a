"""Attention within each of several clips that are laid end to end, which needs no mask."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from klaam_pipeline.modeling.fast.cpu_layers import dropout as apply_dropout

_CACHED_SCORES = 2**21  # a CPU takes as many heads at once as keep their scores in its cache


@dataclass(frozen=True, kw_only=True)
class Packing:
    """Where each clip lies in a packed batch. The layers receive it in place of an attention mask."""

    frames: list[int]  # of each clip
    edges: Tensor  # cumulative frames: (clips + 1,), int32, on the device
    longest: int
    valid: Tensor  # which frames of the padded batch belong to a clip: (clips, frames), on the device
    valid_indices: Tensor  # where each packed frame lies in the flattened padded batch
    in_one_kernel: bool  # whether the device has FlashAttention


def has_flash_attention(device: torch.device, head_size: int) -> bool:
    """Return whether torch's FlashAttention kernel runs on `device` with heads of this size."""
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
    """Map (1, heads, frames, size) to (frames, heads, size), as an AttentionInterface of transformers."""
    query, key, value = (part.squeeze(0).transpose(0, 1) for part in (query, key, value))
    if query.is_cpu:
        return _clip_by_clip(query, key, value, packing, dropout, scaling), None
    if not (packing.in_one_kernel and query.dtype in (torch.bfloat16, torch.float16)):
        return _in_one_padded_call(query, key, value, packing, dropout, scaling), None
    # torch's varlen_attn calls this too, but offers no dropout.
    edges = packing.edges
    longest = packing.longest
    outputs = torch.ops.aten._flash_attention_forward(
        query, key, value, edges, edges, longest, longest, dropout, False, False, scale=scaling
    )
    return outputs[0], None


def _in_one_padded_call(
    query: Tensor, key: Tensor, value: Tensor, packing: Packing, dropout: float, scaling: float
) -> Tensor:
    """Pad the clips again and attend in all at once. Inputs and output are (frames, heads, size).

    A GPU takes longer to start a kernel for each clip than to compute the padding of a bucketed batch.
    """
    clips, frames = packing.valid.shape

    def pad(packed: Tensor) -> Tensor:
        rows = packed.new_zeros(clips * frames, *packed.shape[1:])
        return rows.index_copy(0, packing.valid_indices, packed).unflatten(0, (clips, frames)).transpose(1, 2)

    attended = nn.functional.scaled_dot_product_attention(
        pad(query), pad(key), pad(value), packing.valid[:, None, None], dropout, scale=scaling
    )
    return attended.transpose(1, 2).flatten(0, 1).index_select(0, packing.valid_indices)


@torch.compiler.disable  # it would be compiled again for each number of clips
def _clip_by_clip(
    query: Tensor, key: Tensor, value: Tensor, packing: Packing, dropout: float, scaling: float
) -> Tensor:
    """Attend within one clip at a time. Inputs and output are (frames, heads, size)."""
    frames = packing.frames
    outputs = []
    for clip in zip(query.split(frames), key.split(frames), value.split(frames), strict=True):
        clip_query, clip_key, clip_value = (part.transpose(0, 1)[None] for part in clip)
        attended = attend(clip_query, clip_key, clip_value, None, dropout, scaling)
        outputs.append(attended.squeeze(0).transpose(0, 1))
    return torch.cat(outputs)


def attend(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, dropout: float, scaling: float
) -> Tensor:
    """Return the attention of (clips, heads, frames, size). `bias` is added to the scores."""
    # torch's fused CPU kernel has no dropout, and is no faster in bfloat16 than in float32.
    if not (query.is_cpu and (dropout or query.dtype == torch.bfloat16)):
        return nn.functional.scaled_dot_product_attention(query, key, value, bias, dropout, scale=scaling)
    clips, heads, frames, _ = query.shape
    group_size = heads if torch.compiler.is_compiling() else max(_CACHED_SCORES // (clips * frames**2), 1)
    queries = (query * scaling).split(group_size, dim=1)
    keys = key.split(group_size, dim=1)
    values = value.split(group_size, dim=1)
    biases = None if bias is None else bias.split(group_size, dim=1)
    outputs = []
    for group in range(len(queries)):
        scores = queries[group] @ keys[group].mT
        if biases:
            scores += biases[group]
        outputs.append(apply_dropout(scores.softmax(-1), dropout) @ values[group])
    return torch.cat(outputs, dim=1)
