"""The forms in which `Recognizer` takes a recording: a file, an array, or a dataset row's audio."""

import io
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from klaam_pipeline.audio import AudioError, Samples, stream, stream_array
from klaam_pipeline.errors import InputError

PathLike = str | os.PathLike[str]
AudioInput = PathLike | ArrayLike | Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Recording:
    """Audio that has not been decoded yet."""

    name: str  # for messages
    read: Callable[[], Iterable[Samples]]  # yields blocks of 16 kHz mono
    file: Path | None = None

    def explain(self, error: AudioError) -> InputError:
        """Return an error that names this recording and says what to do."""
        if self.file is not None and not os.path.lexists(self.file):
            return InputError(f"{self.name}: file not found; check the path")
        return InputError(f"{self.name}: {error}; check that it is complete, undamaged audio")


def as_recording(audio: AudioInput, sampling_rate: int) -> Recording:
    """Return the recording that `audio` stands for. `sampling_rate` applies only to a bare array."""
    if isinstance(audio, str | os.PathLike):
        return _from_file(audio)
    if isinstance(audio, Mapping):
        return _from_row(audio)
    return _from_array(audio, sampling_rate)


def _from_file(path: PathLike) -> Recording:
    file = Path(path)
    if file.is_dir():
        raise InputError(f"{path}: is a folder; use transcribe_all")
    return Recording(name=os.fspath(path), read=partial(stream, file), file=file)


def _from_row(audio: Mapping[str, Any]) -> Recording:
    """Read the value of an `Audio` column. Its path counts only where it holds no samples and no bytes."""
    if audio.get("array") is not None:
        if audio.get("sampling_rate") is None:
            raise _unsupported("a dict with an array but no sampling_rate")
        return _from_array(audio["array"], audio["sampling_rate"])
    content = audio.get("bytes")
    path = audio.get("path")
    if isinstance(content, bytes | bytearray):
        return Recording(name=str(path or "the audio bytes"), read=lambda: stream(io.BytesIO(content)))
    if content is None and isinstance(path, str | os.PathLike):
        return _from_file(path)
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
    return Recording(name="the array", read=partial(stream_array, samples, rate))


def _unsupported(found: str) -> InputError:
    return InputError(
        f"audio is {found}; give a file's path, an array of samples, "
        '{"array": ..., "sampling_rate": ...} or {"bytes": ..., "path": ...}'
    )
