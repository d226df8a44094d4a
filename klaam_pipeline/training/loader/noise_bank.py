"""A folder of noises or impulse responses, decoded once so that any stretch is quick to read."""

from contextlib import closing
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from klaam_pipeline import audio
from klaam_pipeline.errors import InputError
from klaam_pipeline.storage.cache import InUse, compute_once
from klaam_pipeline.storage.fingerprints import digest_bytes, file_state

_STORED_DTYPE = np.dtype("<f2")  # it keeps the faint tail of an impulse response, in half the space
_LENGTH_DTYPE = np.dtype("<i8")


class NoiseBank:
    """The recordings of a folder, laid end to end in one cached file of raw samples."""

    def __init__(self, folder: Path, cache: Path, channel: int | None = None) -> None:
        if not folder.is_dir():
            raise InputError(f"{folder}: folder not found; give a folder that holds audio files")
        files = audio.files_in(folder)
        listing = [(file.relative_to(folder).as_posix(), file.stat().st_size) for file in files]
        self.fingerprint = _digest(listing)  # the same for a copy of the folder
        entry = cache / f"sounds-{_digest([listing, channel, list(map(file_state, files))])}"
        self._in_use = InUse(entry)
        self._file = entry / "samples.f16"
        compute_once(self._file, partial(_write_bank, files, channel))
        lengths_start = self._file.stat().st_size - len(files) * _LENGTH_DTYPE.itemsize
        self.lengths = np.fromfile(self._file, _LENGTH_DTYPE, offset=lengths_start)  # samples
        self._starts = self.lengths.cumsum() - self.lengths

    def read(self, index: int, start: int = 0, max_samples: int | None = None) -> audio.Samples:
        """Return one recording's samples from `start` on."""
        remaining = int(self.lengths[index]) - start
        count = min(max_samples or remaining, remaining)
        offset = (int(self._starts[index]) + start) * _STORED_DTYPE.itemsize
        return np.fromfile(self._file, _STORED_DTYPE, count, offset=offset).astype(np.float32)


def _write_bank(files: list[Path], channel: int | None, bank: Path) -> None:
    """Write the samples of all the files, and then the length of each."""
    with bank.open("wb") as output:
        lengths = [_append_recording(file, channel, output) for file in files]
        output.write(np.array(lengths, _LENGTH_DTYPE).tobytes())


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
    return digest_bytes(ascii(value).encode())[:16]
