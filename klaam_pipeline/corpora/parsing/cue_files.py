"""Read a file of cues, and make segments of them."""

import warnings
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from klaam_pipeline.corpora.parsing import srt_vtt, ttml
from klaam_pipeline.corpora.parsing.audio_pairs import AudioFinder, audio_beside, reject_unreadable
from klaam_pipeline.corpora.parsing.columns import in_native_script
from klaam_pipeline.corpora.parsing.cues import Cue, as_lines, as_spoken, words_from_starts
from klaam_pipeline.corpora.parsing.json_lines import read_document
from klaam_pipeline.corpora.parsing.timestamps import parse_seconds, span_id
from klaam_pipeline.corpora.parsing.xml_tree import parse_xml
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.errors import InputError
from klaam_pipeline.files import read_lines
from klaam_pipeline.segment import Origin, Reason, Row, RowError, Segment

# Where a recording has several, the earliest here is read.
SUBTITLE_SUFFIXES = (".srt", ".vtt", ".json3", ".sbv", ".ttml", ".dfxp", ".ass", ".ssa")

CueReader = Callable[[Path, str | None], list[Cue]]  # takes a file and its encoding
_FIELD_COUNT = 10  # pysubs2, like most players, assumes the standard fields


def read_subtitles(file: Path, encoding: str | None) -> list[Cue]:
    """Return the cues of a subtitle file, as they are spoken."""
    suffix = file.suffix.lower()
    if suffix in (".ttml", ".dfxp"):
        cues = ttml.parse_cues(parse_xml(file, encoding))
    elif suffix == ".json3":
        cues = parse_json3_cues(read_document(file, encoding))
    elif suffix in (".ass", ".ssa"):
        cues = parse_ass_cues(read_lines(file, encoding=encoding))
    else:
        cues = srt_vtt.parse_cues(read_lines(file, encoding=encoding))
    return as_spoken(cues)


def read_rows(
    source: Source, file: Path, recording: str, read_cues: CueReader, find_audio: AudioFinder = audio_beside
) -> Iterator[Row]:
    """Yield a row for each cue of one recording's file, or one rejection if the file cannot be read."""
    file_name = source.relative(file)
    try:
        cues = read_cues(file, source.encoding)
    except InputError as error:
        yield reject_unreadable(source, file, error)
        return
    if not cues:
        yield Origin(file_name).reject("", Reason.NO_TEXT, "has no cues; check that the download is complete")
    split = source.split_of(file, by_name=False)
    locate = cache(lambda: find_audio(source, file))
    rows: list[Row] = []
    for cue in cues:
        origin = Origin(file_name, cue.line)
        id = span_id(recording, cue.start, cue.end) if cue.end else ""
        try:
            if cue.error:
                raise cue.error
            segment = Segment(
                id=id,
                origin=origin,
                split=split,
                recording=recording,
                audio=locate(),
                start=cue.start,
                end=cue.end,
                references=(cue.text,),
                speaker=cue.speaker,
                words=cue.words,
            )
            rows.append(segment)
        except RowError as error:
            rows.append(error.at(origin, id))
    yield from in_native_script(source, file, rows)


def parse_ass_cues(lines: list[str]) -> list[Cue]:
    """Return a cue for each line of dialogue. Comments and drawings are not speech."""
    cues = []
    for number, line in enumerate(lines, start=1):
        kind, _, rest = line.strip().partition(":")
        if kind.lower() == "format" and "start" in rest.lower():
            _require_standard_fields(number, [name.strip().lower() for name in rest.split(",")])
        elif kind.lower() == "dialogue":
            cues += _parse_dialogue(number, rest)
    # Editors keep the lines in the order in which they were typed.
    return sorted(cues, key=lambda cue: cue.start)


def _require_standard_fields(number: int, names: list[str]) -> None:
    if len(names) != _FIELD_COUNT or names[1:3] != ["start", "end"] or names[-1] != "text":
        raise InputError(f"{number}: does not list ASS's ten standard fields; save it again with Aegisub")


def _parse_dialogue(number: int, fields: str) -> list[Cue]:
    """Parse one line at a time, since pysubs2 keeps no line numbers and stops at the first bad line."""
    from pysubs2 import SSAFile

    try:
        if fields.count(",") < _FIELD_COUNT - 1:
            raise ValueError("it has too few fields")
        with warnings.catch_warnings(action="ignore"):  # about margins and layers
            (event,) = SSAFile.from_string(f"Dialogue:{fields}", format_="ass")
        if event.is_drawing:
            return []
    except ValueError as error:
        return [Cue(line=number, error=RowError(f"is no line of dialogue ({error}); mend or remove it"))]
    cue = Cue(
        line=number,
        start=event.start / 1000,
        end=event.end / 1000,
        lines=as_lines(event.plaintext),
        speaker=event.name.strip(),
    )
    return [cue]


def parse_json3_cues(document: Any) -> list[Cue]:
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
