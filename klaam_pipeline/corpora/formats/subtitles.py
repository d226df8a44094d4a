"""Recordings with an SRT or WebVTT file of the same name."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

from klaam_pipeline.corpora.parsing.audio_pairs import audio_beside, read_pairs, reject_unreadable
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
    """Yield a row for each cue of one file."""
    file_name = source.relative(file)
    split = source.split_of(file, by_name=False)
    try:
        cues = parse_cues(source.read_lines(file))
    except InputError as error:
        yield reject_unreadable(source, file, error)
        return
    if not cues:
        yield Origin(file_name).reject("", Reason.NO_TEXT, "has no cues; check that the download is complete")
    locate = cache(lambda: audio_beside(source, file))
    shown_lines = [cue.lines for cue in cues]
    texts = source.in_native_script(file, [" ".join(lines) for lines in new_lines(shown_lines)])
    for cue, lines, text in zip(cues, shown_lines, texts, strict=True):
        origin = Origin(file_name, cue.line)
        id = ""
        try:
            if cue.times is None:
                raise RowError("has no time line; begin each cue with 00:00:01,000 --> 00:00:02,500")
            start, end = map(parse_seconds, cue.times)
            id = span_id(recording, start, end)
            if lines and not text:
                message = "shows the cue before again; its words are kept there"
                raise RowError(message, Reason.REPEATED_CAPTION)
            yield Segment(
                id=id,
                origin=origin,
                split=split,
                recording=recording,
                audio=locate(),
                start=start,
                end=end,
                references=(text,),
                speaker=cue.speaker,
            )
        except RowError as error:
            yield error.at(origin, id)
