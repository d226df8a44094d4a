"""Collating Whisper's windows, with the tokens that its decoder reads and those that it is to write."""

from collections.abc import Sequence

import torch
from torch.nn.utils.rnn import pad_sequence

from klaam_pipeline.audio import Samples
from klaam_pipeline.data.readers import Captions, Cue, Target
from klaam_pipeline.frames import WHISPER_FRAME_SECONDS, DecoderWindow
from klaam_pipeline.inference.whisper_decoder import cut_into_windows
from klaam_pipeline.modeling.ctc.collator import IGNORED_LABEL
from klaam_pipeline.modeling.features import Featurizer
from klaam_pipeline.modeling.whisper_tokens import WhisperTokens
from klaam_pipeline.training.loader.collator import Batch, Collator


class WindowCollator(Collator):
    """Collation of packed windows, and of dev clips.

    A dev clip is cut as `evaluate` cuts it, into any number of windows. Its text cannot be divided among
    several, so only a clip that makes one window has labels.
    """

    def __init__(self, featurizer: Featurizer, tokens: WhisperTokens, window: DecoderWindow) -> None:
        super().__init__(featurizer)
        self._tokens = tokens
        self._window = window

    def __call__(self, examples: Sequence[tuple[Samples, Target]]) -> Batch:
        windows: list[tuple[Samples, Target]] = []
        owners = []
        for row, (samples, target) in enumerate(examples):
            is_packed = isinstance(target, Captions)
            parts = [samples] if is_packed else cut_into_windows(samples, self._window.samples)
            windows += [(part, target if len(parts) == 1 else "") for part in parts]
            owners += [row] * len(parts)
        batch = super().__call__(windows or [(examples[0][0][: self._window.samples], "")])
        return batch | {"owners": owners, "window_samples": [len(samples) for samples, _ in windows]}

    def encode(self, samples: Sequence[int], targets: Sequence[Target]) -> Batch:
        inputs, labels = zip(*map(self._encode_target, targets), strict=True)
        return {
            "tokens": pad_sequence(list(map(torch.tensor, inputs)), True, self._tokens.end),
            "labels": pad_sequence(list(map(torch.tensor, labels)), True, IGNORED_LABEL),
            "token_counts": [len(row) - row.count(IGNORED_LABEL) for row in labels],
            "unalignable": [False] * len(targets),
        }

    def costliest_target(self, characters: int, frames: int) -> Target:
        words = ["a"] * (self._window.text_tokens // self._tokens.count("a"))  # a prompt may fill the decoder
        return Captions(cues=(Cue(" ".join(words), 0, 0),), has_times=False)

    def _encode_target(self, target: Target) -> tuple[list[int], list[int]]:
        """Return what the decoder reads, and at each position the token that it is to write next."""
        if isinstance(target, Captions):
            return self._encode_captions(target)
        if target and self._tokens.count(target) <= self._window.text_tokens:
            return self._encode_captions(Captions(cues=(Cue(target, 0, 0),), has_times=False))
        return self._tokens.start[:1], [IGNORED_LABEL]

    def _encode_captions(self, captions: Captions) -> tuple[list[int], list[int]]:
        tokens = self._tokens
        if captions.has_times and tokens.first_timestamp:
            start = tokens.start
            text = self._timed_text(captions.cues, tokens.first_timestamp)
        else:
            start = [*tokens.start, tokens.no_timestamps]
            text = [token for cue in captions.cues for token in tokens.encode(cue.text)]
        prompt = self._prompt(captions.prompt, room=self._window.positions - len(start) - len(text))
        # Decoding forces the task and the choice of timestamps, so of the start only the language is learnt.
        language = start[1] if captions.cues else tokens.no_speech or IGNORED_LABEL
        forced = [IGNORED_LABEL] * (len(start) - 2)
        labels = [*[IGNORED_LABEL] * len(prompt), language, *forced, *text, tokens.end]
        return [*prompt, *start, *text], labels

    def _timed_text(self, cues: Sequence[Cue], first_timestamp: int) -> list[int]:
        def timestamp(seconds: float) -> int:
            return first_timestamp + round(min(seconds, self._window.seconds) / WHISPER_FRAME_SECONDS)

        text = []
        for cue in cues:
            text += [timestamp(cue.start), *self._tokens.encode(cue.text), timestamp(cue.end)]
        return text or [first_timestamp]  # decoders insist on a first timestamp, even in silence

    def _prompt(self, previous_text: str, room: int) -> list[int]:
        """Return the end of the previous text: as much as fits, and at most half the decoder's length."""
        length = min(room, self._window.positions // 2) - 1
        if not previous_text or length < 1:
            return []
        return [self._tokens.previous_text, *self._tokens.encode(previous_text)[-length:]]
