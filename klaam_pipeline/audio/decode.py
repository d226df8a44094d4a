"""The one door for audio: any file in, 16 kHz mono out."""

import io
import os
import re
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, BinaryIO

import av
import numpy as np
import soundfile
import soxr
from numpy.typing import ArrayLike, NDArray

from klaam_pipeline.errors import InputError

SAMPLE_RATE = 16_000  # Hz
MIN_SOURCE_RATE = 1_000  # Hz; a damaged header below it would be upsampled without bound
BLOCK_FRAMES = 2**16
SUFFIXES = (
    ".wav",
    ".flac",
    ".mp3",
    ".ogg",
    ".opus",
    ".sph",
    ".m4a",
    ".aac",
    ".mp4",
    ".webm",
    ".mkv",
    ".aiff",
)

_FULL_SCALE = 2**15
_UNKNOWN_FRAMES = 2**62  # libsndfile reports at least this many where a header gives no length
# Playlists are left out: they would make FFmpeg open other files and addresses.
_CONTAINERS = "aac,aiff,flac,matroska,mov,mp3,nistsphere,ogg,w64,wav"
# Tags are often in Windows-1256. PyAV 19 dropped this argument.
_LENIENT_TAGS: dict[str, Any] = (
    {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
)
# How libsndfile logs a WAV whose header promises more bytes than the file has.
_SHORT_WAV = re.compile(r"^data\s*: (\d+) \(should be (\d+)\)", re.MULTILINE)
# Programs that write WAV to a pipe cannot know its size, and put one at least this large.
_PLACEHOLDER_BYTES = 0x7FFF0000
_CUT_SHORT = "it is shorter than its header says"

Samples = NDArray[np.float32]
_Blocks = Generator[tuple[Samples, int], None, None]  # (channels, frames) and the rate in Hz


class AudioError(InputError):
    """A recording that cannot be decoded to its end."""


def stream(file: Path | BinaryIO, channel: int | None = None) -> Generator[Samples, None, None]:
    """Decode a recording once, in blocks. What precedes a fault is yielded before AudioError.

    `channel` counts from 1. Without it, and in a mono file, all channels are mixed.
    """
    resampler = None
    fault = None
    with closing(_decode(file)) as blocks:
        try:
            for channels, rate in blocks:
                if rate < MIN_SOURCE_RATE:
                    raise AudioError(f"its sample rate is {rate} Hz")
                mono = _mono(channels, channel)
                if rate != SAMPLE_RATE:
                    resampler = resampler or soxr.ResampleStream(rate, SAMPLE_RATE, 1)
                    mono = resampler.resample_chunk(mono)
                yield mono
        except AudioError as error:
            fault = error
    if resampler:
        yield resampler.resample_chunk(np.empty(0, np.float32), last=True)
    if fault:
        raise fault


def stream_array(array: ArrayLike, rate: int) -> Iterator[Samples]:
    """As `stream`, for floats or PCM integers. Of two axes, the shorter one holds the channels."""
    samples = np.asarray(array)
    if samples.ndim not in (1, 2) or samples.dtype.kind not in "fi" or not rate >= MIN_SOURCE_RATE:
        raise InputError(
            f"the array holds {samples.dtype} in shape {samples.shape} at {rate} Hz; give a file, or floats "
            "or signed integers as (samples,) or (channels, samples) with their sampling_rate"
        )
    channels = samples[None] if samples.ndim == 1 else samples.T if len(samples) > len(samples.T) else samples
    # A list of Python integers becomes 64 bits wide, and is 16-bit PCM.
    scale = 1.0 if samples.dtype.kind == "f" else 2.0 ** {1: 7, 4: 31}.get(samples.itemsize, 15)
    resampler = soxr.ResampleStream(rate, SAMPLE_RATE, 1)
    for first in range(0, channels.shape[1] if len(channels) else 0, BLOCK_FRAMES):
        mono = _mono((channels[:, first : first + BLOCK_FRAMES] / scale).astype(np.float32), None)
        last = first + BLOCK_FRAMES >= channels.shape[1]
        yield mono if rate == SAMPLE_RATE else resampler.resample_chunk(mono, last=last)


def files_in(path: Path) -> list[Path]:
    """A file itself, or the audio below a folder by name. Hidden files, such as macOS leaves, are none."""
    if not path.is_dir():
        return [path]
    found = (Path(root, name) for root, _, names in os.walk(path) for name in names if name[0] != ".")
    if files := sorted(file for file in found if file.suffix.lower() in SUFFIXES):
        return files
    raise InputError(f"{path}: holds no audio files; give a folder of recordings, such as WAV or MP3")


def to_flac(samples: Samples) -> bytes:
    """16-bit FLAC. Audio beyond full scale is turned down, not clipped."""
    scaled = samples * (_FULL_SCALE / max(1.0, float(np.abs(samples).max())))
    pcm = np.minimum(np.rint(scaled), _FULL_SCALE - 1).astype(np.int16)
    buffer = io.BytesIO()
    soundfile.write(buffer, pcm, SAMPLE_RATE, format="FLAC")
    return buffer.getvalue()


def from_flac(data: bytes) -> Samples:
    return soundfile.read(io.BytesIO(data), dtype="float32")[0]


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
    if channel is None or len(channels) == 1:
        # A matrix product is several times faster than mean() on interleaved channels.
        return np.full(len(channels), 1 / len(channels), np.float32) @ channels
    if channel > len(channels):
        raise AudioError(f"it has {len(channels)} channels, and channel {channel} is asked for")
    return np.ascontiguousarray(channels[channel - 1])


def _decode(file: Path | BinaryIO) -> _Blocks:
    # libsndfile stops at the length it expects, and for MP3 without a length header that is a guess.
    if not _may_be_mp3(file):
        try:
            sound = soundfile.SoundFile(file)
        except (soundfile.SoundFileError, TypeError, UnicodeError):
            pass
        else:
            with sound:
                if sound.format != "MP3" and 0 < sound.frames < _UNKNOWN_FRAMES:
                    yield from _libsndfile_blocks(sound)
                    return
    if not isinstance(file, Path):
        file.seek(0)
    yield from _ffmpeg_blocks(file)


def _may_be_mp3(file: Path | BinaryIO) -> bool:
    """Spares libsndfile a look, since its MP3 decoder prints complaints."""
    if isinstance(file, Path):
        return file.suffix.lower() == ".mp3"
    magic = file.read(3)
    file.seek(0)
    return magic.startswith((b"ID3", b"\xff"))


def _libsndfile_blocks(file: soundfile.SoundFile) -> Iterator[tuple[Samples, int]]:
    # numpy converts 16-bit PCM to the same floats as libsndfile does, in a third of the time.
    is_pcm = file.subtype == "PCM_16"
    try:
        while len(block := file.read(BLOCK_FRAMES, dtype="int16" if is_pcm else "float32", always_2d=True)):
            yield (block * np.float32(1 / _FULL_SCALE) if is_pcm else block).T, file.samplerate
    except soundfile.LibsndfileError as error:
        raise AudioError(error.error_string.rstrip(".")) from error
    if (sizes := _SHORT_WAV.search(file.extra_info)) and int(sizes[2]) + 1 < int(
        sizes[1]
    ) < _PLACEHOLDER_BYTES:
        raise AudioError(_CUT_SHORT)


def _ffmpeg_blocks(file: Path | BinaryIO) -> Iterator[tuple[Samples, int]]:
    # Codec frames last about 25 ms; joining them keeps numpy and soxr out of the inner loop.
    joiner, converter = av.AudioFifo(), av.AudioResampler(format="fltp")
    fault = form = None
    try:
        for frame in _ffmpeg_frames(file):
            own = frame.rate, frame.layout.nb_channels
            if own != (form := form or own):  # the joiner would read channels that are not there
                raise AudioError("its sample rate or number of channels changes")
            frame.pts = None  # else it refuses gaps
            joiner.write(frame)
            if joiner.samples >= BLOCK_FRAMES:
                yield from map(_planes, converter.resample(joiner.read()))
    except (av.FFmpegError, ValueError) as error:
        fault = getattr(error, "strerror", None) or str(error)
    if joiner.samples:
        yield from map(_planes, converter.resample(joiner.read()))
    if fault:
        raise AudioError(fault)


def _ffmpeg_frames(file: Path | BinaryIO) -> Iterator[av.AudioFrame]:
    options = {"format_whitelist": _CONTAINERS}
    source = f"file:{file}" if isinstance(file, Path) else file
    with av.open(source, "r", container_options=options, **_LENIENT_TAGS) as container:
        if not container.streams.audio:
            raise AudioError("it has no audio track")
        track = container.streams.audio[0]
        seconds, after_gap = 0.0, False
        for packet in container.demux(track):
            try:
                frames = packet.decode()
            except av.InvalidDataError:
                after_gap = seconds > 0  # bytes before or after all audio are tags
                continue
            if after_gap and frames:
                raise AudioError("it is damaged")  # what follows would be cut at the wrong times
            for frame in frames:
                seconds += frame.samples / frame.rate
                yield frame
        # An MP3 has a start delay only where it has a length header; otherwise its duration is a guess.
        has_length = container.format.name == "mp3" and track.start_time
        if has_length and seconds < (container.duration or 0) / av.time_base - 0.25:
            raise AudioError(_CUT_SHORT)


def _planes(block: av.AudioFrame) -> tuple[Samples, int]:
    return block.to_ndarray().astype(np.float32, copy=False), block.rate
