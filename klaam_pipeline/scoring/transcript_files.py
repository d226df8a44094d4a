"""Read the files that are scored: Kaldi text, JSON lines, STM and CTM. No audio is needed."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.corpora.parsing import kaldi_files, stm_ctm
from klaam_pipeline.corpora.parsing.columns import Record, match_columns
from klaam_pipeline.corpora.parsing.json_lines import parse_object
from klaam_pipeline.corpora.parsing.timestamps import parse_seconds, span_id
from klaam_pipeline.errors import InputError
from klaam_pipeline.files import read_numbered_lines
from klaam_pipeline.segment import RowError
from klaam_pipeline.text.buckwalter import to_arabic

DETECTION_LINES = 20  # how many lines at the top of a file tell its format

_FORMAT_BY_SUFFIX = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".ctm": "ctm", ".stm": "stm"}
_NUMBER = r"\d+(?:[.,]\d+)?"
# For files with another suffix. No Kaldi transcript begins with a channel and two times.
_LINE_PATTERNS = {
    "jsonl": re.compile(r'\{\s*"'),
    "ctm": re.compile(rf"\S+\s+\w\s+{_NUMBER}\s+\d+[.,]\d+\s+\S+(\s+{_NUMBER})?$"),
    "stm": re.compile(rf"\S+\s+\w\s+\S+\s+{_NUMBER}\s+\d+[.,]\d+(\s|$)"),
}


@dataclass(frozen=True, kw_only=True, slots=True)
class Line:
    """One line of a transcript file: an utterance, or in CTM a single word."""

    id: str
    text: str
    references: tuple[str, ...] = ()  # JSON lines may hold the references beside the hypothesis
    corpus: str = ""
    speaker: str = ""
    seconds: float | None = None
    recording: str | None = None  # None where the file gives no times
    channel: str = ""
    start: float = 0.0
    ignored: bool = False  # STM can mark a span as not to be scored

    @property
    def as_references(self) -> tuple[str, ...]:
        """The references that the line gives when its file is used as a reference."""
        return self.references or (self.text,)


@dataclass(frozen=True, kw_only=True)
class Transcripts:
    """The lines of one file."""

    file: Path
    format: str  # kaldi, jsonl, stm or ctm
    lines: list[Line]

    @property
    def texts(self) -> list[str]:
        return [text for line in self.lines for text in (line.text, *line.references)]

    def in_arabic_script(self) -> "Transcripts":
        """Return a copy with every text converted from Buckwalter."""
        lines = [
            replace(line, text=to_arabic(line.text), references=tuple(map(to_arabic, line.references)))
            for line in self.lines
        ]
        return replace(self, lines=lines)


def read_transcripts(file: Path, *, encoding: str | None = None) -> Transcripts:
    """Read a file in any of the four formats. A bad line raises, since skipping it would change the score."""
    numbered_lines = read_numbered_lines(file, encoding=encoding)
    rows = [(number, row) for number, row in numbered_lines if not stm_ctm.is_comment(row)]
    format = detect_format(file, [row for _, row in rows[:DETECTION_LINES]])
    parse = {"kaldi": _kaldi_line, "jsonl": _json_line, "stm": _stm_line, "ctm": _ctm_line}[format]
    lines = []
    first_line_of: dict[object, int] = {}
    for number, row in rows:
        try:
            line = parse(row)
        except RowError as error:
            raise InputError(f"{file}:{number}: {error}") from None
        key = (line.id, line.recording, line.channel, line.speaker) if format == "stm" else line.id
        first_number = first_line_of.setdefault(key, number)
        if format != "ctm" and first_number != number:
            raise InputError(f"{file}:{number}: {line.id} is also on line {first_number}; remove one")
        lines.append(line)
    if format == "stm":
        lines = _with_unique_ids(lines)
    return Transcripts(file=file, format=format, lines=lines)


def detect_format(file: Path, first_lines: Sequence[str]) -> str:
    """Return kaldi, jsonl, stm or ctm, by the file's suffix or else by its first lines."""
    suffix = Path(file.name.lower().removesuffix(".gz")).suffix
    if suffix in _FORMAT_BY_SUFFIX:
        return _FORMAT_BY_SUFFIX[suffix]
    for format, pattern in _LINE_PATTERNS.items():
        if first_lines and all(map(pattern.match, first_lines)):
            return format
    return "kaldi"


def _kaldi_line(row: str) -> Line:
    id, text = kaldi_files.split_line(row)
    return _with_span_from_id(Line(id=id, text=text))


def _json_line(row: str) -> Line:
    record = parse_object(row)
    columns = match_columns(tuple(record), CorpusOptions())
    fields = {field: record[column] for field, column in columns.items()}
    id = fields.get("id", fields.get("audio"))
    if isinstance(id, bool) or not isinstance(id, str | int):
        raise RowError('has no id; write {"id": ..., "text": ...}')
    references = record.get("references") or []
    text = fields.get("text", "" if references else None)
    if not isinstance(references, list) or not all(isinstance(value, str) for value in [text, *references]):
        raise RowError('has no text, or one that is not a string; write {"id": ..., "text": ...}')
    line = Line(
        id=str(id),
        text=str(text),
        references=tuple(references),
        corpus=str(record.get("corpus") or ""),
        speaker=str(fields.get("speaker") or ""),
    )
    line = _with_span_from_id(line)
    return replace(line, seconds=_json_seconds(record, fields) or line.seconds)


def _json_seconds(record: Record, fields: Record) -> float | None:
    duration = record.get("seconds") or fields.get("duration")
    if duration is not None:
        return parse_seconds(duration)
    if fields.get("end"):
        return parse_seconds(fields["end"]) - parse_seconds(fields.get("start") or 0)
    return None


def _stm_line(row: str) -> Line:
    span = stm_ctm.parse_stm_line(row.split())
    return Line(
        id=span_id(span.recording, span.start, span.end),
        text=span.text,
        speaker=span.speaker,
        seconds=span.end - span.start,
        recording=span.recording,
        channel=span.channel,
        start=span.start,
        ignored=span.is_ignored,
    )


def _ctm_line(row: str) -> Line:
    timed_word = stm_ctm.parse_ctm_line(row.split())
    return Line(
        id="",
        text=timed_word.word,
        seconds=timed_word.duration,
        recording=timed_word.recording,
        channel=timed_word.channel,
        start=timed_word.start,
    )


def _with_span_from_id(line: Line) -> Line:
    """Add the times of an id `<recording>_<start>_<end>`. Without decimals, the numbers may not be times."""
    try:
        span = kaldi_files.span_from_id(line.id)
    except RowError:
        return line
    has_decimals = "." in line.id.rpartition("_")[2]
    if has_decimals and span.end and span.end > span.start:
        return replace(line, seconds=span.end - span.start, recording=span.recording, start=span.start)
    return line


def _with_unique_ids(lines: list[Line]) -> list[Line]:
    """Add the channel and speaker to a repeated id, since two people may speak over the same span."""
    seen_ids = set()
    renamed = []
    for line in lines:
        if line.id in seen_ids:
            line = replace(line, id=f"{line.id}_{line.channel}_{line.speaker}")
        seen_ids.add(line.id)
        renamed.append(line)
    return renamed
