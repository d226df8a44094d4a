"""Greedy decoding of Whisper's encoded windows, for transcribing and for validation in training."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from inspect import signature

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache, PreTrainedModel

from klaam_pipeline.audio import SAMPLE_RATE
from klaam_pipeline.modeling.devices import upload
from klaam_pipeline.modeling.whisper_tokens import WhisperTokens

_TOKENS_PER_SECOND = 20  # fast speech with diacritics needs about 15
_SPARE_TOKENS = 20


@dataclass(kw_only=True)
class Hypothesis:
    """What Whisper wrote for one window."""

    max_tokens: int
    tokens: list[int] = field(default_factory=list)  # of its text
    is_complete: bool = False  # False if it had not stopped at the most tokens that speech can hold
    log_probability: float = 0.0
    language_probability: float = 0.0  # that the speech is in the language that was set

    @property
    def confidence(self) -> float:
        """The geometric mean of its tokens' probabilities."""
        return math.exp(self.log_probability / (len(self.tokens) + self.is_complete))

    @property
    def goes_on(self) -> bool:
        return not self.is_complete and len(self.tokens) < self.max_tokens


class GreedySearch:
    """Unlike `generate`, this drops a window from the batch once its text has ended.

    Args:
        context: Tokens of previous text, whose spelling Whisper then follows.
    """

    def __init__(self, model: PreTrainedModel, tokens: WhisperTokens, context: Sequence[int] = ()) -> None:
        self._model = model
        self._tokens = tokens
        self._context = list(context)
        self.prompt = [*tokens.start, tokens.no_timestamps]
        generation = model.generation_config
        # Every id above the end of text is a special token or a timestamp.
        self._suppressed = torch.arange(model.config.vocab_size) > tokens.end
        self._suppressed[list(generation.suppress_tokens or ())] = True
        self._suppressed_at_start = self._suppressed.clone()
        self._suppressed_at_start[list(generation.begin_suppress_tokens or ())] = True
        # Later releases of transformers renamed it.
        parameters = signature(model.get_decoder().forward).parameters
        self._cache_keyword = "cache" if "cache" in parameters else "past_key_values"

    def __call__(self, encoded: Tensor, samples: Sequence[int]) -> list[Hypothesis]:
        """Decode (windows, frames, width). `samples` is the length of each window's audio."""
        device = encoded.device
        prompt = self._context + self.prompt
        room = self._model.config.max_target_positions - len(prompt)
        lengths = [_SPARE_TOKENS + _TOKENS_PER_SECOND * count // SAMPLE_RATE for count in samples]
        hypotheses = [Hypothesis(max_tokens=min(length, room)) for length in lengths]
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        step = partial(self._model.get_decoder(), use_cache=True, **{self._cache_keyword: cache})
        head = self._model.get_output_embeddings()

        prompts = torch.tensor([prompt] * len(hypotheses), device=device)
        hidden = step(input_ids=prompts, encoder_hidden_states=encoded).last_hidden_state
        self._judge_language(head(hidden[:, len(self._context)]), hypotheses)
        suppressed = self._suppressed_at_start.to(device)
        suppressed_later = self._suppressed.to(device)
        running = hypotheses
        while True:
            logits = head(hidden[:, -1]).float().masked_fill(suppressed, -torch.inf)
            log_probabilities, best = logits.log_softmax(-1).max(-1)
            for hypothesis, token, value in zip(
                running, best.tolist(), log_probabilities.tolist(), strict=True
            ):
                hypothesis.log_probability += value
                hypothesis.is_complete = token == self._tokens.end
                if not hypothesis.is_complete:
                    hypothesis.tokens.append(token)
            kept = [row for row, hypothesis in enumerate(running) if hypothesis.goes_on]
            if not kept:
                return hypotheses
            if len(kept) < len(running):
                running = [running[row] for row in kept]
                rows = upload(np.array(kept), device)
                cache.batch_select_indices(rows)
                encoded = encoded[rows]
                best = best[rows]
            suppressed = suppressed_later
            hidden = step(input_ids=best[:, None], encoder_hidden_states=encoded).last_hidden_state

    def _judge_language(self, logits: Tensor, hypotheses: list[Hypothesis]) -> None:
        languages = self._tokens.languages
        probabilities = logits[:, list(languages.values())].float().softmax(-1)
        column = list(languages).index(self._tokens.language)
        for hypothesis, probability in zip(hypotheses, probabilities[:, column].tolist(), strict=True):
            hypothesis.language_probability = probability
