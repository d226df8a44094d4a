"""Decoding any audio file to 16 kHz mono, and encoding clips as FLAC."""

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
_PCM_SCALES = {1: 2.0**7, 4: 2.0**31}  # by bytes a sample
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
    """Decode a recording once, in blocks. What precedes any damage is yielded before AudioError.

    `channel` counts from 1. Without it, and in a mono file, all channels are mixed.
    """
    resampler = None
    failure = None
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
            failure = error
    if resampler:
        yield resampler.resample_chunk(np.empty(0, np.float32), last=True)
    if failure:
        raise failure


def stream_array(array: ArrayLike, rate: int) -> Iterator[Samples]:
    """Yield an array of floats or PCM integers as `stream` does. Of two axes, the shorter is the channels."""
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
    resampler = soxr.ResampleStream(rate, SAMPLE_RATE, 1)
    frames = channels.shape[1]
    for first in range(0, frames, BLOCK_FRAMES):
        block = channels[:, first : first + BLOCK_FRAMES] / scale
        mono = _mono(block.astype(np.float32), None)
        is_last = first + BLOCK_FRAMES >= frames
        yield mono if rate == SAMPLE_RATE else resampler.resample_chunk(mono, last=is_last)


def files_in(path: Path) -> list[Path]:
    """Return a file itself, or the audio files below a folder, sorted and without hidden files."""
    if not path.is_dir():
        return [path]
    files = []
    for folder, _, names in os.walk(path):
        visible = (Path(folder, name) for name in names if not name.startswith("."))
        files += [file for file in visible if file.suffix.lower() in SUFFIXES]
    if not files:
        raise InputError(f"{path}: holds no audio files; give a folder of recordings, such as WAV or MP3")
    return sorted(files)


def to_flac(samples: Samples) -> bytes:
    """Encode samples as 16-bit FLAC. Audio beyond full scale is turned down, not clipped."""
    peak = max(1.0, float(np.abs(samples).max()))
    scaled = samples * (_FULL_SCALE / peak)
    pcm = np.minimum(np.rint(scaled), _FULL_SCALE - 1).astype(np.int16)
    buffer = io.BytesIO()
    soundfile.write(buffer, pcm, SAMPLE_RATE, format="FLAC")
    return buffer.getvalue()


def from_flac(data: bytes) -> Samples:
    """Decode the audio of a prepared clip."""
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
        # A matrix multiplication is several times faster than mean() on interleaved channels.
        return np.full(len(channels), 1 / len(channels), np.float32) @ channels
    if channel > len(channels):
        raise AudioError(f"it has {len(channels)} channels, and channel {channel} is asked for")
    return np.ascontiguousarray(channels[channel - 1])


def _decode(file: Path | BinaryIO) -> _Blocks:
    """Decode with libsndfile where it can, and otherwise with FFmpeg."""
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
    """Tell MP3 by its name or first bytes. libsndfile's MP3 decoder prints warnings if it is asked."""
    if isinstance(file, Path):
        return file.suffix.lower() == ".mp3"
    magic = file.read(3)
    file.seek(0)
    return magic.startswith((b"ID3", b"\xff"))


def _libsndfile_blocks(file: soundfile.SoundFile) -> Iterator[tuple[Samples, int]]:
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
        raise AudioError(_CUT_SHORT)


def _is_truncated_wav(file: soundfile.SoundFile) -> bool:
    sizes = _SHORT_WAV.search(file.extra_info)
    if sizes is None:
        return False
    promised_bytes = int(sizes[1])
    present_bytes = int(sizes[2])
    return present_bytes + 1 < promised_bytes < _PLACEHOLDER_BYTES


def _ffmpeg_blocks(file: Path | BinaryIO) -> Iterator[tuple[Samples, int]]:
    # Codec frames last about 25 ms; joining them keeps numpy and soxr out of the inner loop.
    fifo = av.AudioFifo()
    converter = av.AudioResampler(format="fltp")
    first_layout = None
    failure = None
    try:
        for frame in _ffmpeg_frames(file):
            layout = frame.rate, frame.layout.nb_channels
            if first_layout is None:
                first_layout = layout
            if layout != first_layout:  # the FIFO would read channels that are not there
                raise AudioError("its sample rate or number of channels changes")
            frame.pts = None  # or else the FIFO refuses a jump in the timestamps
            fifo.write(frame)
            if fifo.samples >= BLOCK_FRAMES:
                yield from map(_to_block, converter.resample(fifo.read()))
    except (av.FFmpegError, ValueError) as error:
        failure = getattr(error, "strerror", None) or str(error)
    if fifo.samples:
        yield from map(_to_block, converter.resample(fifo.read()))
    if failure:
        raise AudioError(failure)


def _ffmpeg_frames(file: Path | BinaryIO) -> Iterator[av.AudioFrame]:
    options = {"format_whitelist": _CONTAINERS}
    source = f"file:{file}" if isinstance(file, Path) else file
    with av.open(source, "r", container_options=options, **_LENIENT_TAGS) as container:
        if not container.streams.audio:
            raise AudioError("it has no audio track")
        track = container.streams.audio[0]
        seconds = 0.0
        skipped_audio = False
        for packet in container.demux(track):
            try:
                frames = packet.decode()
            except av.InvalidDataError:
                skipped_audio = seconds > 0  # bytes before or after all audio are tags
                continue
            if skipped_audio and frames:
                raise AudioError("it is damaged")  # what follows would be cut at the wrong times
            for frame in frames:
                seconds += frame.samples / frame.rate
                yield frame
        # An MP3 has a start delay only where it has a length header; otherwise its duration is a guess.
        has_length = container.format.name == "mp3" and track.start_time
        promised_seconds = (container.duration or 0) / av.time_base
        if has_length and seconds < promised_seconds - 0.25:
            raise AudioError(_CUT_SHORT)


def _to_block(frame: av.AudioFrame) -> tuple[Samples, int]:
    return frame.to_ndarray().astype(np.float32, copy=False), frame.rate
