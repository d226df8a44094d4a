"""Recordings with the JSON or TSV file that Whisper, WhisperX or whisper.cpp wrote for each."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from klaam_pipeline.corpora.parsing.audio_pairs import read_pairs
from klaam_pipeline.corpora.parsing.columns import parse_words
from klaam_pipeline.corpora.parsing.cue_files import read_rows
from klaam_pipeline.corpora.parsing.cues import Cue, as_lines, as_spoken
from klaam_pipeline.corpora.parsing.json_lines import read_document
from klaam_pipeline.corpora.parsing.timestamps import parse_seconds
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.errors import InputError
from klaam_pipeline.files import read_numbered_lines
from klaam_pipeline.segment import Row, RowError

_SEGMENT_LISTS = ("segments", "transcription", "chunks")  # of Whisper, whisper.cpp and transformers
_JSON_START = re.compile(
    r'\s*\{\s*"text"\s*:\s*"[^\n]{30000}|.*?"(segments|transcription|chunks)"\s*:\s*\[', re.S
)
_TSV_HEADER = ["start", "end", "text"]
_MIN_MILLISECONDS = 100  # if no segment spans this many units, the whole numbers of a TSV are seconds


def find(source: Source) -> list[Path]:
    """Return the JSON files, which may have word times, and then the TSV files."""
    documents = [file for file in source.with_suffix(".json") if _is_document(source.peek_lines(file))]
    return documents + [file for file in source.with_suffix(".tsv") if _is_table(source.peek_lines(file))]


def read(source: Source) -> Iterator[Row]:
    return read_pairs(source, find(source), partial(read_rows, read_cues=_read_cues), ".json")


def _is_document(first_lines: list[str]) -> bool:
    """The whole text comes first, and for a long recording it is all that a peek sees."""
    return _JSON_START.match(" ".join(first_lines)) is not None


def _is_table(first_lines: list[str]) -> bool:
    return _is_header(next(filter(str.strip, first_lines), ""))


def _is_header(line: str) -> bool:
    return line.lower().replace('"', "").split() == _TSV_HEADER


def _read_cues(file: Path, encoding: str | None) -> list[Cue]:
    is_table = file.suffix.lower() == ".tsv"
    return as_spoken(_read_table(file, encoding) if is_table else _read_segments(file, encoding))


def _read_segments(file: Path, encoding: str | None) -> list[Cue]:
    """Read a JSON file. A segment's number stands for its line."""
    document = read_document(file, encoding)
    lists = [document.get(key) for key in _SEGMENT_LISTS] if isinstance(document, dict) else []
    segments = next((found for found in lists if isinstance(found, list)), None)
    if segments is None:
        raise InputError("has no list of segments; transcribe the recording again, with timestamps")
    cues = []
    for number, segment in enumerate(segments, start=1):
        try:
            cues.append(_parse_segment(number, segment))
        except RowError as error:
            cues.append(Cue(line=number, error=error))
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            message = f"is not a segment as Whisper writes it ({error!r}); give it start, end and text"
            cues.append(Cue(line=number, error=RowError(message)))
    return cues


def _parse_segment(number: int, segment: Any) -> Cue:
    if "offsets" in segment:
        start, end = (parse_seconds(segment["offsets"][key]) / 1000 for key in ("from", "to"))
    else:
        start, end = map(parse_seconds, segment.get("timestamp") or (segment["start"], segment["end"]))
    return Cue(
        line=number,
        start=start,
        end=end,
        lines=as_lines(segment["text"]),
        speaker=str(segment.get("speaker") or ""),
        words=parse_words(segment.get("words"), start, end),
    )


def _read_table(file: Path, encoding: str | None) -> list[Cue]:
    """Read a TSV file, whose times are whole milliseconds."""
    cues = []
    for number, line in read_numbered_lines(file, encoding=encoding):
        if _is_header(line):
            continue
        start, end, text, *_ = [*line.split("\t", 2), "", ""]
        if start.startswith('"'):  # a spreadsheet quoted every cell, which Whisper does not
            text = text.strip().removeprefix('"').removesuffix('"').replace('""', '"')
        try:
            start_time, end_time = (parse_seconds(time.strip('"')) for time in (start, end))
            cues.append(Cue(line=number, start=start_time, end=end_time, lines=as_lines(text)))
        except RowError as error:
            cues.append(Cue(line=number, error=error))
    are_whole = all(cue.start.is_integer() and cue.end.is_integer() for cue in cues)
    if are_whole and any(cue.end - cue.start >= _MIN_MILLISECONDS for cue in cues):
        return [replace(cue, start=cue.start / 1000, end=cue.end / 1000) for cue in cues]
    return cues
