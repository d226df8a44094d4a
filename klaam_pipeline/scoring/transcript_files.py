"""Read the files that are scored: whatever `prepare` reads, sclite's trn, and bare sentences."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.corpora import text_files
from klaam_pipeline.corpora.detection import detect_format, detect_kind
from klaam_pipeline.corpora.parsing import kaldi_files, plain_text, stm_ctm
from klaam_pipeline.corpora.parsing.columns import require_columns
from klaam_pipeline.corpora.parsing.timestamps import span_id
from klaam_pipeline.corpora.registry import read_corpus
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.corpora.splits import canonical_split
from klaam_pipeline.corpora.text_files import id_key, without_direction_marks
from klaam_pipeline.errors import InputError
from klaam_pipeline.files import read_numbered_lines
from klaam_pipeline.run_layout import REJECTED_NAME
from klaam_pipeline.scoring import transcripts
from klaam_pipeline.scoring.transcripts import Line, Transcripts
from klaam_pipeline.segment import DROPPED_COLUMN, Reason, Rejection, RowError, Segment
from klaam_pipeline.text.alternatives import first_alternatives, parse_alternatives

logger = logging.getLogger(__name__)

_ONE_RECORDING_FORMATS = ("textgrid", "elan", "transcriber", "whisper")
_HARMLESS_REJECTIONS = (Reason.NO_TEXT, Reason.FILTERED, Reason.REPEATED_CAPTION)

_Row = TypeVar("_Row")
_NumberedLines = list[tuple[int, Line]]


def read_transcripts(
    file: Path, options: CorpusOptions, *, is_hypothesis: bool = False, split: str | None = None
) -> Transcripts:
    """Read a file or a corpus's folder. A bad line raises, since skipping it would change the score."""
    if not file.exists():
        raise InputError(f"{file}: file not found; check the path")
    source = text_files.open_text(file, options)
    kind = detect_kind(source)
    if options.text_column and kind not in ("jsonl", "table", "corpus"):
        raise InputError(f"{file}: has no columns, so none is called {options.text_column}; leave that out")
    if kind == "corpus":
        return _read_corpus(file, source, split)
    if kind == "timed":
        texts = plain_text.read_text(file, "native", encoding=options.encoding)
        lines = [Line(id=file.stem, text=" ".join(texts))]
        return Transcripts(file=file, kind=kind, lines=lines, is_one_recording=True)
    if kind == "sentences":
        texts = source.read_lines(file)
        if not texts[-1]:  # the final newline begins no line
            texts.pop()
        return _numbered(file, [Line(id="", text=text) for text in texts])
    numbered = (
        _read_records(source, kind, is_hypothesis)
        if kind in ("jsonl", "table")
        else _read_lines(source, kind)
    )
    if numbered and kind != "ctm" and not any(line.id for _, line in numbered):
        return _numbered(file, [line for _, line in numbered])
    lines = [line for _, line in numbered] if kind == "ctm" else _with_unique_ids(file, kind, numbered)
    return Transcripts(file=file, kind=kind, lines=lines)


def _numbered(file: Path, lines: list[Line]) -> Transcripts:
    """Return lines that have no ids, and so are paired by their numbers."""
    lines = [replace(line, id=f"line {number}") for number, line in enumerate(lines, start=1)]
    return Transcripts(file=file, kind="sentences", lines=lines)


def _parse_each(
    file: Path, rows: Iterable[tuple[int, _Row]], parse: Callable[[_Row], Line]
) -> _NumberedLines:
    lines = []
    for number, row in rows:
        try:
            line = parse(row)
        except RowError as error:
            raise InputError(f"{file}:{number}: {error}") from None
        lines.append((number, replace(line, id=id_key(line.id))))
    return lines


def _read_records(source: Source, kind: str, is_hypothesis: bool) -> _NumberedLines:
    records = [(origin.line, record) for origin, record in text_files.read_text_records(source, kind)]
    names = tuple(dict.fromkeys(name for _, record in records for name in record))
    if source.options.text_column:
        require_columns(source.path, names, source.options)
    columns = transcripts.choose_columns(names, source.options, is_hypothesis=is_hypothesis)
    return _parse_each(
        source.path,
        records,
        lambda record: _with_span_from_id(transcripts.to_line(record, columns, is_hypothesis=is_hypothesis)),
    )


def _read_lines(source: Source, kind: str) -> _NumberedLines:
    numbered_lines = read_numbered_lines(source.path, encoding=source.encoding)
    visible_lines = ((number, without_direction_marks(row)) for number, row in numbered_lines)
    rows = [(number, row) for number, row in visible_lines if row and not stm_ctm.is_comment(row)]
    parse = {"kaldi": _kaldi_line, "trn": _trn_line, "stm": _stm_line, "ctm": _ctm_line}[kind]
    lines = _parse_each(source.path, rows, parse)
    if kind == "kaldi" and lines and all(line.id.isalpha() and len(line.id) > 1 for _, line in lines):
        logger.warning(
            "%s: taking the first word of each line, such as %r, for its id", source.path, lines[0][1].id
        )
    return lines


def read_split(file: Path, source: Source, split: str | None) -> tuple[list[Segment], list[str], str]:
    """Return a split's segments, the ids that corrections dropped from it, and the corpus's format.

    By default the split is dev, or the only one.
    """
    format = detect_format(source)
    rows = list(_segments_and_dropped(file, source, format))
    segments = [row for row in rows if isinstance(row, Segment)]
    splits = list(dict.fromkeys(segment.split for segment in segments))
    chosen = (
        splits[0] if len(splits) == 1 and not (split and file.is_dir()) else canonical_split(split or "dev")
    )
    if chosen not in splits:
        raise InputError(
            f"{file}: has no {split or 'dev'} split; give --split with one of {', '.join(splits)}"
        )
    dropped = [row.id for row in rows if isinstance(row, Rejection) and row.split == chosen]
    return [segment for segment in segments if segment.split == chosen], dropped, format


def _read_corpus(file: Path, source: Source, split: str | None) -> Transcripts:
    segments, dropped, format = read_split(file, source, split)
    lines = [
        Line(
            id=id_key(segment.id),
            text=segment.text,
            references=segment.references,
            speaker=segment.speaker,
            seconds=None if segment.end is None else segment.end - segment.start,
            recording=None if segment.end is None else Path(segment.recording).name,
            channel=str(segment.audio.channel or ""),
            start=segment.start,
            metadata=segment.metadata,
        )
        for segment in segments
    ]
    lines += [Line(id=id_key(id), text="", ignored=True, metadata={DROPPED_COLUMN: True}) for id in dropped]
    is_one_recording = file.is_file() and format in _ONE_RECORDING_FORMATS
    return Transcripts(file=file, kind="corpus", lines=lines, is_one_recording=is_one_recording)


def _segments_and_dropped(file: Path, source: Source, format: str) -> Iterator[Segment | Rejection]:
    if format == "arrow" and (file / REJECTED_NAME).is_file():  # a prepared folder
        lines = (file / REJECTED_NAME).read_bytes().splitlines()
        rejections = (Rejection.from_json(json.loads(line)) for line in lines if line)
        yield from (row for row in rejections if row.reason == Reason.DROPPED)
    skipped: list[Rejection] = []
    for row in read_corpus(source, format):
        if isinstance(row, Segment) or row.reason == Reason.DROPPED:
            yield row
        elif row.reason in _HARMLESS_REJECTIONS:
            skipped.append(row)
        else:
            raise InputError(f"{file}: {row}")
    if skipped:
        logger.warning("%s: %d rows are not scored, such as %s", file, len(skipped), skipped[0])


def _kaldi_line(row: str) -> Line:
    id, text = kaldi_files.split_line(row)
    return _with_span_from_id(Line(id=id, text=text))


def _trn_line(row: str) -> Line:
    fields = text_files.TRN_LINE.fullmatch(row)
    if fields is None:
        raise RowError("does not end in an id; write <text> (<id>)")
    return _with_alternatives(_with_span_from_id(Line(id=fields["id"], text=fields["text"])))


def _stm_line(row: str) -> Line:
    span = stm_ctm.parse_stm_line(row.split())
    line = Line(
        id=span_id(span.recording, span.start, span.end),
        text=span.text,
        speaker=span.speaker,
        seconds=span.end - span.start,
        recording=span.recording,
        channel=span.channel,
        start=span.start,
        ignored=span.is_ignored,
    )
    return _with_alternatives(line)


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


def _with_alternatives(line: Line) -> Line:
    choices = parse_alternatives(line.text)
    plain_words = {word for options in choices for option in options for word in option.split()}
    if "/" in plain_words and plain_words & {"{", "}"}:
        raise RowError("has alternatives that are nested or not closed; write { a / b c / @ }")
    return replace(line, text=first_alternatives(line.text), choices=choices) if len(choices) > 1 else line


def _with_span_from_id(line: Line) -> Line:
    """Add the times of an id `<recording>_<start>_<end>`. Without decimals, the numbers may not be times."""
    try:
        span = kaldi_files.span_from_id(line.id)
    except RowError:
        return line
    has_decimals = "." in line.id.rpartition("_")[2]
    if has_decimals and span.end and span.end > span.start:
        seconds = line.seconds or span.end - span.start
        return replace(line, seconds=seconds, recording=span.recording, start=span.start)
    return line


def _with_unique_ids(file: Path, kind: str, numbered: _NumberedLines) -> list[Line]:
    """Refuse a repeated id, unless it is of another corpus, or in STM of another channel or speaker."""
    corpus_counts = Counter(id for id, _ in {(line.id, line.corpus) for _, line in numbered})
    first_line_of: dict[str, int] = {}
    lines: list[Line] = []
    for number, line in numbered:
        id = f"{line.corpus}/{line.id}" if corpus_counts[line.id] > 1 else line.id
        if kind == "stm" and id in first_line_of and line != lines[-1]:
            id = f"{id}_{line.channel}_{line.speaker}"
        if id in first_line_of:
            raise InputError(f"{file}:{number}: {line.id} is also on line {first_line_of[id]}; remove one")
        first_line_of[id] = number
        lines.append(replace(line, id=id))
    return lines
