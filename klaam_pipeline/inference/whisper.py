"""Running a Whisper checkpoint greedily, in batches, with the language set."""

import logging
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from inspect import signature

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForSpeechSeq2Seq, DynamicCache, EncoderDecoderCache, PreTrainedModel

from klaam_pipeline.audio import SAMPLE_RATE, Samples
from klaam_pipeline.config.options import DecodingOptions
from klaam_pipeline.errors import InputError, suggestion
from klaam_pipeline.inference.runner import ModelRunner
from klaam_pipeline.modeling import devices, precision, pretrained

logger = logging.getLogger(__name__)

_ARABIC = "ar"
_LANGUAGE_TOKEN = re.compile(r"<\|([a-z]{2,3})\|>")
_COPY_TOKENIZER = "copy in the tokenizer's files of the multilingual Whisper that it was trained from"
_TOKENS_PER_SECOND = 20  # fast speech with diacritics needs about 15
_SPARE_TOKENS = 20
_WINDOWS_IN_BATCH = {"cpu": 8}  # the decoder reads all its weights for each token, however small the batch
_WINDOWS_IN_GPU_BATCH = 32


@dataclass(frozen=True, kw_only=True)
class WhisperOutput:
    """What Whisper made of up to 30 s of audio."""

    text: str
    confidence: float  # the geometric mean of its tokens' probabilities
    language_probability: float  # that the speech is in the language that was set
    is_complete: bool  # False if it had not stopped at the most tokens that speech can hold


@dataclass
class _Sequence:
    max_tokens: int
    tokens: list[int] = field(default_factory=list)
    log_probability: float = 0.0


class WhisperModel(ModelRunner):
    """A multilingual Whisper on its device.

    Attributes:
        window_samples: The most that it hears at once.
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
        windows = _WINDOWS_IN_BATCH.get(self._device.type, _WINDOWS_IN_GPU_BATCH)
        self.batch_seconds = options.batch_seconds or windows * self.window_samples / SAMPLE_RATE
        self._set_up_tokens(options.target_lang)
        logger.info("Decoding on %s, in %s", devices.describe_device(self._device), self.dtype_name)

    def transcribe_each(self, clips: Iterable[Samples]) -> Iterator[WhisperOutput]:
        """Yield the output for each clip, in order. None may be longer than the window."""
        for _, batch in self._batches(clips, lambda clip: clip):
            yield from self._transcribe(batch)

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
    def _transcribe(self, clips: Sequence[Samples]) -> list[WhisperOutput]:
        features = self._extractor(list(clips), sampling_rate=SAMPLE_RATE, return_tensors="pt")[
            "input_features"
        ]
        room = self.module.config.max_target_positions - len(self._prompt)
        lengths = [_SPARE_TOKENS + _TOKENS_PER_SECOND * len(clip) // SAMPLE_RATE for clip in clips]
        sequences = [_Sequence(max_tokens=min(length, room)) for length in lengths]
        with self._explaining_out_of_memory(), precision.without_tf32():
            features = features.to(self._device, self.dtype)
            # On a CPU, one window at a time stays in the cache.
            parts = features.split(1 if self._device.type == "cpu" else len(features))
            encoded = torch.cat([self.module.get_encoder()(part).last_hidden_state for part in parts])
            language_probabilities = self._decode(encoded, sequences)
        return [
            WhisperOutput(
                text=" ".join(self._text_of(sequence.tokens).split()),
                confidence=math.exp(sequence.log_probability / len(sequence.tokens)),
                language_probability=probability,
                is_complete=sequence.tokens[-1] == self._end_id,
            )
            for sequence, probability in zip(sequences, language_probabilities, strict=True)
        ]

    def _text_of(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _decode(self, encoded: Tensor, sequences: list[_Sequence]) -> list[float]:
        """Fill the sequences, and return each one's probability of the language.

        Unlike `generate`, this drops a sequence from the batch once it has ended.
        """
        prompts = torch.tensor([self._prompt] * len(sequences), device=self._device)
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        step = partial(self.module, use_cache=True, **{self._cache_keyword: cache})
        output = step(encoder_outputs=(encoded,), decoder_input_ids=prompts)
        languages = output.logits[:, 0, self._language_ids].float().softmax(-1)[:, self._language_index]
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
