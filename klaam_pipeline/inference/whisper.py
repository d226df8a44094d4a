"""Running a Whisper checkpoint greedily, in batches, with the language set."""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import (
    AutoModelForSpeechSeq2Seq,
    PreTrainedConfig,
    PreTrainedModel,
)

from klaam_pipeline.audio import SAMPLE_RATE, Samples
from klaam_pipeline.config.options import DecodingOptions
from klaam_pipeline.errors import InputError
from klaam_pipeline.frames import WHISPER_FRAME_SECONDS
from klaam_pipeline.inference.hotwords import read_hotwords
from klaam_pipeline.inference.runner import ModelRunner
from klaam_pipeline.inference.speech import Span
from klaam_pipeline.inference.whisper_search import GreedySearch
from klaam_pipeline.inference.whisper_times import first_frames
from klaam_pipeline.modeling import devices, precision
from klaam_pipeline.modeling.whisper_tokens import ARABIC, WhisperTokens

logger = logging.getLogger(__name__)

_SPACE = "Ġ"  # as byte-level tokens write it
_WINDOWS_IN_BATCH = 8  # the decoder reads all its weights for each token, however small the batch
_MAX_WINDOWS_IN_BATCH = 64


@dataclass(frozen=True, kw_only=True)
class WhisperOutput:
    """What Whisper made of up to 30 s of audio."""

    text: str
    confidence: float  # the geometric mean of its tokens' probabilities
    language_probability: float  # that the speech is in the language that was set
    is_complete: bool  # False if it had not stopped at the most tokens that speech can hold
    word_spans: tuple[Span, ...] = ()  # by its attention, if the checkpoint was trained with timestamps


class WhisperModel(ModelRunner):
    """A multilingual Whisper on its device.

    Attributes:
        window_samples: The most that it hears at once.
        share_for_text: The share of the decoder's length that the hotwords leave.
    """

    def __init__(self, name: str, options: DecodingOptions) -> None:
        super().__init__(name, options)
        lacking = self._load(AutoModelForSpeechSeq2Seq)
        if lacking:
            raise InputError(
                f"{name}: lacks some of Whisper's weights, such as {lacking[0]}; download it again"
            )
        self._tokens = WhisperTokens(name, self.module, options.target_lang)
        self.is_arabic = self._tokens.language == ARABIC
        self._load_extractor()
        self.window_samples = self._fixed_samples
        windows = self._count_windows_in_batch()
        self.batch_seconds = options.batch_seconds or windows * self.window_samples / SAMPLE_RATE
        hotword_tokens = self._encode_hotwords(options.hotwords) if options.hotwords else []
        self._search = GreedySearch(self.module, self._tokens, hotword_tokens)
        self.share_for_text = 1 - len(hotword_tokens) / self._config.max_target_positions
        self._timing_heads = _find_timing_heads(self.module)
        logger.info("Decoding on %s, in %s", devices.describe_device(self._device), self.dtype_name)

    def transcribe_each(self, clips: Iterable[Samples]) -> Iterator[WhisperOutput]:
        """Yield the output for each clip, in order. None may be longer than the window."""
        for batch, features in self._prepared_batches(clips, lambda clip: clip, self._compute_features):
            yield from self._transcribe(batch, features)

    def _compute_features(self, clips: Sequence[Samples]) -> Tensor:
        return self._extractor(list(clips), sampling_rate=SAMPLE_RATE, return_tensors="pt")["input_features"]

    def _count_windows_in_batch(self) -> int:
        if self._device.type != "cuda":
            return _WINDOWS_IN_BATCH
        free_bytes, _ = torch.cuda.mem_get_info(self._device)
        return count_fitting_windows(self._config, self.dtype, free_bytes)

    def _encode_hotwords(self, file: str) -> list[int]:
        """Return the hotwords as tokens of previous text, whose spelling Whisper then follows."""
        separator = "، " if self.is_arabic else ", "
        text = separator.join(dict.fromkeys(read_hotwords(file).values()))
        tokens = self._tokens.encode(f"{text}.")
        most = self._config.max_target_positions // 2 - 1
        if len(tokens) > most:
            raise InputError(
                f"{file}: has {len(tokens):,} tokens, and Whisper's prompt holds {most}; shorten it"
            )
        return [self._tokens.previous_text, *tokens]

    def _to_device(self, model: PreTrainedModel) -> PreTrainedModel:
        return model.to(self._device, self.dtype)  # it runs without autocast

    @torch.inference_mode()
    def _transcribe(self, clips: Sequence[Samples], features: Tensor) -> list[WhisperOutput]:
        with self._explaining_out_of_memory(), precision.without_tf32():
            features = features.to(self._device, self.dtype)
            # On a CPU, one window at a time stays in the cache.
            parts = features.split(1 if self._device.type == "cpu" else len(features))
            encoded = torch.cat([self.module.get_encoder()(part).last_hidden_state for part in parts])
            hypotheses = self._search(encoded, [len(clip) for clip in clips])
            spans = [
                self._time_words(hypothesis.tokens, window, len(clip))
                for hypothesis, window, clip in zip(hypotheses, encoded, clips, strict=True)
            ]
        self._require_finite(np.array([hypothesis.language_probability for hypothesis in hypotheses]))
        return [
            WhisperOutput(
                text=" ".join(self._tokens.decode(hypothesis.tokens).split()),
                confidence=hypothesis.confidence,
                language_probability=hypothesis.language_probability,
                is_complete=hypothesis.is_complete,
                word_spans=word_spans,
            )
            for hypothesis, word_spans in zip(hypotheses, spans, strict=True)
        ]

    def _time_words(self, tokens: list[int], encoded: Tensor, samples: int) -> tuple[Span, ...]:
        """Return the span of each word of a text, or nothing if its attention cannot tell."""
        frames = int(samples / SAMPLE_RATE / WHISPER_FRAME_SECONDS)
        if not (self._timing_heads and 0 < len(tokens) < frames):
            return ()
        seconds = (first_frames(self._attention(tokens, encoded, frames)) * WHISPER_FRAME_SECONDS).tolist()
        pieces = self._tokens.tokenizer.convert_ids_to_tokens(tokens)
        firsts = [index for index, piece in enumerate(pieces) if not index or piece.startswith(_SPACE)]
        spans: list[Span] = []
        for first, end in pairwise([*firsts, len(tokens)]):
            words = self._tokens.decode(tokens[first:end]).split()  # one, unless there is other white space
            spans += pairwise(np.linspace(seconds[first], seconds[end], len(words) + 1).tolist())
        return tuple(spans)

    def _attention(self, tokens: list[int], encoded: Tensor, frames: int) -> NDArray[np.float32]:
        """Return (heads, tokens + 1, frames): where the decoder listens to write each token, and to end."""
        decoder = self.module.get_decoder()
        projected: dict[nn.Module, Tensor] = {}

        def keep(projection: nn.Module, _inputs: object, output: Tensor) -> None:
            projected[projection] = output[0].unflatten(-1, (self._config.decoder_attention_heads, -1))

        attentions = [(decoder.layers[layer].encoder_attn, head) for layer, head in self._timing_heads]
        with ExitStack() as hooks:  # the fused attention kernels do not give their weights
            for attention in dict(attentions):
                hooks.enter_context(attention.q_proj.register_forward_hook(keep))
                hooks.enter_context(attention.k_proj.register_forward_hook(keep))
            token_ids = torch.tensor([self._search.prompt + tokens], device=self._device)
            decoder(input_ids=token_ids, encoder_hidden_states=encoded[None], use_cache=False)
        first = len(self._search.prompt) - 1
        queries = torch.stack([projected[attention.q_proj][first:, head] for attention, head in attentions])
        keys = torch.stack([projected[attention.k_proj][:frames, head] for attention, head in attentions])
        scores = queries.float() @ keys.float().mT / math.sqrt(keys.shape[-1])
        return scores.softmax(-1).cpu().numpy()


def count_fitting_windows(config: PreTrainedConfig, dtype: torch.dtype, free_bytes: int) -> int:
    """Return the windows that fill half the free memory. Dropping a finished one copies the cache."""
    positions = config.max_source_positions + config.max_target_positions
    cached = 2 * config.decoder_layers * positions * config.d_model  # keys and values
    activations = config.max_source_positions * (2 * config.encoder_ffn_dim + 6 * config.d_model)
    windows = free_bytes // 2 // ((cached + activations) * dtype.itemsize)
    return min(max(windows, 1), _MAX_WINDOWS_IN_BATCH)


def _find_timing_heads(model: PreTrainedModel) -> list[tuple[int, int]]:
    """Return the (layer, head) of the cross-attention that follows the speech.

    These are the checkpoint's `alignment_heads`. All heads of the upper layers stand in if it has timestamps
    but no such list, or if it lists heads that it lacks, as a distilled checkpoint may.
    """
    config = model.config
    named = [tuple(pair) for pair in getattr(model.generation_config, "alignment_heads", None) or ()]
    layers = range(config.decoder_layers)
    heads = range(config.decoder_attention_heads)
    if named and set(named) <= set(product(layers, heads)):
        return named
    if named or getattr(model.generation_config, "no_timestamps_token_id", None) is not None:
        return list(product(layers[len(layers) // 2 :], heads))
    return []
