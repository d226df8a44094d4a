"""Reading audio, from plain files and from inside archives."""

from klaam_pipeline.audio.decode import (
    SAMPLE_RATE,
    Pcm,
    Samples,
    change_speed,
    count_seconds,
    encode_flac,
    from_flac,
    is_clip_flac,
    stream,
    stream_array,
    to_flac,
    to_pcm,
)
from klaam_pipeline.audio.folders import SUFFIXES, files_in, holds_audio
from klaam_pipeline.errors import AudioError

__all__ = [
    "SAMPLE_RATE",
    "SUFFIXES",
    "AudioError",
    "Pcm",
    "Samples",
    "change_speed",
    "count_seconds",
    "encode_flac",
    "files_in",
    "from_flac",
    "holds_audio",
    "is_clip_flac",
    "stream",
    "stream_array",
    "to_flac",
    "to_pcm",
]
