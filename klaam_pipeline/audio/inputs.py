"""Every form in which a recording is taken: a file, an array, or a dataset row's audio."""

import io
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from klaam_pipeline import terminal
from klaam_pipeline.audio.decode import Samples, stream, stream_array
from klaam_pipeline.errors import AudioError, InputError

logger = logging.getLogger(__name__)

AudioInput = str | os.PathLike[str] | ArrayLike | Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Recording:
    """Audio that has not been decoded yet."""

    name: str  # for messages
    decode: Callable[[], Iterable[Samples]]
    file: Path | None = None

    def read(self) -> Iterator[Samples]:
        """Yield blocks of 16 kHz mono, or raise AudioError."""
        for block in self.decode():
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
    say_track = partial(logger.info, "%s: reading audio %s", name)
    return Recording(name=name, decode=partial(stream, file, track=track, on_track=say_track), file=file)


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
        return Recording(name=name, decode=lambda: stream(io.BytesIO(content), track=track))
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
    return Recording(name="the array", decode=partial(stream_array, samples, rate))


def _unsupported(found: str) -> InputError:
    return InputError(
        f"audio is {found}; give a file's path, an array of samples, "
        '{"array": ..., "sampling_rate": ...} or {"bytes": ..., "path": ...}'
    )
