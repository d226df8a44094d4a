"""Recordings with a Transcriber file (.trs): turns of speakers, divided by `Sync` marks."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from klaam_pipeline.corpora.parsing.audio_pairs import audio_beside_or_named, read_pairs
from klaam_pipeline.corpora.parsing.cue_files import read_rows
from klaam_pipeline.corpora.parsing.cues import Cue, as_lines
from klaam_pipeline.corpora.parsing.timestamps import parse_seconds
from klaam_pipeline.corpora.parsing.xml_tree import Element, parse_xml
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.segment import Reason, Row, RowError

SUFFIXES = (".trs",)


def find(source: Source) -> list[Path]:
    return source.with_suffix(*SUFFIXES)


def read(source: Source) -> Iterator[Row]:
    find_audio = partial(audio_beside_or_named, read_names=_audio_names)
    read_file = partial(read_rows, read_cues=_read_cues, find_audio=find_audio)
    return read_pairs(source, find(source), read_file, ".trs", find_audio)


def _audio_names(document: Element) -> list[str]:
    return [root.attributes.get("audio_filename", "") for root in document.children]


def _read_cues(file: Path, encoding: str | None) -> list[Cue]:
    document = parse_xml(file, encoding)
    speakers = [speaker.attributes for speaker in document.find_all("Speaker")]
    name_by_id = {speaker.get("id"): speaker.get("name", "") for speaker in speakers}
    cues: list[Cue] = []
    for turn in document.find_all("Turn"):
        speaker_id = turn.attributes.get("speaker", "")
        cues += _read_turn(turn, name_by_id.get(speaker_id) or speaker_id)
    return cues


def _read_turn(turn: Element, speaker: str) -> Iterator[Cue]:
    """Yield a cue for each stretch between two marks that has text. The others are pauses."""
    marks = [turn]
    stretches: list[list[str | Element]] = [[]]
    for part in turn.content:
        if isinstance(part, Element) and part.name == "Sync":
            marks.append(part)
            stretches.append([])
        else:
            stretches[-1].append(part)
    times = [mark.attributes.get("starttime" if mark is turn else "time", "") for mark in marks]
    times.append(turn.attributes.get("endtime", ""))
    for index, (mark, stretch) in enumerate(zip(marks, stretches, strict=True)):
        # An element is a noise, a remark, or the beginning of one speaker's part in an overlap.
        lines = as_lines("".join(part if isinstance(part, str) else " " for part in stretch))
        if not lines:
            continue
        try:
            if sum(isinstance(part, Element) and part.name == "Who" for part in stretch) > 1:
                raise RowError(
                    "has two people who speak at once, so its words have no order", Reason.FILTERED
                )
            start, end = map(parse_seconds, times[index : index + 2])
            yield Cue(line=mark.line, start=start, end=end, lines=lines, speaker=speaker)
        except RowError as error:
            yield Cue(line=mark.line, error=error)
