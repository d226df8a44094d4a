"""Recordings with an SRT or WebVTT file of the same name."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

from klaam_pipeline.corpora.parsing.audio_pairs import audio_beside, read_pairs, unreadable
from klaam_pipeline.corpora.parsing.srt_vtt import new_lines, parse_cues
from klaam_pipeline.corpora.parsing.timestamps import parse_seconds, span_id
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.errors import InputError
from klaam_pipeline.segment import Origin, Reason, Row, RowError, Segment


def find(source: Source) -> list[Path]:
    return source.with_suffix(".srt", ".vtt")


def read(source: Source) -> Iterator[Row]:
    return read_pairs(source, find(source), read_file, ".srt")


def read_file(source: Source, file: Path, recording: str) -> Iterator[Row]:
    name, split = source.relative(file), source.split_of(file, by_name=False)
    try:
        cues = list(parse_cues(source.read_lines(file)))
    except InputError as error:
        yield unreadable(source, file, error)
        return
    if not cues:
        yield Origin(name).reject("", Reason.NO_TEXT, "has no cues; check that the download is complete")
    locate = cache(lambda: audio_beside(source, file))
    shown = [cue.lines for cue in cues]
    texts = source.in_native_script(file, [" ".join(lines) for lines in new_lines(shown)])
    for cue, lines, text in zip(cues, shown, texts, strict=True):
        origin, id = Origin(name, cue.line), ""
        try:
            if cue.times is None:
                raise RowError("has no time line; begin each cue with 00:00:01,000 --> 00:00:02,500")
            start, end = map(parse_seconds, cue.times)
            id = span_id(recording, start, end)
            if lines and not text:
                raise RowError(
                    "shows the cue before again; its words are kept there", Reason.REPEATED_CAPTION
                )
            yield Segment(id, origin, split, recording, locate(), start, end, (text,), cue.speaker)
        except RowError as error:
            yield error.at(origin, id)
