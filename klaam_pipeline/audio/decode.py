"""Decoding any audio file to 16 kHz mono, and encoding clips as FLAC."""

import io
import math
import mmap
import re
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

import numpy as np
import soundfile
import soxr
from numpy.typing import ArrayLike, NDArray

from klaam_pipeline.audio import ffmpeg
from klaam_pipeline.audio.ffmpeg import BLOCK_FRAMES, Block, TrackListener
from klaam_pipeline.errors import CUT_SHORT, AudioError, InputError

SAMPLE_RATE = 16_000  # Hz
MIN_SOURCE_RATE = 1_000  # Hz; a damaged header below it would be upsampled without bound

_FULL_SCALE = 2**15
_PCM_SCALES = {1: 2.0**7, 4: 2.0**31}  # by bytes a sample
_UNKNOWN_FRAMES = 2**62  # libsndfile reports at least this many where a header gives no length
# How libsndfile logs a WAV whose header promises more bytes than the file has.
_SHORT_WAV = re.compile(r"^data\s*: (\d+) \(should be (\d+)\)", re.MULTILINE)
# Programs that write WAV to a pipe cannot know its size, and put one at least this large.
_PLACEHOLDER_BYTES = 0x7FFF0000
_SPHERE_HEADER_BYTES = 1024
_SHORTENED_MU_LAW = re.compile(
    rb"NIST_1A.*sample_coding -s\d+ (mu-law|ulaw|alaw),embedded-shorten", re.DOTALL
)
_FIRST_OGG_PAGE = re.compile(rb"OggS\x00\x02\x00{8}")  # of a stream
_OGG_HEADER_BYTES = 27  # the last of them counts the bytes after it, which add up to the page's size

Samples = NDArray[np.float32]
Pcm = NDArray[np.int16]


def stream(
    file: Path | BinaryIO,
    channel: int | None = None,
    track: str = "",
    on_track: TrackListener | None = None,
    on_rate: Callable[[int], None] | None = None,
) -> Generator[Samples, None, None]:
    """Decode a recording once, in blocks. What precedes any damage is yielded before AudioError.

    Args:
        channel: The channel to keep, from 1. Without it, and in a mono file, all channels are mixed.
        track: The audio track to read, as `choose_track` takes it.
        on_track: Is told which track is read, if there are several.
        on_rate: Is told the file's own sample rate, and each that it changes to.
    """
    return to_mono(decode_channels(file, track, on_track), channel, on_rate)


def to_mono(
    blocks: Generator[Block, None, None], channel: int | None, on_rate: Callable[[int], None] | None = None
) -> Generator[Samples, None, None]:
    """Yield one channel of a recording, or their mix, at 16 kHz."""
    resampler = None
    last_rate = None
    failure = None
    with closing(blocks):
        try:
            for channels, rate in blocks:
                if rate < MIN_SOURCE_RATE:
                    raise AudioError(f"its sample rate is {rate} Hz")
                mono = _mono(channels, channel)
                if rate != last_rate:
                    yield from _flush(resampler)
                    resampler = None if rate == SAMPLE_RATE else soxr.ResampleStream(rate, SAMPLE_RATE, 1)
                    last_rate = rate
                    if on_rate:
                        on_rate(rate)
                yield resampler.resample_chunk(mono) if resampler else mono
        except AudioError as error:
            failure = error
    yield from _flush(resampler)
    if failure:
        raise failure


def _flush(resampler: soxr.ResampleStream | None) -> Iterator[Samples]:
    if resampler:
        yield resampler.resample_chunk(np.empty(0, np.float32), last=True)


def count_seconds(file: Path | BinaryIO, track: str = "", enough: float = math.inf) -> float:
    """Return a recording's length: from its header where that is exact, or else as far as it decodes.

    Decoding stops once it has passed `enough` seconds.
    """
    if not _chained_ogg_edges(file) and (sound := _open_with_libsndfile(file)):
        with sound:
            return sound.frames / sound.samplerate
    samples = 0
    with suppress(AudioError), closing(stream(file, track=track)) as blocks:
        for block in blocks:
            samples += len(block)
            if samples > enough * SAMPLE_RATE:
                break
    return samples / SAMPLE_RATE


def stream_array(array: ArrayLike, rate: int) -> Iterator[Samples]:
    """Yield an array of floats or PCM integers as `stream` does."""
    return to_mono(array_channels(array, rate), None)


def array_channels(array: ArrayLike, rate: int) -> Generator[Block, None, None]:
    """Yield an array as `decode_channels` does. Of two axes, the shorter is the channels."""
    samples = np.asarray(array)
    if samples.ndim not in (1, 2) or samples.dtype.kind not in "fi" or not rate >= MIN_SOURCE_RATE:
        raise InputError(
            f"the array holds {samples.dtype} in shape {samples.shape} at {rate} Hz; give a file, or floats "
            "or signed integers as (samples,) or (channels, samples) with their sampling_rate"
        )
    if not samples.size:
        return
    channels = np.atleast_2d(samples)
    if samples.ndim == 2 and samples.shape[0] > samples.shape[1]:
        channels = samples.T
    # A list of Python integers becomes 64 bits wide, and is 16-bit PCM.
    scale = 1.0 if samples.dtype.kind == "f" else _PCM_SCALES.get(samples.itemsize, _FULL_SCALE)
    for first in range(0, channels.shape[1], BLOCK_FRAMES):
        yield (channels[:, first : first + BLOCK_FRAMES] / scale).astype(np.float32), rate


def to_flac(samples: Samples) -> bytes:
    """Encode samples as 16-bit FLAC."""
    return encode_flac(to_pcm(samples))


def to_pcm(samples: Samples) -> Pcm:
    """Return samples in 16 bits, as clips store them. Audio beyond full scale is turned down, not clipped."""
    peak = max(1.0, float(samples.max()), -float(samples.min()))
    scaled = samples * (_FULL_SCALE / peak)
    return np.rint(scaled, out=scaled).clip(-_FULL_SCALE, _FULL_SCALE - 1, out=scaled).astype(np.int16)


def encode_flac(pcm: Pcm) -> bytes:
    buffer = io.BytesIO()
    soundfile.write(buffer, pcm, SAMPLE_RATE, format="FLAC")
    return buffer.getvalue()


def from_flac(data: bytes, first: int = 0, count: int | None = None) -> Samples:
    """Decode the audio of a prepared clip, or only `count` samples from `first` on, or raise AudioError."""
    try:
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            expected = file.frames - first if count is None else min(count, file.frames - first)
            if first:
                file.seek(first)
            samples = file.read(expected, dtype="float32")
    except (soundfile.SoundFileError, ValueError, MemoryError) as error:  # a damaged header has any length
        raise AudioError(getattr(error, "error_string", "its header is damaged").rstrip(".")) from error
    if len(samples) < expected:
        raise AudioError(CUT_SHORT)
    return samples


def is_clip_flac(data: bytes) -> bool:
    """Tell whether a file has the form that `to_flac` writes: 16-bit FLAC, 16 kHz and mono."""
    if not data.startswith(b"fLaC"):
        return False
    try:
        info = soundfile.info(io.BytesIO(data))
    except soundfile.SoundFileError:
        return False
    # A length that the header leaves open would stop `from_flac`.
    has_length = 0 < info.frames < _UNKNOWN_FRAMES
    return has_length and info.samplerate == SAMPLE_RATE and info.channels == 1 and info.subtype == "PCM_16"


def _mono(channels: Samples, channel: int | None) -> Samples:
    if len(channels) == 1:
        return np.array(channels[0], np.float32)
    if channel is None:
        # A matrix multiplication is several times faster than mean() on interleaved channels.
        return np.full(len(channels), 1 / len(channels), np.float32) @ channels
    if channel > len(channels):
        message = f"it has {len(channels)} channels, and channel {channel} is asked for"
        raise AudioError(message, "check the channel's number")
    return np.ascontiguousarray(channels[channel - 1])


def decode_channels(
    file: Path | BinaryIO, track: str, on_track: TrackListener | None = None
) -> Generator[Block, None, None]:
    """Yield all channels at their own rate: through libsndfile where it can, and otherwise FFmpeg."""
    # Of a chain, libsndfile reads only the first stream, and FFmpeg only those that have its settings.
    if edges := _chained_ogg_edges(file):
        for start, end in pairwise(edges):
            yield from decode_channels(io.BytesIO(_read(file, end - start, start)), track, on_track)
        return
    if sound := _open_with_libsndfile(file):
        with sound:
            yield from _libsndfile_blocks(sound)
        return
    if _SHORTENED_MU_LAW.match(_read(file, _SPHERE_HEADER_BYTES)):
        raise AudioError("it is mu-law SPHERE, compressed with shorten", "convert it with sph2pipe -p -f wav")
    yield from ffmpeg.decode_blocks(file, track, on_track)


def _open_with_libsndfile(file: Path | BinaryIO) -> soundfile.SoundFile | None:
    # libsndfile stops at the length it expects, and for MP3 without a length header that is a guess.
    if _may_be_mp3(file):
        return None
    try:
        sound = soundfile.SoundFile(file)
    except (soundfile.SoundFileError, TypeError, UnicodeError):
        return None
    if sound.format != "MP3" and 0 < sound.frames < _UNKNOWN_FRAMES:
        return sound
    sound.close()
    return None


def _chained_ogg_edges(file: Path | BinaryIO) -> list[int]:
    """Return where each Ogg file of a chain begins, and where the last ends. Any other file has none."""
    if not _FIRST_OGG_PAGE.match(_read(file, _OGG_HEADER_BYTES)):
        return []
    if isinstance(file, Path):
        with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
            edges = _ogg_edges(mapped)
    else:
        edges = _ogg_edges(_read(file, -1))
    return edges if len(edges) > 2 else []


def _ogg_edges(content: bytes | mmap.mmap) -> list[int]:
    edges = []
    page_end = None
    for start in [page.start() for page in _FIRST_OGG_PAGE.finditer(content)]:
        if start != page_end:  # the first pages of one file's tracks follow each other
            edges.append(start)
        sizes_start = start + _OGG_HEADER_BYTES
        sizes = content[sizes_start : sizes_start + sum(content[sizes_start - 1 : sizes_start])]
        page_end = sizes_start + len(sizes) + sum(sizes)
    return [*edges, len(content)]


def _read(file: Path | BinaryIO, count: int, start: int = 0) -> bytes:
    """Return some bytes of a file, and leave it rewound. A file that cannot be opened gives nothing."""
    if isinstance(file, Path):
        with suppress(OSError), file.open("rb") as opened:
            return _read(opened, count, start)
        return b""
    file.seek(start)
    content = file.read(count)
    file.seek(0)
    return content


def _may_be_mp3(file: Path | BinaryIO) -> bool:
    """Tell MP3 by its name or first bytes. libsndfile's MP3 decoder prints warnings if it is asked."""
    if isinstance(file, Path):
        return file.suffix.lower() == ".mp3"
    return _read(file, 3).startswith((b"ID3", b"\xff"))


def _libsndfile_blocks(file: soundfile.SoundFile) -> Iterator[Block]:
    # numpy converts 16-bit PCM to the same floats as libsndfile does, in a third of the time.
    is_pcm = file.subtype == "PCM_16"
    dtype = "int16" if is_pcm else "float32"
    try:
        while len(block := file.read(BLOCK_FRAMES, dtype=dtype, always_2d=True)):
            if is_pcm:
                block = block * np.float32(1 / _FULL_SCALE)
            yield block.T, file.samplerate
    except soundfile.LibsndfileError as error:
        raise AudioError(error.error_string.rstrip(".")) from error
    if _is_truncated_wav(file):
        raise AudioError(CUT_SHORT)


def _is_truncated_wav(file: soundfile.SoundFile) -> bool:
    sizes = _SHORT_WAV.search(file.extra_info)
    if sizes is None:
        return False
    promised_bytes = int(sizes[1])
    present_bytes = int(sizes[2])
    return present_bytes + 1 < promised_bytes < _PLACEHOLDER_BYTES


def change_speed(clip: Samples, speed: float) -> Samples:
    """Change tempo and pitch together, as Kaldi does. The new length is the one that the schedule assumes.

    torchaudio's is as fast for 0.9 and 1.1, but 13 times slower for a speed such as 0.937.
    """
    if speed == 1:
        return clip
    return soxr.resample(clip, SAMPLE_RATE * speed, SAMPLE_RATE)[: int(len(clip) / speed)]
