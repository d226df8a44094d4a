"""Every form in which a recording is taken: a file, its bytes, an array, or a dataset row's audio."""

import io
import logging
import os
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import ArrayLike

from klaam_pipeline import terminal
from klaam_pipeline.audio.channels import channels_to_hear
from klaam_pipeline.audio.decode import Samples, array_channels, decode_channels, to_mono
from klaam_pipeline.audio.ffmpeg import Block
from klaam_pipeline.errors import AudioError, InputError

logger = logging.getLogger(__name__)

AudioInput = str | os.PathLike[str] | bytes | BinaryIO | ArrayLike | Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Recording:
    """Audio that has not been decoded yet."""

    name: str  # for messages
    decode: Callable[[], Generator[Block, None, None]]
    file: Path | None = None

    def choose_channels(self, channel: int | None) -> list[int | None]:
        """Return the channels to hear one by one: that which is asked for, both of a call, or the mix."""
        if channel:
            return [channel]
        with closing(self.decode()) as blocks:
            channels = channels_to_hear(blocks)
        if len(channels) > 1:
            logger.info("%s: its channels carry different speech, and are heard one by one", self.name)
        return channels

    def read(self, channel: int | None = None) -> Iterator[Samples]:
        """Yield blocks of 16 kHz mono, or raise AudioError."""
        for block in to_mono(self.decode(), channel):
            if not np.isfinite(block).all():
                raise AudioError("it holds NaN or infinite samples", "export it again")
            yield block

    def explain(self, error: AudioError) -> InputError:
        """Return an error that names this recording and says what to do."""
        if self.file is not None and not os.path.lexists(self.file):
            return InputError(f"{self.name}: file not found; check the path")
        advice = error.advice or "check that it is complete, undamaged audio"
        return InputError(f"{self.name}: {error}; {advice}")


def as_recording(audio: AudioInput, sampling_rate: int | None, track: str = "") -> Recording:
    """Return the recording that `audio` stands for. `sampling_rate` applies only to a bare array."""
    if isinstance(audio, str | os.PathLike):
        return _from_file(audio, track)
    if isinstance(audio, bytes | bytearray):
        return _from_row({"bytes": audio}, track)
    if hasattr(audio, "read") and hasattr(audio, "seekable"):
        return _from_row({"bytes": _read_whole(audio)}, track)
    if isinstance(audio, Mapping):
        return _from_row(audio, track)
    if hasattr(audio, "get_all_samples"):  # the AudioDecoder of datasets' Audio(decode=True)
        decoded = audio.get_all_samples()
        return _from_array(decoded.data, decoded.sample_rate)
    if sampling_rate is None:
        raise _unsupported(f"of type {type(audio).__name__}, with no sampling_rate")
    return _from_array(audio, sampling_rate)


def _from_file(path: str | os.PathLike[str], track: str) -> Recording:
    file = Path(path)
    if file.is_dir():
        raise InputError(f"{path}: is a folder; use transcribe_all")
    name = terminal.one_line(os.fspath(path))
    say_track = cache(partial(logger.info, "%s: reading audio %s", name))  # once, however often it is read
    return Recording(name=name, decode=partial(decode_channels, file, track, say_track), file=file)


def _read_whole(file: Any) -> bytes:
    if isinstance(file, io.TextIOBase) or file.closed or not file.readable():
        raise _unsupported("a file that is not open for reading in binary mode")
    if file.seekable():
        file.seek(0)
    return file.read()


def _from_row(audio: Mapping[str, Any], track: str) -> Recording:
    """Read the value of an `Audio` column. Its path counts only where it holds no samples and no bytes."""
    if audio.get("array") is not None:
        if audio.get("sampling_rate") is None:
            raise _unsupported("a dict with an array but no sampling_rate")
        return _from_array(audio["array"], audio["sampling_rate"])
    content = audio.get("bytes")
    path = audio.get("path")
    if isinstance(content, bytes | bytearray):
        name = str(path or "the audio bytes")
        return Recording(name=name, decode=lambda: decode_channels(io.BytesIO(content), track))
    if content is None and isinstance(path, str | os.PathLike):
        return _from_file(path, track)
    entries = ", ".join(f"{key!r}: {type(value).__name__}" for key, value in audio.items())
    raise _unsupported(f"a dict of {{{entries}}}")


def _from_array(array: Any, sampling_rate: Any) -> Recording:
    type_name = type(array).__name__
    try:
        samples = np.asarray(array)
    except (TypeError, ValueError, RuntimeError) as error:  # a ragged list, or a tensor on a GPU
        raise _unsupported(f"of type {type_name}, and NumPy cannot read it ({error})") from error
    if samples.ndim == 0 or not np.issubdtype(samples.dtype, np.number):
        raise _unsupported(f"of type {type_name}, and holds no samples")
    try:
        rate = round(float(sampling_rate))  # a dataset in torch format holds it as a tensor
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"sampling_rate is {sampling_rate!r}; give a number of Hz, such as 16000") from None
    return Recording(name="the array", decode=partial(array_channels, samples, rate))


def _unsupported(found: str) -> InputError:
    return InputError(
        f"audio is {found}; give a file's path or bytes, an array of samples, "
        '{"array": ..., "sampling_rate": ...} or {"bytes": ..., "path": ...}'
    )
