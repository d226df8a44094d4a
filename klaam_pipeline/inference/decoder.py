"""Emissions to words, greedily or with a language model."""

from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from pathlib import Path

import numpy as np

from klaam_pipeline.config.options import DecodingOptions
from klaam_pipeline.errors import InputError
from klaam_pipeline.inference.acoustic_model import AcousticModel
from klaam_pipeline.inference.alphabet import Emissions
from klaam_pipeline.inference.beam_search import BeamSearch
from klaam_pipeline.inference.lm_weights import LMWeights, load_tuned
from klaam_pipeline.segment import Word

_STRETCH_SECONDS = 30.0  # of a recording's emissions that are decoded at once


class Decoder:
    def __init__(self, model: str, options: DecodingOptions) -> None:
        given = {f.name: value for f in fields(LMWeights) if (value := getattr(options, f.name)) is not None}
        if given and options.lm is None:
            raise InputError(f"{next(iter(given))} is given, but no language model; give one with lm")
        self.lm = Path(options.lm) if options.lm else None
        self.model = AcousticModel(model, options)
        self._beam = BeamSearch(self.lm, self.model.alphabet, options.beam_size) if self.lm else None
        self.tuned = load_tuned(model, self.lm) if self.lm and len(given) < len(fields(LMWeights)) else None
        self.weights = replace(self.tuned.weights if self.tuned else LMWeights(), **given)

    def decode(
        self, emissions: Emissions, first_frame: int = 0, weights: LMWeights | None = None
    ) -> list[Word]:
        path = self._beam(emissions, weights or self.weights) if self._beam else emissions.argmax(-1)
        return self.model.alphabet.words(path, emissions, first_frame)

    def decode_greedily(self, emissions: Emissions) -> list[Word]:
        return self.model.alphabet.words(emissions.argmax(-1), emissions)

    def decode_stream(self, pieces: Iterable[Emissions]) -> Iterator[Word]:
        """In stretches that end between words, so that memory does not follow the recording's length."""
        frame_seconds = self.model.alphabet.frame_seconds
        held, first = np.empty((0, self.model.alphabet.size), np.float32), 0
        for piece in pieces:
            held = np.concatenate([held, piece])
            if (seconds := len(held) * frame_seconds) >= _STRETCH_SECONDS:
                cut = round(_late_pause(self.decode_greedily(held), seconds) / frame_seconds)
                yield from self.decode(held[:cut], first)
                held, first = held[cut:], first + cut
        yield from self.decode(held, first)


def _late_pause(words: list[Word], seconds: float) -> float:
    """The middle of the longest pause in the second half. The last word may go on, unless a second passed."""
    pauses = zip(
        [0.0, *(word.end for word in words)], [*(word.start for word in words), seconds - 1], strict=True
    )
    late = [(end - start, (start + end) / 2) for start, end in pauses if end >= max(start, seconds / 2)]
    return max(late)[1] if late else seconds
