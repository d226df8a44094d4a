"""The forward passes that are traced to ONNX. Each takes clips of any length."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim
from transformers import PreTrainedModel
from transformers.models.wav2vec2_bert.modeling_wav2vec2_bert import Wav2Vec2BertSelfAttention

from klaam_pipeline.frames import convolved_length
from klaam_pipeline.modeling import families
from klaam_pipeline.modeling.adapter import run_conformer_adapter
from klaam_pipeline.modeling.families import first_output, parts_of

_EXAMPLE_SAMPLES = 16_000
_EXAMPLE_FRAMES = 100


class Graph(nn.Module):
    """A model, and how its inputs and outputs are declared."""

    input_shapes: dict[str, dict[int, Any]]  # the axes that vary
    output_names: list[str]
    example: tuple[Tensor, ...]

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model


class WaveformGraph(Graph):
    """transformers' forward pass for one clip. wav2vec2-base would hear a batch's padding."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model)
        self.input_shapes = {"input_values": {1: Dim.DYNAMIC}}
        self.output_names = ["log_probs"]
        self.example = (torch.zeros(1, _EXAMPLE_SAMPLES),)
        for module in model.modules():  # or else the positional weights are normalised for every clip
            if nn.utils.parametrize.is_parametrized(module, "weight"):
                nn.utils.parametrize.remove_parametrizations(module, "weight")

    def forward(self, input_values: Tensor) -> Tensor:
        parts = parts_of(self.model)
        return parts.head(parts.family.encode(parts, input_values, None, None)).log_softmax(-1)


class ConformerGraph(Graph):
    """w2v-BERT for a padded batch, under the names that sherpa-onnx expects. It changes the model."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model)
        self.input_shapes = {
            "input_features": {0: Dim.DYNAMIC, 1: Dim.DYNAMIC},
            "input_lengths": {0: Dim.DYNAMIC},
        }
        self.output_names = ["log_probs", "log_probs_lengths"]
        features = torch.zeros(2, _EXAMPLE_FRAMES, model.config.feature_projection_input_dim)
        self.example = (features, torch.tensor([_EXAMPLE_FRAMES, _EXAMPLE_FRAMES // 2]))
        self._has_relative_keys = model.config.position_embeddings_type == "relative_key"
        layers: Any = parts_of(model).layers
        for layer in layers:
            layer.conv_module = _Convolution(layer.conv_module)
            if self._has_relative_keys:
                layer.self_attn.__class__ = _RelativeKeyAttention

    def forward(self, input_features: Tensor, input_lengths: Tensor) -> tuple[Tensor, Tensor]:
        parts = parts_of(self.model)
        valid = torch.arange(input_features.shape[1]) < input_lengths[:, None]
        hidden = parts.project(input_features) * valid[..., None]
        arguments = self._layer_arguments(hidden, valid)
        for layer in parts.layers:
            hidden = first_output(layer(hidden, **arguments))
        hidden = families.run_above_layers(parts, hidden)
        config = parts.config
        lengths = input_lengths.clone()
        if config.add_adapter:
            hidden = run_conformer_adapter(parts.base, hidden, valid, input_features)
            for _ in range(config.num_adapter_layers):
                stride = config.adapter_stride
                lengths = convolved_length(lengths, config.adapter_kernel_size, stride, stride // 2)
        return parts.head(hidden).log_softmax(-1), lengths

    def _layer_arguments(self, hidden: Tensor, valid: Tensor) -> dict[str, Any]:
        parts = parts_of(self.model)
        if not self._has_relative_keys:
            return parts.family.layer_arguments(parts, hidden, valid)
        # For each pair of frames, the column of the attention's table of distances. The last is for padding.
        left = parts.config.left_max_position_embeddings
        right = parts.config.right_max_position_embeddings
        positions = torch.arange(hidden.shape[1])
        columns = (positions - positions[:, None]).clamp(-left, right) + left
        columns = torch.where(valid[:, None, None], columns, left + right + 1)
        columns = columns.expand(-1, parts.config.num_attention_heads, -1, -1)
        return {"attention_mask": columns, "conv_attention_mask": valid}


class _RelativeKeyAttention(Wav2Vec2BertSelfAttention):
    """Attention that scores each distance once, and looks that up for every pair of frames."""

    def forward(self, hidden_states: Tensor, attention_mask: Tensor, **_: Any) -> tuple[Tensor, None]:
        query, key, value = (
            projection(hidden_states).unflatten(-1, (self.num_heads, -1)).transpose(1, 2)
            for projection in (self.linear_q, self.linear_k, self.linear_v)
        )
        query = query * self.head_size**-0.5
        by_distance = query @ self.distance_embedding.weight.T
        by_distance = nn.functional.pad(by_distance, (0, 1), value=torch.finfo(query.dtype).min)
        scores = query @ key.mT + by_distance.gather(-1, attention_mask)
        return self.linear_out((scores.softmax(-1) @ value).transpose(1, 2).flatten(2)), None


class _Convolution(nn.Module):
    """The convolution block, with its pointwise convolutions as matrix products, which int8 speeds up."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.block = block
        self.expand = _as_linear(block.pointwise_conv1)
        self.project = _as_linear(block.pointwise_conv2)

    def forward(self, hidden_states: Tensor, attention_mask: Tensor) -> Tensor:
        block = self.block
        hidden = nn.functional.glu(self.expand(block.layer_norm(hidden_states) * attention_mask[..., None]))
        kernel = block.depthwise_conv.weight  # (channels, 1, taps)
        hidden = nn.functional.pad(hidden, (0, 0, kernel.shape[2] - 1, 0))  # causal
        # onnxruntime has a fast depthwise kernel only for images, so a clip is an image of one row.
        image = nn.functional.conv2d(hidden.mT.unsqueeze(2), kernel.unsqueeze(2), groups=len(kernel))
        return self.project(block.activation(block.depthwise_layer_norm(image.squeeze(2).mT)))


def _as_linear(pointwise: nn.Conv1d) -> nn.Linear:
    linear = nn.Linear(pointwise.in_channels, pointwise.out_channels, bias=False, device="meta")
    linear.weight = nn.Parameter(pointwise.weight.squeeze(2).clone(), requires_grad=False)
    return linear
