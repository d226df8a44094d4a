"""Each part of the fast path beside what it replaces in transformers, on the same weights and input.

The parts take turns. Each is timed without gradients, and forward and backward if it has any.
"""

import argparse
import copy
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from benchmarks.common import corpora, models
from benchmarks.common.turns import ratios
from klaam_pipeline import BucketBatchSampler, terminal
from klaam_pipeline.audio import SAMPLE_RATE
from klaam_pipeline.modeling import layers
from klaam_pipeline.modeling.devices import describe_device, disable_cudnn_attention
from klaam_pipeline.modeling.encoder_parts import parts_of
from klaam_pipeline.modeling.fast import conformer, cpu_dropout, encoder, onednn_linear, packed_attention
from klaam_pipeline.modeling.fast.positional_conv import convolve_positions
from klaam_pipeline.modeling.filterbank import Filterbank
from klaam_pipeline.modeling.masking import valid_frames
from klaam_pipeline.modeling.precision import computing_in, dtype_name

FRAMES_PER_SECOND = 50

Work = Callable[[], object]


@dataclass(frozen=True)
class Part:
    name: str
    ours: Work
    theirs: Work
    has_gradient: bool = True


def median_batch(batch_seconds: float) -> list[float]:
    """Return the lengths of the bucketed batch that the median second of audio is in."""
    lengths = corpora.draw_lengths(4000)
    batches = sorted((lengths[rows] for rows in BucketBatchSampler(lengths, batch_seconds)), key=np.max)
    return batches[len(batches) // 2].tolist()


def wav2vec2_parts(shape: str, seconds: list[float], device: torch.device) -> Iterator[Part]:
    config = transformers.Wav2Vec2Config(**models.SHAPES[shape] | {"num_hidden_layers": 1, "layerdrop": 0.0})
    model = transformers.Wav2Vec2ForCTC(config).to(device).train()
    model.freeze_feature_encoder()
    stock, samples = parts_of(model), [int(length * SAMPLE_RATE) for length in seconds]
    waves = torch.randn(len(samples), max(samples), device=device)
    yield Part(
        "feature encoder",
        lambda: encoder.encode_features(stock, waves, samples),
        lambda: model.base_model.feature_extractor(waves),
        has_gradient=False,
    )

    frames = [int(length * FRAMES_PER_SECOND) for length in seconds]
    hidden = torch.randn(len(frames), max(frames), config.hidden_size, device=device, requires_grad=True)
    positions = stock.positional_conv
    yield Part(
        "positional convolution",
        lambda: positions.activation(convolve_positions(positions.conv, hidden)),
        lambda: positions(hidden),
    )

    converted = copy.deepcopy(model)
    encoder.convert(converted)
    packed = parts_of(converted)
    for module in packed.layers.modules():  # these are timed apart
        module.__class__ = {cpu_dropout.Dropout: nn.Dropout, onednn_linear.Linear: nn.Linear}.get(
            type(module), type(module)
        )
    yield Part(
        "a layer on packed clips",
        lambda: encoder.run_layers(packed, hidden, frames, 0),
        lambda: layers.run_layers(stock, hidden, frames, 0),
    )
    if device.type == "cpu":
        yield Part(
            "dropout", lambda: cpu_dropout.dropout(hidden, 0.1), lambda: nn.functional.dropout(hidden, 0.1)
        )
    if device.type == "cpu" and torch.is_autocast_enabled("cpu"):
        heads = hidden.detach().bfloat16().unflatten(2, (config.num_attention_heads, -1)).transpose(1, 2)
        heads.requires_grad_()
        yield Part(
            "attention in groups of heads",
            lambda: packed_attention.attend(heads, heads, heads, None, 0.0, 0.125),
            lambda: nn.functional.scaled_dot_product_attention(heads, heads, heads, scale=0.125),
        )
    dense = model.base_model.encoder.layers[0].feed_forward.intermediate_dense
    if onednn_linear.prefers_onednn(hidden, dense.weight):
        yield Part(
            "oneDNN", lambda: onednn_linear.linear(hidden, dense.weight, dense.bias), lambda: dense(hidden)
        )


def w2v_bert_parts(shape: str, seconds: list[float], device: torch.device) -> Iterator[Part]:
    sizes = {key: models.SHAPES[shape][key] for key in ("hidden_size", "num_attention_heads")}
    config = transformers.Wav2Vec2BertConfig(num_hidden_layers=1, **sizes)
    layer = transformers.Wav2Vec2BertModel(config).encoder.layers[0].to(device).train()
    frames = [int(length * FRAMES_PER_SECOND) for length in seconds]
    hidden = torch.randn(len(frames), max(frames), config.hidden_size, device=device, requires_grad=True)
    valid = torch.from_numpy(valid_frames(frames, max(frames))).to(device)
    key_mask = torch.zeros(valid.shape, device=device).masked_fill(~valid, -torch.inf)[:, None, None]
    relative, convolution = copy.deepcopy(layer.self_attn), copy.deepcopy(layer.conv_module)
    relative.__class__ = conformer.RelativeKeyAttention
    convolution.__class__ = conformer.ChannelsLastConvolution
    stock_mask = transformers.masking_utils.create_bidirectional_mask(config, hidden, valid)
    yield Part(
        "w2v-BERT's attention",
        lambda: relative(hidden, key_mask)[0],
        lambda: layer.self_attn(hidden, attention_mask=stock_mask)[0],
    )
    yield Part(
        "w2v-BERT's convolution", lambda: convolution(hidden, valid), lambda: layer.conv_module(hidden, valid)
    )

    extractor, rng = transformers.SeamlessM4TFeatureExtractor(), np.random.default_rng(0)
    filterbank = Filterbank(extractor)
    clips = [rng.standard_normal(int(length * SAMPLE_RATE), np.float32) for length in seconds]
    yield Part(
        "w2v-BERT's features, on the host",
        lambda: filterbank(clips),
        lambda: extractor(clips, sampling_rate=SAMPLE_RATE, return_tensors="pt"),
        has_gradient=False,
    )


def milliseconds(work: Work, dtype: torch.dtype, device: torch.device) -> float:
    started = models.now()
    with computing_in(dtype, device):
        output = work()
    if isinstance(output, Tensor) and output.requires_grad:
        output.backward(torch.ones_like(output))
    return 1000 * (models.now() - started)


def main() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    on_gpu = device.type == "cuda"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=models.SHAPES, default="xls-r")
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16"], default="bfloat16" if on_gpu else "float32"
    )
    parser.add_argument("--batch_seconds", type=float, default=200 if on_gpu else 20)
    parser.add_argument("--rounds", type=int, default=21 if on_gpu else 5)
    given = parser.parse_args()
    dtype, seconds = getattr(torch, given.dtype), median_batch(given.batch_seconds)
    disable_cudnn_attention()

    with computing_in(dtype, device):  # which parts apply depends on it
        parts = [*wav2vec2_parts(given.model, seconds, device), *w2v_bert_parts(given.model, seconds, device)]

    def compare(part: Part) -> tuple[str, str]:
        """Return our time, and how much faster that is."""
        contenders = (part.ours, part.theirs)
        turns = [[milliseconds(work, dtype, device) for work in contenders] for _ in range(given.rounds + 1)]
        ours, theirs = zip(*turns[1:], strict=True)  # the first turn warms up
        return f"{statistics.median(ours):,.1f}", ratios(theirs, ours)

    rows = []
    for part in parts:
        with torch.no_grad():
            forward = compare(part)
        rows.append((part.name, *forward, *(compare(part) if part.has_gradient else ("", ""))))
    batch = f"{len(seconds)} clips of up to {max(seconds):.1f} s"
    print(f"{batch}, in {dtype_name(dtype)}, on {describe_device(device)}")
    print(terminal.table(["", "forward, ms", "faster by", "with backward, ms", "faster by"], rows))


if __name__ == "__main__":
    main()
