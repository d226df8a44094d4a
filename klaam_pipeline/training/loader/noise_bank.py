"""A folder of noises or impulse responses, decoded once so that any stretch can be read at once."""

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

_STORED = np.dtype("<f2")  # it keeps the faint tail of an impulse response, in half the space


class NoiseBank:
    def __init__(self, folder: Path, cache: Path, channel: int | None = None) -> None:
        if not folder.is_dir():
            raise InputError(f"{folder}: is no folder; give one that holds audio files")
        files = audio.files_in(folder)
        listing = [(file.relative_to(folder).as_posix(), file.stat().st_size) for file in files]
        self.fingerprint = _digest(listing)  # the same for a copy of the folder
        version = _digest([listing, channel, [file.stat().st_mtime_ns for file in files]])
        self._file = cache / f"sounds-{version}.f16"
        index = self._file.with_suffix(".json")
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(self._file.with_suffix(".lock")):
            if not (index.exists() and self._file.exists()):
                with atomic_write(self._file) as draft, draft.open("wb") as stored:
                    lengths = [_append(file, channel, stored) for file in files]
                write_json(index, lengths)
        self.lengths = np.array(json.loads(index.read_bytes()))  # samples
        self._starts = self.lengths.cumsum() - self.lengths

    def read(self, number: int, first: int = 0, count: int | None = None) -> audio.Samples:
        left = int(self.lengths[number]) - first
        offset = (int(self._starts[number]) + first) * _STORED.itemsize
        return np.fromfile(self._file, _STORED, min(count or left, left), offset=offset).astype(np.float32)


def _append(file: Path, channel: int | None, stored: BinaryIO) -> int:
    length, audible = 0, False
    try:
        with closing(audio.stream(file, channel)) as blocks:
            for block in blocks:
                if not (np.abs(block) <= np.finfo(_STORED).max).all():
                    raise audio.AudioError("it holds NaN or infinite samples")
                samples = block.astype(_STORED)
                length, audible = length + len(samples), audible or bool(samples.any())
                stored.write(samples.tobytes())
    except audio.AudioError as error:
        raise InputError(f"{file}: cannot be decoded ({error}); mend or remove it") from error
    if not audible:
        raise InputError(f"{file}: is silent; remove it")
    return length


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
