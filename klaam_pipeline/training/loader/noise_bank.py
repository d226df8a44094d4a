"""A folder of noises or impulse responses, decoded once so that any stretch is quick to read."""

import hashlib
import json
from contextlib import closing
from pathlib import Path
from typing import BinaryIO

import numpy as np
from filelock import FileLock

from klaam_pipeline import audio
from klaam_pipeline.errors import InputError
from klaam_pipeline.files import atomic_write, write_json

_STORED_DTYPE = np.dtype("<f2")  # it keeps the faint tail of an impulse response, in half the space


class NoiseBank:
    """The recordings of a folder, laid end to end in one cached file of raw samples."""

    def __init__(self, folder: Path, cache: Path, channel: int | None = None) -> None:
        if not folder.is_dir():
            raise InputError(f"{folder}: folder not found; give a folder that holds audio files")
        files = audio.files_in(folder)
        listing = [(file.relative_to(folder).as_posix(), file.stat().st_size) for file in files]
        self.fingerprint = _digest(listing)  # the same for a copy of the folder
        modified_times = [file.stat().st_mtime_ns for file in files]
        cache_key = _digest([listing, channel, modified_times])
        self._file = cache / f"sounds-{cache_key}.f16"
        lengths_file = self._file.with_suffix(".json")
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(self._file.with_suffix(".lock")):
            if not (lengths_file.exists() and self._file.exists()):
                with atomic_write(self._file) as temporary, temporary.open("wb") as output:
                    lengths = [_append_recording(file, channel, output) for file in files]
                write_json(lengths_file, lengths)
        self.lengths = np.array(json.loads(lengths_file.read_bytes()))  # samples
        self._starts = self.lengths.cumsum() - self.lengths

    def read(self, index: int, start: int = 0, max_samples: int | None = None) -> audio.Samples:
        """Return one recording's samples from `start` on."""
        remaining = int(self.lengths[index]) - start
        count = min(max_samples or remaining, remaining)
        offset = (int(self._starts[index]) + start) * _STORED_DTYPE.itemsize
        return np.fromfile(self._file, _STORED_DTYPE, count, offset=offset).astype(np.float32)


def _append_recording(file: Path, channel: int | None, output: BinaryIO) -> int:
    """Decode `file` into `output`, and return its number of samples."""
    length = 0
    is_audible = False
    try:
        with closing(audio.stream(file, channel)) as blocks:
            for block in blocks:
                if not (np.abs(block) <= np.finfo(_STORED_DTYPE).max).all():
                    raise audio.AudioError("it holds NaN or infinite samples")
                samples = block.astype(_STORED_DTYPE)
                length += len(samples)
                is_audible = is_audible or bool(samples.any())
                output.write(samples.tobytes())
    except audio.AudioError as error:
        raise InputError(f"{file}: cannot be decoded ({error}); repair or remove it") from error
    if not is_audible:
        raise InputError(f"{file}: is silent; remove it")
    return length


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
