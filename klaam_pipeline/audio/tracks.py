"""Choose one of a video's audio tracks."""

import re
from collections.abc import Sequence

import av
from av.stream import Disposition

from klaam_pipeline.audio.errors import AudioError

# ISO 639 codes of Arabic and of its larger dialects, with any region.
_ARABIC = re.compile(r"(ar|ara|arb|arz|ary|arq|ars|aeb|afb|acm|apc|apd|arabic)([-_].*)?", re.IGNORECASE)
_CHOOSE = "choose one with --audio_track, counting from 1"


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
        matching = [track for track in tracks if _ARABIC.fullmatch(track.language or "")]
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
