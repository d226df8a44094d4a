"""Reading Kaldi text, JSON lines, STM and CTM, with no audio."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.corpora.formats import stm
from klaam_pipeline.corpora.parsing.columns import match_columns, parse_object
from klaam_pipeline.corpora.parsing.kaldi_files import span_ending
from klaam_pipeline.corpora.parsing.timestamps import parse_seconds, span_id
from klaam_pipeline.corpora.parsing.word_grouping import SILENCES
from klaam_pipeline.errors import InputError
from klaam_pipeline.files import read_lines
from klaam_pipeline.segment import RowError
from klaam_pipeline.text.buckwalter import to_arabic

_NUMBER = r"\d+(?:[.,]\d+)?"
# By content, for files with another name. No transcript begins with a channel and two times.
_LOOKS_LIKE = {
    "jsonl": re.compile(r'\{\s*"'),
    "ctm": re.compile(rf"\S+\s+\w\s+{_NUMBER}\s+\d+[.,]\d+\s+\S+(\s+{_NUMBER})?$"),
    "stm": re.compile(rf"\S+\s+\w\s+\S+\s+{_NUMBER}\s+\d+[.,]\d+(\s|$)"),
}
_SUFFIXES = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".ctm": "ctm", ".stm": "stm"}


@dataclass(frozen=True, slots=True)
class Line:
    id: str
    text: str
    references: tuple[str, ...] = ()  # JSON lines may hold both sides
    corpus: str = ""
    speaker: str = ""
    seconds: float | None = None
    track: tuple[str, str] | None = None  # recording and channel
    start: float = 0.0
    ignored: bool = False  # STM can mark a span as not to be scored


@dataclass(frozen=True)
class Transcripts:
    file: Path
    kind: str  # kaldi, jsonl, stm or ctm, whose lines are single words
    lines: list[Line] = field(default_factory=list)

    @property
    def texts(self) -> list[str]:
        return [text for line in self.lines for text in (line.text, *line.references)]

    def in_arabic_script(self) -> "Transcripts":
        lines = [
            replace(line, text=to_arabic(line.text), references=tuple(map(to_arabic, line.references)))
            for line in self.lines
        ]
        return replace(self, lines=lines)


def read_transcripts(file: Path, *, encoding: str | None = None) -> Transcripts:
    """A bad line stops the scoring, since leaving it out would change the score."""
    rows = [
        (n, line.strip()) for n, line in enumerate(read_lines(file, encoding=encoding), 1) if line.strip()
    ]
    rows = [(number, line) for number, line in rows if not line.startswith(";;")]
    kind = kind_of(file, [line for _, line in rows[:20]])
    parse = {"kaldi": _kaldi_line, "jsonl": _json_line, "stm": _stm_line, "ctm": _ctm_line}[kind]
    lines = []
    first_seen: dict[object, int] = {}
    for number, row in rows:
        try:
            line = parse(row)
        except RowError as error:
            raise InputError(f"{file}:{number}: {error}") from None
        key = (line.id, line.track, line.speaker) if kind == "stm" else line.id
        if kind != "ctm" and first_seen.setdefault(key, number) != number:
            raise InputError(f"{file}:{number}: {line.id} is also on line {first_seen[key]}; remove one")
        lines.append(line)
    return Transcripts(file, kind, list(_with_own_ids(lines)) if kind == "stm" else lines)


def kind_of(file: Path, first_lines: Sequence[str]) -> str:
    by_content = (
        kind for kind, form in _LOOKS_LIKE.items() if first_lines and all(map(form.match, first_lines))
    )
    return _SUFFIXES.get(Path(file.name.lower().removesuffix(".gz")).suffix) or next(by_content, "kaldi")


def _kaldi_line(row: str) -> Line:
    id, *text = row.split(maxsplit=1)
    return _with_span_from_id(Line(id, "".join(text)))


def _json_line(row: str) -> Line:
    record = parse_object(row)
    fields = {name: record[column] for name, column in match_columns(tuple(record), CorpusOptions()).items()}
    id, references = fields.get("id", fields.get("audio")), record.get("references") or []
    text = fields.get("text", "" if references else None)
    if isinstance(id, bool) or not isinstance(id, str | int):
        raise RowError('has no id; write {"id": ..., "text": ...}')
    if not isinstance(references, list) or not all(isinstance(own, str) for own in [text, *references]):
        raise RowError('has no text, or one that is not a string; write {"id": ..., "text": ...}')
    corpus, speaker = (str(value or "") for value in (record.get("corpus"), fields.get("speaker")))
    line = _with_span_from_id(Line(str(id), str(text), tuple(references), corpus, speaker))
    return replace(line, seconds=_json_seconds(record, fields) or line.seconds)


def _json_seconds(record: Any, fields: dict[str, Any]) -> float | None:
    if (given := record.get("seconds") or fields.get("duration")) is not None:
        return parse_seconds(given)
    return (
        parse_seconds(fields["end"]) - parse_seconds(fields.get("start") or 0) if fields.get("end") else None
    )


def _stm_line(row: str) -> Line:
    recording, channel, speaker, start, end, text = stm.parse_fields(row.split())
    id, ignored = span_id(recording, start, end), stm.is_ignored(text)
    return Line(id, text, (), "", speaker, end - start, (recording, channel), start, ignored)


def _ctm_line(row: str) -> Line:
    fields = row.split()
    if len(fields) < 5:
        raise RowError(f"has {len(fields)} fields; write <recording> <channel> <start> <duration> <word>")
    start, seconds = map(parse_seconds, fields[2:4])
    word = "" if fields[4].lower() in SILENCES else fields[4]
    return Line("", word, seconds=seconds, track=(fields[0], fields[1]), start=start)


def _with_span_from_id(line: Line) -> Line:
    """Where the id is `<recording>_<start>_<end>`, with decimals. Whole numbers there may be anything."""
    with suppress(RowError):
        span = span_ending(line.id)
        if "." in line.id.rpartition("_")[2] and span.end and span.end > span.start:
            return replace(line, seconds=span.end - span.start, track=(span.recording, ""), start=span.start)
    return line


def _with_own_ids(lines: list[Line]) -> Iterator[Line]:
    """Two people may speak over the same span."""
    seen = set()
    for line in lines:
        yield (
            replace(line, id=f"{line.id}_{line.track and line.track[1]}_{line.speaker}")
            if line.id in seen
            else line
        )
        seen.add(line.id)
