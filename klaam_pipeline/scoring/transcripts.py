"""The lines of one side of a score, and how a row of JSON or of a table becomes one."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.corpora.parsing.columns import Record, match_columns, units_per_second
from klaam_pipeline.corpora.parsing.timestamps import parse_seconds
from klaam_pipeline.corpora.text_files import HYPOTHESIS_COLUMNS, REFERENCE_COLUMNS, find_column
from klaam_pipeline.segment import Metadata, RowError
from klaam_pipeline.text.alternatives import Choices
from klaam_pipeline.text.buckwalter import to_arabic

_SOURCE_COLUMNS = ("recording", "recording_id", "video_id", "audio", "audio_filepath")
_ID_COLUMNS = ("utt", "utterance", "key", "name", "uid")  # besides those that `prepare` knows


@dataclass(frozen=True, kw_only=True, slots=True)
class Line:
    """One line of a file of transcripts or labels: an utterance, or in CTM a single word."""

    id: str
    text: str
    references: tuple[str, ...] = ()  # JSON lines may hold the references beside the hypothesis
    choices: Choices = ()  # where STM or trn gives alternatives; `text` then has the first of each
    corpus: str = ""
    speaker: str = ""
    seconds: float | None = None
    recording: str | None = None  # None where the file gives no times
    channel: str = ""
    start: float = 0.0
    ignored: bool = False  # STM can mark a span as not to be scored
    probabilities: dict[str, float] | None = field(default=None, hash=False)  # if `text` is a class label
    metadata: Metadata = field(default_factory=dict, hash=False)

    @property
    def source(self) -> str:
        """The recording that it is from, by its times or by a column, or else nothing."""
        return self.recording or str(next(filter(None, map(self.metadata.get, _SOURCE_COLUMNS)), ""))

    @property
    def as_references(self) -> tuple[str, ...]:
        """The references that the line gives when its file is used as a reference."""
        return self.references or (self.text,)

    def in_arabic_script(self) -> "Line":
        return replace(
            self,
            text=to_arabic(self.text),
            references=tuple(map(to_arabic, self.references)),
            choices=tuple(tuple(map(to_arabic, options)) for options in self.choices),
        )


@dataclass(frozen=True, kw_only=True)
class Transcripts:
    """The lines of one file."""

    file: Path
    kind: str  # as `detect_kind` gives it
    lines: list[Line]
    is_one_recording: bool = False  # as subtitles are; its cues need not be those of the other side

    @property
    def texts(self) -> list[str]:
        return [text for line in self.lines for text in (line.text, *line.references)]

    def in_arabic_script(self) -> "Transcripts":
        """Return a copy with every text converted from Buckwalter."""
        return replace(self, lines=[line.in_arabic_script() for line in self.lines])


def choose_columns(names: Sequence[str], options: CorpusOptions, *, is_hypothesis: bool) -> dict[str, str]:
    """Return the column of each field. A system's output often has its reference beside it, as `text`."""
    columns = dict(match_columns(tuple(names), options))
    for_role = find_column(names, HYPOTHESIS_COLUMNS if is_hypothesis else REFERENCE_COLUMNS)
    if for_role and not options.text_column and (is_hypothesis or "text" not in columns):
        columns["text"] = for_role
    if "id" not in columns and "audio" not in columns and (other := find_column(names, _ID_COLUMNS)):
        columns["id"] = other
    return columns


def to_line(record: Record, columns: dict[str, str], *, is_hypothesis: bool) -> Line:
    """Return a record's utterance, or raise RowError. Its id is empty if no column gives one."""
    fields = {field: record.get(column) for field, column in columns.items()}
    references = _references(record)
    text = fields.get("text")
    if text is None and references and not is_hypothesis:
        text = ""
    if not isinstance(text, str):
        column = columns.get("text", "text")
        raise RowError(f'has no {column}, or one that is not a string; write {{"id": ..., "{column}": ...}}')
    times = {
        field: parse_seconds(fields[field]) / units_per_second(columns[field])
        for field in ("start", "end", "duration")
        if fields.get(field) not in (None, "")
    }
    seconds = times.get("duration")
    if record.get("seconds"):
        seconds = parse_seconds(record["seconds"])
    elif seconds is None and "end" in times:
        seconds = times["end"] - times.get("start", 0)
    return Line(
        id=_id_of(fields, times.get("start", 0)),
        text=text,
        references=references,
        corpus=str(record.get("corpus") or ""),
        speaker=str(fields.get("speaker") or ""),
        seconds=seconds,
        metadata=_other_cells(record),
    )


def _other_cells(record: Record) -> Metadata:
    """Return the cells that a score can be grouped by. hypotheses.jsonl has its own under `groups`."""
    groups = record.get("groups")
    cells = {**record, **groups} if isinstance(groups, dict) else record
    return {name: cell for name, cell in cells.items() if name and not isinstance(cell, list | dict)}


def _references(record: Record) -> tuple[str, ...]:
    references = record.get("references") or []
    if not isinstance(references, list) or not all(isinstance(text, str) for text in references):
        raise RowError("its references are not a string for each annotator; give a list of them")
    return tuple(references)


def _id_of(fields: Record, start: float) -> str:
    """Return the id, or else the audio with the start of its span."""
    if not fields.keys() & {"id", "audio"}:
        return ""
    has_id = fields.get("id") not in (None, "")
    name = fields["id"] if has_id else fields.get("audio")
    if isinstance(name, dict):  # as datasets writes an Audio column
        name = name.get("path")
    if isinstance(name, bool) or not isinstance(name, str | int) or name == "":
        raise RowError('has no id; write {"id": ..., "text": ...}')
    return f"{name} at {start:.3f}" if start and not has_id else str(name)
