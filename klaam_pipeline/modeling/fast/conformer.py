"""w2v-BERT's attention and convolution blocks, with less memory traffic.

The classes differ from transformers' in `forward` alone, and take the place of theirs on loaded modules.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.wav2vec2_bert.modeling_wav2vec2_bert import (
    Wav2Vec2BertConvolutionModule,
    Wav2Vec2BertSelfAttention,
)

from klaam_pipeline.modeling.fast.cpu_layers import linear
from klaam_pipeline.modeling.fast.packed_attention import attend


class RelativeKeyAttention(Wav2Vec2BertSelfAttention):
    """Attention that embeds each distance once. transformers embeds it again for each pair of frames."""

    def forward(self, hidden_states: Tensor, attention_mask: Tensor, **_: Any) -> tuple[Tensor, None]:
        """Attend under a mask of (clips, 1, 1, frames), which is 0 inside a clip and -inf in its padding."""
        query, key, value = (
            projection(hidden_states).unflatten(-1, (self.num_heads, -1)).transpose(1, 2)
            for projection in (self.linear_q, self.linear_k, self.linear_v)
        )
        bias = self._position_bias(query) + attention_mask.to(query.dtype)
        dropout = self.dropout.p if self.training else 0.0
        attended = attend(query, key, value, bias, dropout, self.head_size**-0.5)
        return self.linear_out(attended.transpose(1, 2).flatten(2)), None

    def _position_bias(self, query: Tensor) -> Tensor:
        """Return what each distance adds to the scores, as (clips, heads, frames, frames)."""
        frames = query.shape[2]
        left = self.left_max_position_embeddings
        right = self.right_max_position_embeddings
        distances = torch.arange(1 - frames, frames + 1, device=query.device).clamp(-left, right)
        embeddings = self.distance_embedding(distances + left) * self.head_size**-0.5
        scores = query @ embeddings.T  # (clips, heads, frames, 2 x frames)
        # Read as rows that are one shorter, each row starts one distance earlier than the row above.
        shifted = scores.flatten(2)[..., frames - 1 : -1].unflatten(2, (frames, 2 * frames - 1))
        return shifted[..., :frames]


class ChannelsLastConvolution(Wav2Vec2BertConvolutionModule):
    """The convolution block on (clips, frames, channels). transformers transposes it four times."""

    def forward(self, hidden_states: Tensor, attention_mask: Tensor) -> Tensor:
        hidden = self.layer_norm(hidden_states).masked_fill(~attention_mask[..., None], 0)
        hidden = nn.functional.glu(linear(hidden, self.pointwise_conv1.weight.squeeze(2), None))
        kernel = self.depthwise_conv.weight  # (channels, 1, taps)
        hidden = nn.functional.pad(hidden, (0, 0, kernel.shape[2] - 1, 0))  # causal
        # Only the kernels for images take channels last, so a clip is an image of one row.
        image = nn.functional.conv2d(hidden.mT.unsqueeze(2), kernel.unsqueeze(2), groups=len(kernel))
        hidden = self.activation(self.depthwise_layer_norm(image.squeeze(2).mT))
        return self.dropout(linear(hidden, self.pointwise_conv2.weight.squeeze(2), None))
