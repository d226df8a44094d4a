"""A clip's fingerprint, by which it is found again under another name or in another format.

It has a hash of the samples, keys of the text, and the loudest frequency in two bands of each frame. Those
peaks survive lossy coding and a change of volume, and differ between two readings of one sentence.
"""

import os
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from klaam_pipeline.audio import Pcm, Samples
from klaam_pipeline.audio.archives import ContainerError, map_arrow_file
from klaam_pipeline.storage.fingerprints import checksum_bytes
from klaam_pipeline.storage.records import require_readable_version
from klaam_pipeline.text.normalization import fold, normalize

FORMAT_VERSION = 1
SCHEMA = pa.schema({"samples": pa.uint64(), "text_keys": pa.list_(pa.uint32()), "peaks": pa.binary()})
HOP = 1024  # samples between two stored frames: 64 ms

_DECIMATION = 4  # to 4 kHz, which keeps the harmonics that matter and makes the FFT cheap
_WINDOW = np.hanning(1024).astype(np.float32)  # 256 ms, so that a shift of a few milliseconds changes little
_BANDS = (slice(20, 160), slice(160, 415))  # FFT bins: 78 to 625 Hz, and on to 1,620 Hz
_QUIET = 0.03  # of the clip's highest magnitude; noise decides a quieter peak
_FRAMES_AT_ONCE = 256
_SHORT_TEXT = 8  # words
_PHRASE = 4  # words
_STORED_PHRASES = 6
_VERSION_KEY = b"format_version"

Peaks = NDArray[np.uint8]  # (frames, bands). A bin counts from 1, and 0 stands for a quiet band.


def describe(samples: Samples, pcm: Pcm, text: str) -> dict[str, Any]:
    """Return a clip's row of `SCHEMA`. `pcm` is `samples` as they are stored."""
    return {"samples": hash_pcm(pcm), "text_keys": stored_keys(text), "peaks": loud_peaks(samples).tobytes()}


def hash_pcm(pcm: Pcm) -> int:
    return checksum_bytes(pcm.tobytes())


def loud_peaks(samples: Samples) -> Peaks:
    peaks, is_loud = find_peaks(samples)
    return peaks * is_loud


def unpack(stored: bytes) -> Peaks:
    return np.frombuffer(stored, np.uint8).reshape(-1, len(_BANDS))


def find_peaks(samples: Samples, hop: int = HOP) -> tuple[Peaks, NDArray[np.bool_]]:
    """Return the peaks of a frame every `hop` samples, and which of them are loud."""
    whole = len(samples) - len(samples) % _DECIMATION
    decimated = samples[:whole].reshape(-1, _DECIMATION) @ np.ones(_DECIMATION, np.float32)
    if len(decimated) < len(_WINDOW):
        return np.zeros((0, len(_BANDS)), np.uint8), np.zeros((0, len(_BANDS)), bool)
    frames = sliding_window_view(decimated, len(_WINDOW))[:: hop // _DECIMATION]
    peaks = np.empty((len(frames), len(_BANDS)), np.uint8)
    heights = np.empty(peaks.shape, np.float32)
    highest = 0.0
    for first in range(0, len(frames), _FRAMES_AT_ONCE):
        rows = slice(first, first + _FRAMES_AT_ONCE)
        # The scale does not matter, but with a norm numpy stays in float32, which is three times as fast.
        spectrum = np.abs(np.fft.rfft(frames[rows] * _WINDOW, norm="forward"))
        highest = max(highest, float(spectrum[:, _BANDS[0].start :].max()))
        for band, bins in enumerate(_BANDS):
            loudest = spectrum[:, bins].argmax(axis=1)
            peaks[rows, band] = loudest + 1
            heights[rows, band] = spectrum[np.arange(len(spectrum)), bins.start + loudest]
    return peaks, heights > _QUIET * highest


def stored_keys(text: str) -> list[int]:
    """Return a few keys, one of which is among the `search_keys` of a text that shares much of this one."""
    words = fold(normalize(text)).split()
    ends = [part for count in range(2, min(_PHRASE, len(words))) for part in (words[:count], words[-count:])]
    return sorted({*_keys(_variants(words) + ends), *_keys(_phrases(words))[:_STORED_PHRASES]})


def search_keys(text: str) -> list[int]:
    words = fold(normalize(text)).split()
    return _keys(_variants(words) + _phrases(words))


def write(file: Path, table: pa.Table) -> None:
    table = table.replace_schema_metadata({_VERSION_KEY: str(FORMAT_VERSION)})
    with pa.OSFile(os.fspath(file), "wb") as sink, pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)


def read(file: Path) -> pa.Table | None:
    """Return the table that `write` stored, or None if it is missing or damaged."""
    try:
        table = map_arrow_file(file, validate=True)
        version = int(table.schema.metadata[_VERSION_KEY])
    except (ContainerError, ValueError, KeyError, TypeError):
        return None
    require_readable_version(file, version, FORMAT_VERSION)
    return table.replace_schema_metadata()


def _variants(words: list[str]) -> list[list[str]]:
    """Return a short text itself, and each that lacks one word, if that leaves two."""
    if len(words) > _SHORT_TEXT:
        return []
    shorter = [words[:index] + words[index + 1 :] for index in range(len(words))] if len(words) > 2 else []
    return [words, *shorter] if words else []


def _phrases(words: list[str]) -> list[list[str]]:
    return [words[start : start + _PHRASE] for start in range(len(words) - _PHRASE + 1)]


def _keys(texts: Iterable[list[str]]) -> list[int]:
    return sorted({zlib.crc32(" ".join(words).encode()) for words in texts})
