"""Parse YouTube's json3 captions, as yt-dlp saves them. An event's number stands for its line."""

from typing import Any

from klaam_pipeline.corpora.parsing.cues import Cue, as_lines, words_from_starts
from klaam_pipeline.corpora.parsing.timestamps import parse_seconds
from klaam_pipeline.errors import InputError
from klaam_pipeline.segment import RowError


def parse_cues(document: Any) -> list[Cue]:
    """Return a cue for each event that has text. The others place a window or break a line."""
    events = document.get("events") if isinstance(document, dict) else None
    if not isinstance(events, list):
        raise InputError("has no list of events; download it again")
    cues = []
    for number, event in enumerate(events, start=1):
        try:
            cues += _parse_event(number, event)
        except RowError as error:
            cues.append(Cue(line=number, error=error))
        except (KeyError, TypeError, AttributeError) as error:
            message = f"is not an event as YouTube writes it ({error!r}); download the file again"
            cues.append(Cue(line=number, error=RowError(message)))
    return cues


def _parse_event(number: int, event: Any) -> list[Cue]:
    pieces = event.get("segs", [])
    lines = as_lines("".join(piece["utf8"] for piece in pieces))
    if not lines:
        return []
    start = _seconds(event["tStartMs"])
    end = round(start + _seconds(event["dDurationMs"]), 6)
    timed_pieces = []
    if any("tOffsetMs" in piece for piece in pieces):
        timed_pieces = [(start + _seconds(piece.get("tOffsetMs", 0)), piece["utf8"]) for piece in pieces]
    return [Cue(line=number, start=start, end=end, lines=lines, words=words_from_starts(timed_pieces, end))]


def _seconds(milliseconds: object) -> float:
    return parse_seconds(milliseconds) / 1000
