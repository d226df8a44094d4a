"""The fast path against the transformers model, which gets each clip alone and so sees no padding."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCTC, set_seed

from klaam_pipeline import audio
from klaam_pipeline.config.training_arguments import other_names
from klaam_pipeline.modeling.ctc.model import clip_losses
from klaam_pipeline.modeling.encoder import ForwardPath, frame_head, install_forward, set_path
from klaam_pipeline.modeling.families import parts_of
from klaam_pipeline.modeling.fast import cpu_layers, encoder, packed_attention
from klaam_pipeline.modeling.fast.cpu_layers import dropout
from klaam_pipeline.modeling.fast.feature_encoder import FastFeatureEncoder
from klaam_pipeline.modeling.fast.packed_attention import Packing, _in_one_padded_call, attend_packed
from klaam_pipeline.training.runtime.memory_probe import peak_bytes
from tests import making

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")),
]
# The largest error allowed, as a share of the norm.
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 0.1}
GRADIENT_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}  # CTC magnifies rounding
REAL_GEOMETRY = {
    "conv_dim": [16] * 7,
    "conv_kernel": [10, 3, 3, 3, 3, 2, 2],
    "conv_stride": [5, 2, 2, 2, 2, 2, 2],
    "num_conv_pos_embeddings": 128,
}
VARIANTS = {
    "wav2vec2": ("wav2vec2", REAL_GEOMETRY),
    "xls-r": ("xls-r", REAL_GEOMETRY),
    "mms": ("mms", {}),
    "hubert": ("hubert", {"feat_proj_layer_norm": False}),
    "hubert-large": ("hubert", {"feat_extract_norm": "layer", "do_stable_layer_norm": True}),
    "odd": ("wav2vec2", {"conv_bias": True, "conv_kernel": [33, 19], "num_conv_pos_embeddings": 7}),
}
CHANGED = "transformers has rearranged wav2vec2; bring klaam_pipeline/modeling/fast/encoder.py in line"


@pytest.fixture(params=["default", "onednn"])
def library(request, monkeypatch):
    """Force each library for matrix multiplications, whatever the CPU and however small the model."""
    if request.param == "onednn" and not torch.backends.mkldnn.is_available():
        pytest.skip("needs oneDNN")
    monkeypatch.setattr(cpu_layers, "_MKL_IS_SLOW", request.param == "onednn")
    monkeypatch.setattr(cpu_layers, "_MIN_WEIGHTS", 0)
    return request.param


def tiny_variant(folder, variant, **overrides):
    family, config = VARIANTS[variant]
    return making.tiny_model(folder, family, **config, **overrides)


def load(folder, path=None, device="cpu", **config):
    """Return the model on a forward path, or without one the plain transformers model."""
    model = AutoModelForCTC.from_pretrained(folder, ctc_loss_reduction="sum", **config).train()
    parts_of(model).conv_layers.requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # biases start at 0 and norms at 1, which would hide a fault
                parameter += 0.1 * torch.randn(parameter.shape, generator=generator)
    if path:
        install_forward(model, frame_head)
        set_path(model, path)
    return model.to(device)


def make_batch(lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    clips = [torch.randn(length, generator=generator) + 0.3 for length in lengths]
    return torch.nn.utils.rnn.pad_sequence(clips, batch_first=True), lengths


def error(actual, expected):
    """Return the distance between two tensors, as a share of the expected norm."""
    return float((actual.detach().cpu().float() - expected.detach()).norm() / expected.detach().norm())


def gradients(model):
    return {name: weight.grad.cpu() for name, weight in model.named_parameters() if weight.grad is not None}


@pytest.mark.usefixtures("library")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("variant", "dtype"),
    [*((name, torch.float32) for name in VARIANTS), ("wav2vec2", torch.bfloat16), ("xls-r", torch.bfloat16)],
)
def test_logits_loss_and_gradients_match_transformers(tmp_path, monkeypatch, variant, dtype, device):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    folder = tiny_variant(tmp_path, variant, mask_time_prob=0.1)
    reference = load(folder)
    fast = load(folder, ForwardPath.FAST, device)
    # One frame, each side of a frame's edge and of a piece's, and several blocks of the FFT.
    waveforms, lengths = make_batch([760, 3_279, 3_280, 16_399, 16_400, 90_000])
    frames = reference._get_feat_extract_output_lengths(torch.tensor(lengths))
    labels = torch.randint(4, 30, (len(lengths), 4)).masked_fill(2 * torch.arange(4) >= frames[:, None], -100)
    time_mask = torch.rand(len(lengths), int(frames.max())) < 0.2

    with torch.autocast(device, dtype, enabled=dtype != torch.float32):
        logits = fast(waveforms.to(device), lengths, time_mask.to(device))
    counts = (labels >= 0).sum(-1).tolist()
    losses = clip_losses(logits, frames.tolist(), labels.to(device), counts, fast.config)
    losses.sum().backward()
    for clip, (length, count) in enumerate(zip(lengths, frames, strict=True)):
        hidden = reference.base_model(
            waveforms[clip, None, :length], mask_time_indices=time_mask[clip, None, :count]
        )
        expected = reference.lm_head(hidden.last_hidden_state)
        loss = clip_losses(expected, [int(count)], labels[clip, None], [counts[clip]], reference.config)
        loss.sum().backward()
        assert error(logits[clip, :count], expected[0]) < TOLERANCE[dtype], CHANGED
        assert error(losses[clip], loss) < TOLERANCE[dtype], CHANGED
    ours = gradients(fast)
    theirs = gradients(reference)
    assert ours.keys() == theirs.keys(), CHANGED
    for name in theirs:
        if not name.endswith("k_proj.bias"):  # softmax ignores it, so its gradient is rounding alone
            assert error(ours[name], theirs[name]) < GRADIENT_TOLERANCE[dtype], name


@pytest.mark.parametrize("variant", ["wav2vec2", "xls-r", "hubert-large"])
def test_the_modules_of_transformers_are_arranged_as_the_fast_path_expects(tmp_path, variant):
    """A module that the fast path does not know of would be skipped silently."""
    base = load(tiny_variant(tmp_path, variant)).base_model

    def children(module):
        return {name for name, _ in module.named_children()}

    assert children(base) == {"feature_extractor", "feature_projection", "encoder"}, CHANGED
    assert children(base.feature_extractor) == {"conv_layers"}, CHANGED
    assert children(base.feature_extractor.conv_layers[0]) == {"conv", "layer_norm", "activation"}, CHANGED
    assert children(base.encoder) == {"pos_conv_embed", "layer_norm", "dropout", "layers"}, CHANGED
    assert children(base.encoder.pos_conv_embed) == {"conv", "padding", "activation"}, CHANGED


def test_base_960h_matches_transformers_on_real_speech(real_data):
    files = sorted((real_data / "english/ljspeech").rglob("*.wav"))[:2]
    clips = [torch.from_numpy(np.concatenate(list(audio.stream(file)))[:40_000]) for file in files]
    clips = [(clip - clip.mean()) / clip.std() for clip in clips]
    model = AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h").requires_grad_(False)
    expected = [model(clip[None]).logits[0] for clip in clips]
    install_forward(model, frame_head)
    set_path(model, ForwardPath.FAST)
    logits = model(torch.nn.utils.rnn.pad_sequence(clips, batch_first=True), [len(clip) for clip in clips])
    assert len(expected) == 2
    for ours, theirs in zip(logits, expected, strict=True):
        assert error(ours[: len(theirs)], theirs) < TOLERANCE[torch.float32]


@pytest.mark.parametrize("variant", ["wav2vec2", "xls-r", "odd"])
def test_the_feature_encoder_of_a_whole_batch_as_a_gpu_runs_it(tmp_path, monkeypatch, variant):
    model = load(tiny_variant(tmp_path, variant), ForwardPath.FAST)
    waveforms, lengths = make_batch([5_000, 20_239, 20_240, 777])
    in_pieces = model(waveforms, lengths)
    monkeypatch.setattr(
        FastFeatureEncoder,
        "_run_in_pieces",
        lambda self, waveforms, _, *weights: self._run(waveforms, *weights),
    )
    assert error(model(waveforms, lengths), in_pieces) < TOLERANCE[torch.float32]


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("heads_at_once", [0.5, 2, 9])
def test_attention_in_groups_of_heads_matches_torch(monkeypatch, heads_at_once, biased):
    monkeypatch.setattr(packed_attention, "_CACHED_SCORES", int(heads_at_once * 2 * 7 * 7))
    set_seed(0)
    inputs = [torch.randn(2, 5, 7, size, requires_grad=True) for size in (8, 8, 8, 7)]
    query, key, value, bias = (part.bfloat16() for part in inputs)
    ours = packed_attention.attend(query, key, value, bias if biased else None, 0.0, 0.3).float()
    used_inputs = inputs if biased else inputs[:3]
    theirs = torch.nn.functional.scaled_dot_product_attention(*used_inputs, scale=0.3)

    def with_gradients(output):
        return [output, *torch.autograd.grad(output.square().sum(), used_inputs)]

    for found, expected in zip(with_gradients(ours), with_gradients(theirs), strict=True):
        assert (found - expected).norm() < 0.02 * expected.norm()


def test_the_flash_kernel_accepts_the_call_on_shapes_alone():
    query, key, value = (
        torch.empty(1, 4, 30, 64, device="meta", dtype=torch.bfloat16, requires_grad=True) for _ in range(3)
    )
    edges = torch.empty(3, dtype=torch.int32, device="meta")
    packing = Packing(
        frames=[10, 20], edges=edges, longest=20, valid=None, valid_indices=None, in_one_kernel=True
    )
    output, _ = attend_packed(None, query, key, value, packing, dropout=0.1, scaling=0.125)
    output.sum().backward()
    assert output.shape == (30, 4, 64)
    assert key.grad.shape == key.shape
    assert "FlashAttention" in output.grad_fn.name()


@pytest.mark.parametrize("trained", [(0,), (1,), (2,), (1, 2), (0, 1, 2)])
def test_onednn_linear_with_frozen_inputs_can_be_repeated_and_measured(library, trained):
    parts = [torch.randn(shape) for shape in [(2, 300, 96), (80, 96), (80,)]]
    wanted = [parts[number].requires_grad_() for number in trained]

    def differentiate(linear):
        return torch.autograd.grad(linear(*parts).sin().sum(), wanted)

    first = differentiate(cpu_layers.linear)
    second = differentiate(cpu_layers.linear)
    reference = differentiate(torch.nn.functional.linear)
    assert all(map(torch.equal, first, second))
    assert max(map(error, first, reference)) < TOLERANCE[torch.float32]
    assert ("OneDnnLinear" in cpu_layers.linear(*parts).grad_fn.name()) == (library == "onednn")
    assert peak_bytes(lambda: differentiate(cpu_layers.linear)) > 2 * 300 * 80 * 4


@pytest.mark.usefixtures("library")
def test_a_clip_of_nan_spoils_no_other(tiny_model):
    waveforms, lengths = make_batch([5_000, 5_120, 5_000])
    waveforms[1] = torch.nan
    logits = load(tiny_model, ForwardPath.FAST)(waveforms, lengths)
    assert logits.isfinite().flatten(1).all(1).tolist() == [True, False, True]


def test_layerdrop_and_feature_masks_are_drawn_as_in_transformers(tmp_path):
    folder = making.tiny_model(tmp_path, num_hidden_layers=6, layerdrop=0.5, mask_feature_prob=0.4)
    fast = load(folder, ForwardPath.FAST)
    reference = load(folder, ForwardPath.TRANSFORMERS)
    waveforms, lengths = make_batch([8_000, 8_000])
    outputs = []
    for seed in range(4):
        set_seed(seed)
        ours = fast(waveforms, lengths)
        set_seed(seed)
        theirs = reference(waveforms, lengths)
        assert error(ours, theirs) < TOLERANCE[torch.float32]
        outputs.append(theirs)
    assert error(outputs[0], outputs[1]) > 0.01


@pytest.mark.parametrize("key", [*making.NO_DROPOUT[1:], "feat_proj_dropout"])
def test_each_dropout_is_as_strong_as_in_transformers_and_survives_checkpointing(tiny_model, key):
    fast = load(tiny_model, ForwardPath.FAST, **{key: 0.3})
    reference = load(tiny_model, ForwardPath.TRANSFORMERS, **{key: 0.3})
    checkpointed = load(tiny_model, ForwardPath.FAST, **{key: 0.3})
    waveforms, lengths = make_batch([8_000] * 32)

    def dropout_effect(model):
        return error(model.train()(waveforms, lengths), model.eval()(waveforms, lengths))

    set_seed(0)
    ours = dropout_effect(fast)
    theirs = dropout_effect(reference)
    assert ours == pytest.approx(theirs, rel=0.1)
    assert ours > 0.01
    name = other_names().get("gradient_checkpointing", "gradient_checkpointing")
    getattr(checkpointed, f"{name}_enable")()
    for model in (fast.train(), checkpointed):
        set_seed(1)
        model(waveforms, lengths).square().sum().backward()
    torch.testing.assert_close(gradients(checkpointed), gradients(fast))


@pytest.mark.parametrize("probability", [0, 0.001, 0.1, 0.5, 1])
def test_dropout_drops_its_share_and_keeps_the_mean(probability):
    set_seed(0)
    first, second = (dropout(torch.ones(1001, 999), probability) for _ in range(2))
    assert (first == 0).double().mean() == pytest.approx(probability, abs=0.0015)
    assert ((first == 0) & (second == 0)).double().mean() == pytest.approx(probability**2, abs=0.0015)
    assert first.mean() == pytest.approx(float(probability < 1), abs=0.003)


@pytest.mark.usefixtures("library")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_w2v_bert_logits_and_gradients_match_transformers(tmp_path, monkeypatch, dtype, device):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    folder = making.tiny_model(tmp_path, "w2v-bert", apply_spec_augment=True, mask_time_prob=0.1)
    reference = load(folder)
    fast = load(folder, ForwardPath.FAST, device)
    generator = torch.Generator().manual_seed(0)
    lengths = [1, 2, 9, 70, 150]  # within and beyond the 64 and 8 distances that have an embedding
    features = torch.randn(len(lengths), 150, 160, generator=generator)
    time_mask = torch.rand(features.shape[:2], generator=generator) < 0.2
    with torch.autocast(device, dtype, enabled=dtype != torch.float32):
        logits = fast(features.to(device), lengths, time_mask.to(device))
        shortest = fast(features[:1, :1].to(device), [1], time_mask[:1, :1].to(device))
    assert error(shortest[0], logits[0, :1].cpu()) < TOLERANCE[dtype]
    sum(logits[clip, :length].float().square().sum() for clip, length in enumerate(lengths)).backward()
    for clip, length in enumerate(lengths):
        inputs = features[clip, None, :length]
        hidden = reference.base_model(
            inputs, mask_time_indices=time_mask[clip, None, :length]
        ).last_hidden_state
        expected = reference.lm_head(hidden)[0]
        expected.square().sum().backward()
        assert error(logits[clip, :length], expected) < TOLERANCE[dtype], CHANGED
    ours = gradients(fast)
    theirs = gradients(reference)
    assert ours.keys() == theirs.keys(), CHANGED
    for name in theirs:
        if not name.endswith("linear_k.bias"):
            assert error(ours[name], theirs[name]) < GRADIENT_TOLERANCE[dtype], name


@pytest.mark.parametrize("variant", ["wav2vec2", "xls-r"])
def test_the_pass_reads_no_value_back_from_the_device(tmp_path, monkeypatch, variant):
    """Meta tensors have shapes and no values. They take a GPU's branches, and a whole layer is one graph."""
    folder = making.tiny_model(tmp_path, variant, **REAL_GEOMETRY, mask_time_prob=0.1, attention_dropout=0.1)
    model = load(folder, ForwardPath.FAST).to("meta", torch.bfloat16)
    monkeypatch.setattr(encoder, "has_flash_attention", lambda *_: True)
    torch.compiler.reset()
    for layer in model.base_model.encoder.layers:
        layer.compile(backend="aot_eager", dynamic=True, fullgraph=True)
    for number, lengths in enumerate([[16_000, 9_000, 7_000], [40_000, 30_000], [5_000] * 7, [60_000]]):
        waveforms = make_batch(lengths)[0].to("meta")
        time_mask = torch.empty(len(lengths), (max(lengths) - 80) // 320, dtype=torch.bool, device="meta")
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            parts = parts_of(model)
            hidden, frames = encoder.embed(parts, waveforms, lengths, time_mask)
            hidden = encoder.run_layers(parts, hidden, frames, first_layer=0)
        hidden.sum().backward()
        assert hidden.shape[:2] == time_mask.shape


def test_one_padded_call_attends_as_clip_by_clip_does():
    frames = [3, 7, 1]
    valid = torch.arange(7) < torch.tensor(frames)[:, None]
    indices = valid.flatten().nonzero()[:, 0]
    packing = Packing(
        frames=frames, edges=None, longest=7, valid=valid, valid_indices=indices, in_one_kernel=False
    )
    torch.manual_seed(0)
    parts = torch.randn(3, sum(frames), 2, 4, requires_grad=True)  # query, key and value
    padded = _in_one_padded_call(*parts, packing, 0.0, 0.5)
    looped, _ = attend_packed(None, *parts.transpose(1, 2)[:, None], packing, dropout=0.0, scaling=0.5)
    torch.testing.assert_close(padded, looped)
    torch.testing.assert_close(
        *(torch.autograd.grad(output.square().sum(), parts) for output in (padded, looped))
    )
