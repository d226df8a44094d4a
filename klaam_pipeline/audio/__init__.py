"""Reading audio, from plain files and from inside archives."""

from klaam_pipeline.audio.decode import (
    SAMPLE_RATE,
    SUFFIXES,
    Samples,
    count_seconds,
    files_in,
    from_flac,
    is_clip_flac,
    stream,
    stream_array,
    to_flac,
)
from klaam_pipeline.audio.errors import AudioError

__all__ = [
    "SAMPLE_RATE",
    "SUFFIXES",
    "AudioError",
    "Samples",
    "count_seconds",
    "files_in",
    "from_flac",
    "is_clip_flac",
    "stream",
    "stream_array",
    "to_flac",
]
