"""Decode with FFmpeg what libsndfile cannot, on the timeline that a player shows."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import av
import numpy as np
from av.stream import Disposition
from numpy.typing import NDArray

from klaam_pipeline.errors import CUT_SHORT, AudioError

# ISO 639 codes of Arabic and of its larger dialects, with any region.
ARABIC_LANGUAGE = re.compile(
    r"(ar|ara|arb|arz|ary|arq|ars|aeb|afb|acm|apc|apd|arabic)([-_].*)?", re.IGNORECASE
)
_CHOOSE = "choose one with --audio_track, counting from 1"
BLOCK_FRAMES = 2**16
MAX_HOLE_SECONDS = 6 * 3600

_PLAYLISTS = ("concat", "dash", "hls", "imf", "rtp", "rtsp", "sap", "sdp", "webm_dash_manifest")
_GUESSED_FROM_NOISE = ("amrnb", "amrwb")  # AMR without its header, which FFmpeg finds in any damaged file
_FORMATS = sorted(name for name in av.formats_available if name not in (*_PLAYLISTS, *_GUESSED_FROM_NOISE))
# FFmpeg is handed an open file, and no protocol by which it could open another file or an address.
_OPEN_OPTIONS = {
    "format_whitelist": ",".join(_FORMATS),
    "protocol_whitelist": "none",
}
_TIMESTAMPED_CONTAINERS = ("flv", "matroska", "mov", "mpeg", "ogg")  # in the others, samples are counted
_MPEG_RESTART_SECONDS = 10.0  # players take a longer jump in an MPEG stream for a new clock
_TAG_MARKS = (b"ID3", b"TAG", b"APETAGEX")
_JITTER_SECONDS = 0.05  # timestamps are rounded, and codecs have a delay
_RESTART_SECONDS = 1.0  # a timestamp that goes back further begins another stream, joined to this one
# Tags are often in Windows-1256. PyAV 19 dropped this argument.
_LENIENT_TAGS: dict[str, Any] = (
    {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
)

Block = tuple[NDArray[np.float32], int]  # (channels, frames) and the rate in Hz
TrackListener = Callable[[str], None]  # is told which track is read, where there are several


def track_specifier(number: int | None) -> str:
    """Return the FFmpeg stream specifier of an audio track that is counted from 1, or "" for None."""
    return f"a:{number - 1}" if number else ""


def choose_track(tracks: Sequence[av.AudioStream], specifier: str) -> av.AudioStream:
    """Return the only track, or the one that `specifier` names, or else the one that is tagged Arabic.

    Args:
        specifier: As in FFmpeg's -map: "a:1" is the second audio track, "1" is the second stream of any
            kind, and "m:language:ara" is the track with that tag.
    """
    if not tracks:
        raise AudioError("it has no audio track")
    if len(tracks) == 1:
        return tracks[0]
    if specifier:
        matching = [track for number, track in enumerate(tracks) if specifier in _specifiers(number, track)]
    else:
        matching = [track for track in tracks if ARABIC_LANGUAGE.fullmatch(track.language or "")]
    if len(matching) > 1:
        matching = [track for track in matching if Disposition.default in track.disposition]
    if len(matching) != 1:
        listed = "; ".join(describe_track(tracks, track) for track in tracks)
        wanted = "the one that is asked for" if specifier else "the only Arabic one"
        raise AudioError(f"it has {len(tracks)} audio tracks, and none is {wanted}: {listed}", _CHOOSE)
    return matching[0]


def describe_track(tracks: Sequence[av.AudioStream], track: av.AudioStream) -> str:
    return f"track {tracks.index(track) + 1}, language {track.language or 'unknown'}"


def _specifiers(number: int, track: av.AudioStream) -> tuple[str, ...]:
    return f"a:{number}", str(track.index), f"m:language:{track.language}"


def decode_blocks(file: Path | BinaryIO, track: str, on_track: TrackListener | None) -> Iterator[Block]:
    """Yield a recording in blocks. What precedes any damage is yielded before AudioError."""
    # Codec frames last about 25 ms; joining them keeps numpy and soxr out of the inner loop.
    fifo = av.AudioFifo()
    last_layout = None
    failure = None
    try:
        for frame, silent_seconds in _frames(file, track, on_track):
            layout = frame.rate, frame.layout.name, frame.format.name
            if layout != last_layout:  # as where a jingle is joined to a talk; a FIFO holds one kind of frame
                yield from _drain(fifo)
                fifo = av.AudioFifo()
                last_layout = layout
            if silent_seconds:
                yield from _drain(fifo)
                yield from _silence(silent_seconds, frame.rate, frame.layout.nb_channels)
            frame.pts = None  # or else the FIFO refuses a jump in the timestamps
            fifo.write(frame)
            if fifo.samples >= BLOCK_FRAMES:
                yield from _drain(fifo)
    except AudioError as error:
        failure = error
    except (av.FFmpegError, ValueError, OSError) as error:
        failure = AudioError(getattr(error, "strerror", None) or str(error))
    yield from _drain(fifo)
    if failure:
        raise failure


def has_audio_track(file: Path) -> bool:
    """Tell by a file's content whether it holds audio."""
    try:
        with _open(file) as container:
            return bool(container.streams.audio)
    except (av.FFmpegError, ValueError, OSError):
        return False


@contextmanager
def _open(file: Path | BinaryIO) -> Iterator[av.container.InputContainer]:
    with (
        file.open("rb") if isinstance(file, Path) else nullcontext(file) as opened,
        av.open(opened, "r", container_options=_OPEN_OPTIONS, **_LENIENT_TAGS) as container,
    ):
        yield container


def _frames(
    file: Path | BinaryIO, specifier: str, on_track: TrackListener | None
) -> Iterator[tuple[av.AudioFrame, float]]:
    """Yield each frame of one track, with the seconds of silence that come before it."""
    with _open(file) as container:
        tracks = container.streams.audio
        track = choose_track(tracks, specifier)
        if on_track and len(tracks) > 1:
            on_track(describe_track(tracks, track))
        frames = _decode_track(container, track)
        # The clock starts with the first track of any kind. A negative start is a codec's delay.
        clock_start = max(container.start_time or 0, 0) / av.time_base
        if container.format.name.startswith(_TIMESTAMPED_CONTAINERS):
            is_mpeg = container.format.name.startswith("mpeg")
            yield from _follow_timestamps(frames, clock_start, _MPEG_RESTART_SECONDS if is_mpeg else math.inf)
        else:
            yield from _follow_timestamps(islice(frames, 1), clock_start, math.inf)  # it may start late
            yield from ((frame, 0.0) for frame in frames)


def _decode_track(container: av.container.InputContainer, track: av.AudioStream) -> Iterator[av.AudioFrame]:
    seconds = 0.0
    skipped_audio = False
    for packet in container.demux(track):
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            # Bytes before or after all audio are tags, and so may be those between two joined files.
            skipped_audio |= seconds > 0 and not bytes(packet).startswith(_TAG_MARKS)
            continue
        if skipped_audio and frames:
            raise AudioError("it is damaged")  # what follows would be cut at the wrong times
        for frame in frames:
            seconds += frame.samples / frame.rate
            yield frame
    # An MP3 has a start delay only where it has a length header; otherwise its duration is a guess.
    has_length = container.format.name == "mp3" and track.start_time
    promised_seconds = (container.duration or 0) / av.time_base
    # Where more follows than the header says, as in joined files, FFmpeg guesses from the size instead.
    seconds_by_size = 8 * (container.size or 0) / (track.bit_rate or math.inf)
    if has_length and max(seconds, seconds_by_size) < promised_seconds - 0.25:
        raise AudioError(CUT_SHORT)


def _follow_timestamps(
    frames: Iterable[av.AudioFrame], first_timestamp: float, max_hole_seconds: float
) -> Iterator[tuple[av.AudioFrame, float]]:
    """Fill a late start and holes with silence, and drop the frames that overlap those before."""
    expected = first_timestamp
    for frame in frames:
        timestamp = expected if frame.time is None else frame.time
        lateness = timestamp - expected
        if lateness > max_hole_seconds:
            expected = timestamp
            lateness = 0.0
        if lateness > MAX_HOLE_SECONDS:
            raise AudioError(f"its timestamps jump by over {MAX_HOLE_SECONDS // 3600} hours")
        if -_RESTART_SECONDS <= lateness < -_JITTER_SECONDS:
            continue
        has_jumped = abs(lateness) > _JITTER_SECONDS
        if has_jumped:
            expected = timestamp
        expected += frame.samples / frame.rate
        yield frame, max(lateness, 0.0) if has_jumped else 0.0


def _drain(fifo: av.AudioFifo) -> Iterator[Block]:
    if fifo.samples:
        for frame in av.AudioResampler(format="fltp").resample(fifo.read()):
            yield frame.to_ndarray().astype(np.float32, copy=False), frame.rate


def _silence(seconds: float, rate: int, channels: int) -> Iterator[Block]:
    frames = round(seconds * rate)
    for first in range(0, frames, BLOCK_FRAMES):
        yield np.zeros((channels, min(BLOCK_FRAMES, frames - first)), np.float32), rate
