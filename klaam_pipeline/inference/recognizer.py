"""Audio of any length to timed words."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from klaam_pipeline import audio as sound
from klaam_pipeline.audio import SAMPLE_RATE, AudioError, Samples
from klaam_pipeline.clips.slicing import DEFAULT_MAX_SECONDS, DEFAULT_MIN_SECONDS, Bounds
from klaam_pipeline.config.options import DecodingOptions
from klaam_pipeline.errors import InputError
from klaam_pipeline.inference.alignment.aligner import Aligner, Alignment
from klaam_pipeline.inference.chunking import Stream, stream_each
from klaam_pipeline.inference.decoder import Decoder
from klaam_pipeline.inference.transcript import Transcript

PathLike = str | os.PathLike[str]


class Recognizer:
    """A CTC checkpoint, from a folder or from the Hub, on a GPU where there is one.

    The `options` are the flags of `transcribe`, such as `lm`, `device` and `batch_seconds`.
    """

    def __init__(self, model: PathLike, **options: Any) -> None:
        self._options = DecodingOptions(**options)
        self._decoder = Decoder(os.fspath(model), self._options)

    def transcribe(self, audio: Any, sampling_rate: int = SAMPLE_RATE) -> Transcript:
        """`audio` is a file, or an array at `sampling_rate` with or without an axis of channels."""
        (result,) = self._transcribe_each([audio], sampling_rate)
        if isinstance(result, InputError):
            raise result
        return result

    def transcribe_all(self, paths: Iterable[PathLike]) -> Iterator[tuple[Path, Transcript | InputError]]:
        """Each file, and each audio file below a folder, with its transcript or what is wrong with it."""
        paths = [paths] if isinstance(paths, str | os.PathLike) else paths
        files = [file for path in paths for file in sound.files_in(Path(path))]
        return zip(files, self._transcribe_each(files, SAMPLE_RATE), strict=True)

    def align(
        self,
        audio: Any,
        text: str,
        sampling_rate: int = SAMPLE_RATE,
        *,
        max_seconds: float = DEFAULT_MAX_SECONDS,
    ) -> Alignment:
        """Times for every word of `text`, and utterances of up to `max_seconds` that can be trained on."""
        bounds = Bounds(min(DEFAULT_MIN_SECONDS, max_seconds), max_seconds)
        stream = next(self._streams([audio], sampling_rate))
        try:
            return Aligner(self._decoder.model).align(
                np.concatenate(list(stream)), stream.seconds, text, bounds
            )
        except InputError as error:
            raise _located(audio, error) from None

    def _streams(self, sources: list[Any], sampling_rate: int) -> Iterator[Stream]:
        recordings = (_blocks(source, sampling_rate) for source in sources)
        return stream_each(self._decoder.model, recordings, self._options.window_seconds)

    def _transcribe_each(self, sources: list[Any], sampling_rate: int) -> Iterator[Transcript | InputError]:
        for source, stream in zip(sources, self._streams(sources, sampling_rate), strict=True):
            try:
                words = tuple(self._decoder.decode_stream(stream))
            except AudioError as error:
                yield _located(source, error)
            else:
                yield Transcript(words, stream.seconds)


def _blocks(source: Any, sampling_rate: int) -> Iterator[Samples]:
    if not isinstance(source, str | os.PathLike):
        yield from sound.stream_array(source, sampling_rate)
    elif Path(source).is_dir():
        raise InputError(f"{source}: is a folder; use transcribe_all")
    else:
        yield from sound.stream(Path(source))


def _located(source: Any, error: InputError) -> InputError:
    where = source if isinstance(source, str | os.PathLike) else "the array"
    return InputError(f"{where}: {error}" + "; check that it is whole audio" * isinstance(error, AudioError))
