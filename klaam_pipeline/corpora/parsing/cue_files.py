"""Read a file of cues, and make segments of them."""

from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

from klaam_pipeline.corpora.parsing import ass, json3, srt_vtt, ttml
from klaam_pipeline.corpora.parsing.audio_pairs import AudioFinder, audio_beside, reject_unreadable
from klaam_pipeline.corpora.parsing.columns import in_native_script
from klaam_pipeline.corpora.parsing.cues import Cue, as_spoken
from klaam_pipeline.corpora.parsing.json_lines import read_document
from klaam_pipeline.corpora.parsing.timestamps import span_id
from klaam_pipeline.corpora.parsing.xml_tree import parse_xml
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.errors import InputError
from klaam_pipeline.files import read_lines
from klaam_pipeline.segment import Origin, Reason, Row, RowError, Segment

# Where a recording has several, the earliest here is read.
SUBTITLE_SUFFIXES = (".srt", ".vtt", ".json3", ".sbv", ".ttml", ".dfxp", ".ass", ".ssa")

CueReader = Callable[[Path, str | None], list[Cue]]  # takes a file and its encoding


def read_subtitles(file: Path, encoding: str | None) -> list[Cue]:
    """Return the cues of a subtitle file, as they are spoken."""
    suffix = file.suffix.lower()
    if suffix in (".ttml", ".dfxp"):
        cues = ttml.parse_cues(parse_xml(file, encoding))
    elif suffix == ".json3":
        cues = json3.parse_cues(read_document(file, encoding))
    elif suffix in (".ass", ".ssa"):
        cues = ass.parse_cues(read_lines(file, encoding=encoding))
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
