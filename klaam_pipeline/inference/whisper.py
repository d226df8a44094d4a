"""Running a Whisper checkpoint greedily, in batches, with the language set."""

import logging
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from inspect import signature
from itertools import pairwise, product

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import (
    AutoModelForSpeechSeq2Seq,
    DynamicCache,
    EncoderDecoderCache,
    PreTrainedConfig,
    PreTrainedModel,
)

from klaam_pipeline.audio import SAMPLE_RATE, Samples
from klaam_pipeline.config.options import DecodingOptions
from klaam_pipeline.errors import InputError, suggestion
from klaam_pipeline.inference.hotwords import read_hotwords
from klaam_pipeline.inference.runner import ModelRunner
from klaam_pipeline.inference.speech import Span
from klaam_pipeline.inference.whisper_times import FRAME_SECONDS, first_frames
from klaam_pipeline.modeling import devices, precision, pretrained

logger = logging.getLogger(__name__)

_ARABIC = "ar"
_LANGUAGE_TOKEN = re.compile(r"<\|([a-z]{2,3})\|>")
_COPY_TOKENIZER = "copy in the tokenizer's files of the multilingual Whisper that it was trained from"
_TOKENS_PER_SECOND = 20  # fast speech with diacritics needs about 15
_SPARE_TOKENS = 20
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


@dataclass
class _Sequence:
    max_tokens: int
    tokens: list[int] = field(default_factory=list)
    log_probability: float = 0.0


class WhisperModel(ModelRunner):
    """A multilingual Whisper on its device.

    Attributes:
        window_samples: The most that it hears at once.
        share_for_text: The share of the decoder's length that the hotwords leave.
    """

    def __init__(self, name: str, options: DecodingOptions) -> None:
        super().__init__(name, options)
        lacking = self._load(AutoModelForSpeechSeq2Seq)
        tokenizer = pretrained.load_tokenizer(name)
        if lacking:
            raise InputError(
                f"{name}: lacks some of Whisper's weights, such as {lacking[0]}; download it again"
            )
        if tokenizer is None:
            raise InputError(f"{name}: has no tokenizer; {_COPY_TOKENIZER}")
        self._tokenizer = tokenizer
        # Later releases of transformers renamed it.
        self._cache_keyword = (
            "cache" if "cache" in signature(self.module.forward).parameters else "past_key_values"
        )
        self._load_extractor()
        self.window_samples = self._fixed_samples
        windows = self._count_windows_in_batch()
        self.batch_seconds = options.batch_seconds or windows * self.window_samples / SAMPLE_RATE
        self._set_up_tokens(options.target_lang)
        self._hotword_tokens = self._encode_hotwords(options.hotwords) if options.hotwords else []
        positions = self._config.max_target_positions
        self.share_for_text = 1 - len(self._hotword_tokens) / positions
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
        tokens = self._tokenizer.encode(
            f" {text}.", add_special_tokens=False, split_special_tokens=True, verbose=False
        )
        most = self._config.max_target_positions // 2 - 1
        if len(tokens) > most:
            raise InputError(
                f"{file}: has {len(tokens):,} tokens, and Whisper's prompt holds {most}; shorten it"
            )
        return [self._tokenizer.convert_tokens_to_ids("<|startofprev|>"), *tokens]

    def _to_device(self, model: PreTrainedModel) -> PreTrainedModel:
        return model.to(self._device, self.dtype)  # it runs without autocast

    def _set_up_tokens(self, target_lang: str | None) -> None:
        vocabulary = self._tokenizer.get_vocab()
        matches = filter(None, map(_LANGUAGE_TOKEN.fullmatch, vocabulary))
        languages = {match[1]: vocabulary[match[0]] for match in matches}
        generation = self.module.generation_config
        if not getattr(generation, "is_multilingual", True):
            raise InputError(f"{self.name}: knows only English; give a multilingual Whisper")
        if not languages:
            raise InputError(f"{self.name}: its tokenizer knows no languages; {_COPY_TOKENIZER}")
        language = _ARABIC if target_lang in (None, "ara") else str(target_lang)
        if language not in languages:
            raise InputError(f"{self.name}: has no language {language!r}; {suggestion(language, languages)}")
        self.is_arabic = language == _ARABIC
        self._language_ids = sorted(languages.values())
        self._language_index = self._language_ids.index(languages[language])
        start, *task = (
            vocabulary[f"<|{name}|>"] for name in ("startoftranscript", "transcribe", "notimestamps")
        )
        self._prompt = [start, languages[language], *task]
        self._end_id: int = vocabulary["<|endoftext|>"]
        # Every id above the end of text is a special token or a timestamp.
        suppressed = torch.arange(self.module.config.vocab_size) > self._end_id
        suppressed[list(generation.suppress_tokens or ())] = True
        suppressed_at_start = suppressed.clone()
        suppressed_at_start[list(generation.begin_suppress_tokens or ())] = True
        self._suppressed = suppressed.to(self._device)
        self._suppressed_at_start = suppressed_at_start.to(self._device)

    @torch.inference_mode()
    def _transcribe(self, clips: Sequence[Samples], features: Tensor) -> list[WhisperOutput]:
        room = self.module.config.max_target_positions - len(self._hotword_tokens) - len(self._prompt)
        lengths = [_SPARE_TOKENS + _TOKENS_PER_SECOND * len(clip) // SAMPLE_RATE for clip in clips]
        sequences = [_Sequence(max_tokens=min(length, room)) for length in lengths]
        with self._explaining_out_of_memory(), precision.without_tf32():
            features = features.to(self._device, self.dtype)
            # On a CPU, one window at a time stays in the cache.
            parts = features.split(1 if self._device.type == "cpu" else len(features))
            encoded = torch.cat([self.module.get_encoder()(part).last_hidden_state for part in parts])
            language_probabilities = self._decode(encoded, sequences)
            spans = [
                self._time_words(sequence, window, len(clip))
                for sequence, window, clip in zip(sequences, encoded, clips, strict=True)
            ]
        self._require_finite(np.array(language_probabilities))
        return [
            WhisperOutput(
                text=" ".join(self._text_of(sequence.tokens).split()),
                confidence=math.exp(sequence.log_probability / len(sequence.tokens)),
                language_probability=probability,
                is_complete=sequence.tokens[-1] == self._end_id,
                word_spans=word_spans,
            )
            for sequence, probability, word_spans in zip(
                sequences, language_probabilities, spans, strict=True
            )
        ]

    def _time_words(self, sequence: _Sequence, encoded: Tensor, samples: int) -> tuple[Span, ...]:
        """Return the span of each word of a sequence, or nothing if its attention cannot tell."""
        tokens = [token for token in sequence.tokens if token != self._end_id]
        frames = int(samples / SAMPLE_RATE / FRAME_SECONDS)
        if not (self._timing_heads and 0 < len(tokens) < frames):
            return ()
        seconds = (first_frames(self._attention(tokens, encoded, frames)) * FRAME_SECONDS).tolist()
        pieces = self._tokenizer.convert_ids_to_tokens(tokens)
        firsts = [index for index, piece in enumerate(pieces) if not index or piece.startswith(_SPACE)]
        spans: list[Span] = []
        for first, end in pairwise([*firsts, len(tokens)]):
            words = self._text_of(tokens[first:end]).split()  # one, unless there is other white space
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
            token_ids = torch.tensor([self._prompt + tokens], device=self._device)
            decoder(input_ids=token_ids, encoder_hidden_states=encoded[None], use_cache=False)
        first = len(self._prompt) - 1
        queries = torch.stack([projected[attention.q_proj][first:, head] for attention, head in attentions])
        keys = torch.stack([projected[attention.k_proj][:frames, head] for attention, head in attentions])
        scores = queries.float() @ keys.float().mT / math.sqrt(keys.shape[-1])
        return scores.softmax(-1).cpu().numpy()

    def _text_of(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _decode(self, encoded: Tensor, sequences: list[_Sequence]) -> list[float]:
        """Fill the sequences, and return each one's probability of the language.

        Unlike `generate`, this drops a sequence from the batch once it has ended.
        """
        prompts = torch.tensor([self._hotword_tokens + self._prompt] * len(sequences), device=self._device)
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        step = partial(self.module, use_cache=True, **{self._cache_keyword: cache})
        output = step(encoder_outputs=(encoded,), decoder_input_ids=prompts)
        language_logits = output.logits[:, len(self._hotword_tokens), self._language_ids]
        languages = language_logits.float().softmax(-1)[:, self._language_index]
        suppressed = self._suppressed_at_start
        running = sequences
        while True:
            logits = output.logits[:, -1].float().masked_fill(suppressed, -torch.inf)
            log_probabilities, tokens = logits.log_softmax(-1).max(-1)
            for sequence, token, value in zip(
                running, tokens.tolist(), log_probabilities.tolist(), strict=True
            ):
                sequence.tokens.append(token)
                sequence.log_probability += value
            goes_on = [row.tokens[-1] != self._end_id and len(row.tokens) < row.max_tokens for row in running]
            if not any(goes_on):
                return languages.tolist()
            if not all(goes_on):
                rows = devices.upload(np.flatnonzero(goes_on), self._device)
                running = [sequence for sequence, is_kept in zip(running, goes_on, strict=True) if is_kept]
                cache.batch_select_indices(rows)
                encoded = encoded[rows]
                tokens = tokens[rows]
            suppressed = self._suppressed
            output = step(encoder_outputs=(encoded,), decoder_input_ids=tokens[:, None])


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
