"""Time each part of the fast path beside what it replaces in transformers, on the same weights and input.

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
from klaam_pipeline.frames import wav2vec2_frames
from klaam_pipeline.modeling import families
from klaam_pipeline.modeling.devices import describe_device, disable_cudnn_attention
from klaam_pipeline.modeling.families import parts_of
from klaam_pipeline.modeling.fast import conformer, cpu_layers, encoder, packed_attention
from klaam_pipeline.modeling.fast.feature_encoder import convolve_positions
from klaam_pipeline.modeling.inputs import Filterbank
from klaam_pipeline.modeling.masking import valid_frames
from klaam_pipeline.modeling.precision import computing_in, dtype_name

Work = Callable[[], object]


@dataclass(frozen=True, kw_only=True)
class Part:
    """One computation, in our version and in the one that it replaces."""

    name: str
    ours: Work
    theirs: Work
    has_gradient: bool = True


def median_batch(batch_seconds: float) -> list[float]:
    """Return the lengths of the bucketed batch that the median second of audio is in."""
    lengths = corpora.draw_lengths(4000)
    batches = sorted((lengths[rows] for rows in BucketBatchSampler(lengths, batch_seconds)), key=np.max)
    return batches[len(batches) // 2].tolist()


def wav2vec2_parts(shape: str, samples: list[int], device: torch.device) -> Iterator[Part]:
    """Yield the parts of wav2vec2 that apply on `device`, for clips of these lengths."""
    config = models.SHAPES[shape](num_hidden_layers=1, layerdrop=0.0)
    model = transformers.Wav2Vec2ForCTC(config).to(device).train()
    model.freeze_feature_encoder()
    original = parts_of(model)
    waveforms = torch.randn(len(samples), max(samples), device=device)
    yield Part(
        name="feature encoder",
        ours=lambda: encoder.encode_features(original, waveforms, samples),
        theirs=lambda: model.base_model.feature_extractor(waveforms),
        has_gradient=False,
    )

    frames = wav2vec2_frames(samples).tolist()
    hidden = torch.randn(len(frames), max(frames), config.hidden_size, device=device, requires_grad=True)
    positions = original.positional_conv
    yield Part(
        name="positional convolution",
        ours=lambda: positions.activation(convolve_positions(positions.conv, hidden)),
        theirs=lambda: positions(hidden),
    )

    converted = copy.deepcopy(model)
    encoder.convert(converted)
    packed = parts_of(converted)
    timed_separately = {cpu_layers.Dropout: nn.Dropout, cpu_layers.Linear: nn.Linear}
    for module in packed.layers.modules():
        module.__class__ = timed_separately.get(type(module), type(module))
    yield Part(
        name="a layer on packed clips",
        ours=lambda: encoder.run_layers(packed, hidden, frames, 0),
        theirs=lambda: families.run_layers(original, hidden, frames, 0),
    )
    if device.type == "cpu":
        yield Part(
            name="dropout",
            ours=lambda: cpu_layers.dropout(hidden, 0.1),
            theirs=lambda: nn.functional.dropout(hidden, 0.1),
        )
    if device.type == "cpu" and torch.is_autocast_enabled("cpu"):
        heads = hidden.detach().bfloat16().unflatten(2, (config.num_attention_heads, -1)).transpose(1, 2)
        heads.requires_grad_()
        yield Part(
            name="attention in groups of heads",
            ours=lambda: packed_attention.attend(heads, heads, heads, bias=None, dropout=0.0, scaling=0.125),
            theirs=lambda: nn.functional.scaled_dot_product_attention(heads, heads, heads, scale=0.125),
        )
    dense = model.base_model.encoder.layers[0].feed_forward.intermediate_dense
    if cpu_layers.prefers_onednn(hidden, dense.weight):
        yield Part(
            name="oneDNN",
            ours=lambda: cpu_layers.linear(hidden, dense.weight, dense.bias),
            theirs=lambda: dense(hidden),
        )


def w2v_bert_parts(shape: str, samples: list[int], device: torch.device) -> Iterator[Part]:
    """Yield the parts of w2v-BERT, for clips of these lengths."""
    sizes = {key: getattr(models.SHAPES[shape](), key) for key in ("hidden_size", "num_attention_heads")}
    config = transformers.Wav2Vec2BertConfig(num_hidden_layers=1, **sizes)
    layer = transformers.Wav2Vec2BertModel(config).encoder.layers[0].to(device).train()
    frames = wav2vec2_frames(samples).tolist()  # w2v-BERT has the same frame rate
    hidden = torch.randn(len(frames), max(frames), config.hidden_size, device=device, requires_grad=True)
    valid = torch.from_numpy(valid_frames(frames, max(frames))).to(device)

    attention = copy.deepcopy(layer.self_attn)
    attention.__class__ = conformer.RelativeKeyAttention
    key_mask = torch.zeros(valid.shape, device=device).masked_fill(~valid, -torch.inf)[:, None, None]
    full_mask = transformers.masking_utils.create_bidirectional_mask(config, hidden, valid)
    yield Part(
        name="w2v-BERT's attention",
        ours=lambda: attention(hidden, key_mask)[0],
        theirs=lambda: layer.self_attn(hidden, attention_mask=full_mask)[0],
    )

    convolution = copy.deepcopy(layer.conv_module)
    convolution.__class__ = conformer.ChannelsLastConvolution
    yield Part(
        name="w2v-BERT's convolution",
        ours=lambda: convolution(hidden, valid),
        theirs=lambda: layer.conv_module(hidden, valid),
    )

    extractor = transformers.SeamlessM4TFeatureExtractor()
    filterbank = Filterbank(extractor)
    rng = np.random.default_rng(0)
    clips = [rng.standard_normal(count, np.float32) for count in samples]
    yield Part(
        name="w2v-BERT's features, on the host",
        ours=lambda: filterbank(clips),
        theirs=lambda: extractor(clips, sampling_rate=SAMPLE_RATE, return_tensors="pt"),
        has_gradient=False,
    )


def time_milliseconds(work: Work, dtype: torch.dtype, device: torch.device) -> float:
    """Time one call of `work`, with its backward pass if its output needs a gradient."""
    started = models.now()
    with computing_in(dtype, device):
        output = work()
    if isinstance(output, Tensor) and output.requires_grad:
        output.backward(torch.ones_like(output))
    return 1000 * (models.now() - started)


def compare(part: Part, rounds: int, dtype: torch.dtype, device: torch.device) -> tuple[str, str]:
    """Return our median time in milliseconds, and how many times faster that is."""
    our_times = []
    their_times = []
    for _ in range(rounds + 1):
        our_times.append(time_milliseconds(part.ours, dtype, device))
        their_times.append(time_milliseconds(part.theirs, dtype, device))
    # The first round warms up.
    return f"{statistics.median(our_times[1:]):,.1f}", ratios(their_times[1:], our_times[1:])


def main() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    on_gpu = device.type == "cuda"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["xls-r", "tiny"], default="xls-r")
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16"], default="bfloat16" if on_gpu else "float32"
    )
    parser.add_argument("--batch_seconds", type=float, default=200 if on_gpu else 20)
    parser.add_argument("--rounds", type=int, default=21 if on_gpu else 5)
    args = parser.parse_args()
    dtype = getattr(torch, args.dtype)
    seconds = median_batch(args.batch_seconds)
    samples = [int(length * SAMPLE_RATE) for length in seconds]
    disable_cudnn_attention()

    with computing_in(dtype, device):  # which parts apply depends on it
        parts = [*wav2vec2_parts(args.model, samples, device), *w2v_bert_parts(args.model, samples, device)]

    rows = []
    for part in parts:
        with torch.no_grad():
            forward = compare(part, args.rounds, dtype, device)
        with_backward = compare(part, args.rounds, dtype, device) if part.has_gradient else ("", "")
        rows.append((part.name, *forward, *with_backward))
    batch = f"{len(seconds)} clips of up to {max(seconds):.1f} s"
    print(f"{batch}, in {dtype_name(dtype)}, on {describe_device(device)}")
    print(terminal.table(["", "forward, ms", "faster by", "with backward, ms", "faster by"], rows))


if __name__ == "__main__":
    main()
