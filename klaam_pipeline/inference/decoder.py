"""Decoding emissions to words, greedily or by beam search with a language model."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from pathlib import Path

import numpy as np

from klaam_pipeline.audio import AudioError, Samples
from klaam_pipeline.config.options import DecodingOptions
from klaam_pipeline.errors import InputError
from klaam_pipeline.inference.acoustic_model import AcousticModel
from klaam_pipeline.inference.alphabet import Frames
from klaam_pipeline.inference.beam_search import BeamSearch
from klaam_pipeline.inference.chunking import choose_window_seconds, stream_each
from klaam_pipeline.inference.exported_model import ExportedModel
from klaam_pipeline.inference.hotwords import spell_hotwords
from klaam_pipeline.inference.lm_weights import LMWeights, TunedWeights, load_tuned
from klaam_pipeline.inference.model_files import choose_lm, generates_text, has_own_lm
from klaam_pipeline.inference.transcript import Transcript
from klaam_pipeline.inference.whisper_decoder import WhisperDecoder
from klaam_pipeline.lm.profile import require_same_spelling
from klaam_pipeline.pauses import late_cut_seconds
from klaam_pipeline.run_layout import is_export
from klaam_pipeline.segment import Word
from klaam_pipeline.storage.fingerprints import short_digest

logger = logging.getLogger(__name__)

_STRETCH_SECONDS = 30.0  # of a recording's emissions that are decoded at once


class Decoder:
    """An acoustic model, with the language model and the weights that the options ask for.

    Attributes:
        model: The acoustic model.
        lm: The language model's file, which by default is the model's own, or None.
        tuned: The weights stored with the model, if there are any and the options leave one open.
        weights: The weights in use. Each comes from the options, or else `tuned`, or else the defaults.
    """

    def __init__(self, model: str, options: DecodingOptions) -> None:
        requested = {field.name: getattr(options, field.name) for field in fields(LMWeights)}
        overrides = {name: value for name, value in requested.items() if value is not None}
        self.lm = choose_lm(model, options)
        if overrides and self.lm is None:
            raise InputError(f"{next(iter(overrides))} is given, but no language model; give one with lm")

        self.model = load_acoustic_model(model, options)
        self.rules = self.model.rules.for_scoring
        self.window_seconds = choose_window_seconds(self.model, options.window_seconds)
        self.tuned: TunedWeights | None = None
        self._beam_search: BeamSearch | None = None
        hotwords = spell_hotwords(options.hotwords, self.model) if options.hotwords else []
        if self.lm:
            if options.lm and (profile := self.model.recorded.get("normalization")):
                require_same_spelling(self.lm, profile, self.model.alphabet.token_to_id)
            if None in requested.values():
                self.tuned = _tuned_for(model, self.lm)
        if self.lm or hotwords:
            self._beam_search = BeamSearch(self.lm, self.model.alphabet, options.beam_size, hotwords)
        base_weights = self.tuned.weights if self.tuned else LMWeights()
        self.weights = replace(base_weights, **overrides)

    def decode(self, emissions: Frames, first_frame: int = 0, weights: LMWeights | None = None) -> list[Word]:
        """Return the words of `emissions`, by beam search if there is a language model or hotwords."""
        if self._beam_search is None:
            return self.decode_greedily(emissions, first_frame)
        path = self._beam_search(emissions, weights or self.weights)
        return self.model.alphabet.words(path, emissions, first_frame)

    def decode_greedily(self, emissions: Frames, first_frame: int = 0) -> list[Word]:
        """Return the words of `emissions` without the language model."""
        return self.model.alphabet.greedy_words(emissions, first_frame)

    def transcribe_each(
        self, recordings: Iterable[Iterable[Samples]], *, vad: bool
    ) -> Iterator[Transcript | AudioError]:
        """Yield each recording's transcript, or the error that stopped its decoding."""
        greedy = self._beam_search is None
        for stream in stream_each(self.model, recordings, self.window_seconds, vad=vad, greedy=greedy):
            try:
                words = tuple(self.decode_stream(stream))
            except AudioError as error:
                yield error
            else:
                yield Transcript(words=words, seconds=stream.seconds)

    def decode_stream(self, pieces: Iterable[Frames]) -> Iterator[Word]:
        """Yield a recording's words. It is decoded in stretches cut at pauses, which bounds the memory."""
        alphabet = self.model.alphabet
        pending = np.empty((0, alphabet.size), np.float32)
        first_frame = 0
        for piece in pieces:
            pending = np.concatenate([pending, piece]) if len(pending) else piece
            seconds = len(pending) * alphabet.frame_seconds
            if seconds >= _STRETCH_SECONDS:
                cut_seconds = late_cut_seconds(self.decode_greedily(pending), seconds)
                cut = round(cut_seconds / alphabet.frame_seconds)
                yield from self.decode(pending[:cut], first_frame)
                pending = pending[cut:]
                first_frame += cut
        yield from self.decode(pending, first_frame)


AnyDecoder = Decoder | WhisperDecoder


def _tuned_for(model: str, lm: Path) -> TunedWeights | None:
    """Return the stored weights that apply to this language model."""
    tuned = load_tuned(model)
    if tuned and tuned.lm_digest == short_digest(lm):
        return tuned
    if has_own_lm(model):
        # The weights are those of its own language model and another is given, or the reverse.
        if tuned:
            logger.warning("%s: was tuned for another language model than %s; using the defaults", model, lm)
        return None
    if tuned:
        logger.warning("%s: was tuned for another language model than %s; tune it again", model, lm)
    else:
        logger.info("%s: has no tuned weights, so the defaults apply; see klaam-pipeline tune", model)
    return tuned


def load_decoder(model: str, options: DecodingOptions) -> AnyDecoder:
    return WhisperDecoder(model, options) if generates_text(model) else Decoder(model, options)


def load_acoustic_model(name: str, options: DecodingOptions) -> AcousticModel:
    if is_export(name):
        model = ExportedModel(name, options)
        logger.info("Decoding on cpu, in %s, with onnxruntime", model.dtype_name)
        return model
    from klaam_pipeline.inference.ctc_checkpoint import CTCCheckpoint  # it imports torch

    return CTCCheckpoint(name, options)
