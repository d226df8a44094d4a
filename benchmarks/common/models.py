"""Models with random weights, and what one costs to train."""

import math
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from tokenizers import pre_tokenizers
from transformers import (
    AutoModelForCTC,
    PreTrainedConfig,
    SeamlessM4TFeatureExtractor,
    Wav2Vec2BertConfig,
    Wav2Vec2Config,
    Wav2Vec2FeatureExtractor,
    WhisperConfig,
    WhisperFeatureExtractor,
    WhisperForConditionalGeneration,
    WhisperTokenizer,
)

from benchmarks.common.corpora import LETTERS
from klaam_pipeline.modeling.ctc.vocabulary import build_vocabulary, make_tokenizer
from klaam_pipeline.modeling.fast.cpu_layers import linear

_XLS_R: dict[str, Any] = {
    "hidden_size": 1024,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "intermediate_size": 4096,
    "feat_extract_norm": "layer",
    "do_stable_layer_norm": True,
    "conv_bias": True,
    "activation_dropout": 0.0,
    "feat_proj_dropout": 0.1,
    "final_dropout": 0.0,
    "mask_time_prob": 0.075,
}
_TINY = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
SHAPES: dict[str, Callable[..., PreTrainedConfig]] = {
    "xls-r": partial(Wav2Vec2Config, **_XLS_R),
    "tiny": partial(Wav2Vec2Config, **_XLS_R | _TINY, conv_dim=[8] * 7),
    "w2v-bert": Wav2Vec2BertConfig,  # whose defaults are w2v-BERT 2.0's
    "tiny-w2v-bert": partial(Wav2Vec2BertConfig, **_TINY),
}
# Each has a width, attention heads, and layers in its encoder and in its decoder.
WHISPER_SHAPES = {"whisper-small": (768, 12, 12), "tiny-whisper": (16, 1, 1)}
_WHISPER_TEXT_TOKENS = 50_257


def find_model(name: str, scratch: Path) -> str:
    """Return a checkpoint's name. One of SHAPES is first saved, with random weights."""
    if name in WHISPER_SHAPES:
        return _save_whisper(name, scratch / name)
    if name not in SHAPES:
        return name
    vocabulary = build_vocabulary(LETTERS)
    config = SHAPES[name](vocab_size=len(vocabulary))
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):  # a CPU takes long to draw the weights
        AutoModelForCTC.from_config(config).save_pretrained(scratch / name)
    torch.cuda.empty_cache()
    make_tokenizer(vocabulary).save_pretrained(scratch / name)
    extractor = (
        SeamlessM4TFeatureExtractor if config.model_type == "wav2vec2-bert" else Wav2Vec2FeatureExtractor
    )
    extractor(return_attention_mask=True).save_pretrained(scratch / name)
    return str(scratch / name)


def _save_whisper(name: str, folder: Path) -> str:
    """Save a Whisper whose tokens are as many as the real one's, and spell two letters each."""
    width, heads, layers = WHISPER_SHAPES[name]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False)
    letters = [as_bytes.pre_tokenize_str(letter)[0][0] for letter in LETTERS]
    merges = [tuple(letter) for letter in letters] + list(product(["Ġ", *letters], letters))
    tokens = [*sorted(as_bytes.alphabet()), *map("".join, merges)]
    tokens += [f"unused{number}" for number in range(len(tokens), _WHISPER_TEXT_TOKENS)]
    names = ["endoftext", "startoftranscript", "ar", "transcribe", "startofprev", "nospeech", "notimestamps"]
    special = [f"<|{word}|>" for word in names]
    vocabulary = {token: number for number, token in enumerate([*tokens, *special])}
    tokenizer = WhisperTokenizer(vocab=vocabulary, merges=merges)
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.save_pretrained(folder)
    shape: dict[str, Any] = {"d_model": width, "vocab_size": len(vocabulary) + 1501}  # with the timestamps
    for side in ("encoder", "decoder"):
        shape |= {f"{side}_layers": layers, f"{side}_attention_heads": heads, f"{side}_ffn_dim": 4 * width}
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        WhisperForConditionalGeneration(WhisperConfig(**shape)).save_pretrained(folder)
    torch.cuda.empty_cache()
    WhisperFeatureExtractor().save_pretrained(folder)
    return str(folder)


def training_flops(config: PreTrainedConfig, seconds: float) -> float:
    """Count the FLOPs of training on one clip. The frozen feature encoder runs forward only."""
    if config.model_type == "wav2vec2-bert":
        frames = round(seconds * 50)
        # Attention has four square matrices and the convolution three, beside two feed-forward blocks.
        layer = 7 * config.hidden_size + 4 * config.intermediate_size + 2 * frames
        return 2 * 3 * frames * config.hidden_size * config.num_hidden_layers * layer
    frames = round(seconds * 16_000)
    channels = 1
    frozen = 0
    for width, kernel, stride in zip(config.conv_dim, config.conv_kernel, config.conv_stride, strict=True):
        frames = (frames - kernel) // stride + 1
        frozen += frames * kernel * channels * width
        channels = width
    size = config.hidden_size
    layer = 4 * size + 2 * config.intermediate_size + 2 * frames
    positions = config.num_conv_pos_embeddings * size // config.num_conv_pos_embedding_groups
    trained = frames * size * (channels + positions + config.num_hidden_layers * layer)
    return 2 * (frozen + 3 * trained)


def matrix_flops_per_second(dtype: torch.dtype) -> float:
    """Measure the best rate of matrix multiplication, in the precision and library that we train in."""
    on_gpu = torch.cuda.is_available()
    size, repeats = (8192, 50) if on_gpu else (2048, 1)
    left, right = torch.randn(2, size, size, device="cuda" if on_gpu else "cpu", dtype=dtype)
    best = math.inf
    for _ in range(8):
        started = now()
        for _ in range(repeats):
            linear(left, right, None)
        best = min(best, now() - started)
    return 2 * size**3 * repeats / best


def now() -> float:
    """Return the time, once the device has finished its work."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.monotonic()
