"""Turn records with named columns into segments, whatever kind of file they come from."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.corpora.parsing import cut_audio
from klaam_pipeline.corpora.parsing.timestamps import parse_seconds, span_id
from klaam_pipeline.corpora.parsing.word_times import WrittenWord, complete_times
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.corpora.splits import canonical_split
from klaam_pipeline.errors import InputError
from klaam_pipeline.segment import AudioRef, Metadata, Origin, Reason, Rejection, Row, RowError, Segment, Word
from klaam_pipeline.text.buckwalter import is_buckwalter_file, to_arabic

logger = logging.getLogger(__name__)

# The column names that are recognised for each field, best first, as `column_key` writes them.
_COLUMN_NAMES = {
    "audio": "audio audiofilepath audiopath audiofile path filepath file filename wav wavfilename "
    "wavpath الملف ملف الصوت",
    "text": "text sentence transcript transcription processedtext normalizedtext rawtranscription "
    "rawtext النص نص",
    "start": "start offset starttime segmentstart begin starts startsec startseconds startms starttimems "
    "offsetms beginms البداية",
    "end": "end endtime segmentend stop ends endsec endseconds endms endtimems النهاية",
    "duration": "duration segmentlength durations durationsec durationseconds durationms المدة",
    "id": "id uttid utteranceid segmentid segid",
    "speaker": "speaker speakerid clientid spk spkid المتحدث",
    "recording": "recording recordingid videoid",
    "split": "split",
    "words": "words",
    "channel": "channel",
    "skip": "skipme",  # NeMo's
}
_OTHER_TRANSCRIPTS = ("groundtruthtext", "written", "aswritten")
_PANDAS_INDEX = re.compile(r"|Unnamed: 0|__index_level_\d+__")
_SURROGATE = re.compile("[\ud800-\udfff]")
_MILLISECONDS = ("ms", "msec", "millis", "milliseconds")  # how a name such as startMs or duration[ms] ends

Record = Mapping[str, Any]
Locator = Callable[[Any], AudioRef]  # finds the audio that a cell names
_BY_NAME = {"a": 1, "b": 2, "l": 1, "r": 2, "left": 1, "right": 2}
_MAX_CHANNELS = 64


@lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """Return a column's name in lower case, without spaces or punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


@cache
def match_columns(names: tuple[str, ...], options: CorpusOptions) -> dict[str, str]:
    """Return the column, among `names`, for each field that has one. An option overrides the known names."""
    name_by_key = {column_key(name): name for name in reversed(names)}  # the first of two equals wins
    columns = {}
    for field, known_names in _COLUMN_NAMES.items():
        chosen = getattr(options, f"{field}_column", None)
        keys = [column_key(chosen)] if chosen else known_names.split()
        found = [name_by_key[key] for key in keys if key in name_by_key]
        if found:
            columns[field] = found[0]
    return columns


def has_audio_and_text(names: Iterable[str], options: CorpusOptions) -> bool:
    """Return whether the columns make a corpus. Where labels are asked for, they may stand for the text."""
    names = tuple(names)
    columns = match_columns(names, options)
    return "audio" in columns and ("text" in columns or options.label_column in names)


def holds_transcripts(name: str) -> bool:
    """Return whether a column is named as one of transcripts."""
    return column_key(name) in (*_COLUMN_NAMES["text"].split(), *_OTHER_TRANSCRIPTS)


def other_cells(record: Record, used: Collection[str]) -> Metadata:
    """Return a record without the `used` columns, and with None for an empty cell."""
    return {name: None if record[name] == "" else record[name] for name in _other_names(tuple(record), used)}


def _other_names(names: tuple[str, ...], used: Collection[str]) -> tuple[str, ...]:
    return tuple(name for name in names if name not in used and not _PANDAS_INDEX.fullmatch(name))


@cache
def _metadata_names(names: tuple[str, ...], options: CorpusOptions, timed: bool) -> tuple[str, ...]:
    """Return the columns that no field takes. A channel may be a broadcaster, and so is kept."""
    unused = ("channel",) if timed else ("channel", "start", "end", "duration", "words")
    columns = match_columns(names, options)
    used = {column for field, column in columns.items() if field not in unused}
    if not column_key(columns.get("recording", "")).startswith("recording"):  # where may select by its name
        used.discard(columns.get("recording", ""))
    return _other_names(names, used)


def require_columns(
    file: Path, names: tuple[str, ...], options: CorpusOptions, *needed: str
) -> dict[str, str]:
    """Return `match_columns`, or raise if a `needed` field or a column that an option names is missing."""
    columns = match_columns(names, options)
    for field in _COLUMN_NAMES:
        is_needed = field in needed and not (field == "text" and options.label_column in names)
        is_required = is_needed or getattr(options, f"{field}_column", None)
        if is_required and field not in columns:
            found = ", ".join(names)[:300]
            if field == "text" and options.label_column and not options.text_column:
                raise InputError(
                    f"{file}: has no column {options.label_column} among {found}; name the column of classes "
                    "with --label_column"
                )
            raise InputError(f"{file}: has no {field} column among {found}; name it with --{field}_column")
    return columns


def read_records(
    source: Source,
    file: Path,
    records: Iterable[tuple[Origin, Record] | Rejection],
    locate: Locator | None = None,
    *,
    ready_cut: bool = False,
) -> Iterator[Row]:
    """Return a segment or a rejection for each record of one file, in its native script.

    Audio that is stored with its record is `ready_cut`: its times only say where it came from, and are
    ignored unless an option names the start column.
    """
    locate = locate or cache(partial(source.audio.at, named_in=file))
    split = source.split_of(file)
    timed = not ready_cut or source.options.start_column is not None
    rows: list[Row] = []
    cells: list[Record] = []  # those of each row that the whole file decides on
    column_names: dict[str, None] = {}  # an ordered set
    for item in records:
        if isinstance(item, Rejection):
            rows.append(item)
            cells.append({})
            continue
        origin, record = item
        column_names |= dict.fromkeys(record)
        rows.append(to_row(source, origin, record, split, locate, timed))
        columns = match_columns(tuple(record), source.options)
        cells.append(
            {field: record[columns[field]] for field in ("id", "start", "channel") if field in columns}
        )
    if column_names:
        columns = require_columns(file, tuple(column_names), source.options)
        if "channel" in columns:
            rows = _with_channels(file, rows, cells)
        rows = _reject_shared_audio(rows, cells, has_starts="start" in columns and timed)
        if "start" in columns and timed and source.needs_audio and not source.options.start_column:
            rows = cut_audio.as_whole_files_if_cut(source, file, rows)
    return in_native_script(source, file, rows)


def _with_channels(file: Path, rows: list[Row], cells: list[Record]) -> list[Row]:
    """Give each segment its channel, unless the column is about broadcasters and not about audio."""
    labels = [_label(row_cells.get("channel")) for row_cells in cells]
    all_labels = set(labels) - {""}
    numbers = {label: channel_number(label, all_labels) for label in all_labels}
    if 2 * sum(bool(numbers[label]) for label in labels if label) <= sum(map(bool, labels)):
        return rows
    if all_labels == {"1"}:
        logger.warning("%s: its channel is 1 throughout, which is taken for the first, or left, one", file)
    updated = []
    for row, label, row_cells in zip(rows, labels, cells, strict=True):
        if label and isinstance(row, Segment):
            row = _in_channel(row, label, numbers[label], keeps_id="id" in row_cells or len(all_labels) == 1)
        updated.append(row)
    return updated


def _label(cell: object) -> str:
    """Return a cell as text. pandas writes 1 as 1.0 in a column that has gaps."""
    return "" if cell is None else str(cell).strip().removesuffix(".0")


def _in_channel(segment: Segment, label: str, channel: int | None, *, keeps_id: bool) -> Row:
    if channel is None:
        return segment.reject(Reason.MALFORMED, f"its channel is {label!r}; give a number, A or B")
    id = segment.id if keeps_id else f"{segment.id}_{channel}"  # both sides of a call may have one span
    return replace(segment, id=id, audio=segment.audio._replace(channel=channel))


def _reject_shared_audio(rows: list[Row], cells: list[Record], *, has_starts: bool) -> list[Row]:
    """Reject a row without a start or an end, if other transcripts show that it is not the whole file."""
    texts_of = defaultdict(set)
    for row in rows:
        if isinstance(row, Segment):
            texts_of[row.audio].add(row.references if row.text else (row.id,))
    advice = "has no start; name that column with --start_column"
    if has_starts:
        advice = "lacks its start or its end; give both"
    checked = []
    for row, row_cells in zip(rows, cells, strict=True):
        is_open = isinstance(row, Segment) and (row.end is None or not _label(row_cells.get("start")))
        if is_open and isinstance(row, Segment) and len(texts_of[row.audio]) > 1:
            row = row.reject(Reason.BAD_TIMES, f"shares its audio with other transcripts and {advice}")
        checked.append(row)
    return checked


def in_native_script(source: Source, file: Path, rows: list[Row]) -> Iterator[Row]:
    """Yield the rows of one file, with their text converted to Arabic script if it is Buckwalter."""
    texts = [row.text for row in rows if isinstance(row, Segment)]
    is_buckwalter = is_buckwalter_file(file, texts, source.options.script)
    for row in rows:
        if is_buckwalter and isinstance(row, Segment):
            words = tuple(replace(word, text=to_arabic(word.text)) for word in row.words)
            row = replace(row, references=tuple(map(to_arabic, row.references)), words=words)
        yield row


def to_row(
    source: Source, origin: Origin, record: Record, split: str, locate: Locator, timed: bool = True
) -> Row:
    """Return the segment that a record describes, or its rejection. A split column overrides `split`."""
    id = ""
    try:
        names = tuple(record)
        columns = match_columns(names, source.options)
        fields = _filled_fields(record, columns)
        id = str(fields.get("id", ""))
        if "skip" in columns and _label(record[columns["skip"]]).lower() not in ("", "0", "false"):
            raise RowError(f"is marked {columns['skip']}; remove that mark to keep it", Reason.FILTERED)
        if "audio" not in columns:
            raise RowError("names no audio; fill it in, or name its column with --audio_column")
        if "audio" not in fields and source.needs_audio:
            raise RowError("names no audio; fill it in", Reason.MISSING_AUDIO)
        named = fields.get("audio", f"line{origin.line}.wav")
        start, end = _times(fields, columns) if timed else (0.0, None)
        if "split" in fields:
            split = _parse_split(fields["split"])
        audio = named if isinstance(named, AudioRef) else locate(str(named))
        words = parse_words(fields.get("words"), start, end) if timed else ()
    except RowError as error:
        return error.at(origin, id)
    kept = _metadata_names(names, source.options, timed)
    metadata = {name: None if record[name] == "" else record[name] for name in kept}
    if timed and isinstance(fields.get("words"), str | int | float):  # a count, and no word times
        metadata[columns["words"]] = record[columns["words"]]
    audio_name = source.name_of(audio)
    recording = str(fields.get("recording", audio_name))
    # A video's clips may each be a file, whose times start at 0.
    names_span = end is not None and column_key(columns.get("recording", "")).startswith("recording")
    return Segment(
        id=id or span_id(recording if names_span else audio_name, start, end),
        origin=origin,
        split=split,
        recording=recording,
        audio=audio,
        start=start,
        end=end,
        references=(str(fields.get("text", "")),),
        speaker=str(fields.get("speaker", "")),
        words=words,
        metadata=metadata,
    )


def _filled_fields(record: Record, columns: Mapping[str, str]) -> Record:
    """Return the value of each field whose cell is not empty."""
    fields = {}
    for field, column in columns.items():
        if field in ("channel", "skip"):  # read apart, since they may hold anything
            continue
        value = _cell_value(field, record[column])
        if value != "":
            fields[field] = value
    return fields


def _cell_value(field: str, value: Any) -> Any:
    """Return a cell's value, stripped, or "" for none. Raise RowError if it cannot serve for the field."""
    if field == "audio" and isinstance(value, dict):  # as datasets writes an Audio column
        value = value.get("path")
    if value is None:
        return ""
    if isinstance(value, str):
        if _SURROGATE.search(value):
            raise RowError(f"its {field} holds half a surrogate pair; mend the \\u escape")
        return value.strip()
    if field != "words" and (isinstance(value, bool) or not isinstance(value, int | float | AudioRef)):
        raise RowError(f"its {field} is {str(value)[:40]}; give text or a number")
    return value


def _parse_split(value: object) -> str:
    split = canonical_split(str(value))
    if split is None:
        raise RowError(f"the split is {value!r}; use train, dev or test")
    return split


def span_of(record: Record, options: CorpusOptions) -> tuple[float, float] | None:
    """Return a record's start and end in seconds, if it has both."""
    columns = match_columns(tuple(record), options)
    times = {field: column for field, column in columns.items() if field in ("start", "end", "duration")}
    try:
        start, end = _times(_filled_fields(record, times), times)
    except RowError:
        return None
    return None if end is None else (start, end)


def stated_seconds(segment: Segment, options: CorpusOptions) -> float | None:
    """Return a segment's length by its times, or if its audio came ready cut by its column of durations."""
    if segment.end is not None:
        return segment.end - segment.start
    column = match_columns(tuple(segment.metadata), options).get("duration", "seconds")
    try:
        seconds = parse_seconds(segment.metadata.get(column)) / units_per_second(column)
    except RowError:
        return None
    return seconds if seconds > 0 else None


def units_per_second(column: str) -> int:
    """Return 1000 for a column of milliseconds, and otherwise 1."""
    return 1000 if column_key(column).endswith(_MILLISECONDS) else 1


def _times(fields: Record, columns: Mapping[str, str]) -> tuple[float, float | None]:
    """Return the start and the end in seconds. An end of None is the end of the recording."""
    times = {}
    for field in ("start", "end", "duration"):
        if field in fields:
            times[field] = parse_seconds(fields[field]) / units_per_second(columns[field])
    # A lost time must not stand for the start or the end of a long recording. But in NeMo's manifests, an
    # offset of null is 0, and a duration of null is the rest of the file.
    allows_null = column_key(columns.get("start", "offset")) == "offset"
    needs_start = "end" in times or ("duration" in times and not allows_null)
    if needs_start and "start" not in times:
        raise RowError("has no start; give one, or no times at all for a whole file")
    if times.keys() == {"start"} and ("end" in columns or ("duration" in columns and not allows_null)):
        raise RowError("has no end; give one, or no times at all for a whole file")
    start = times.get("start", 0.0)
    if "end" not in times and "duration" in times:
        return start, round(start + times["duration"], 6)
    return start, times.get("end")


def parse_words(cell: Any, start: float, end: float | None) -> tuple[Word, ...]:
    """Return word times as Whisper and aligners write them. Any other kind of `words` column is ignored."""
    if not isinstance(cell, list) or not all(isinstance(word, dict) for word in cell):
        return ()
    words = []
    for word in cell:
        text = str(_cell_value("word", word.get("word", word.get("text"))))
        words.append(
            WrittenWord(text, _optional_seconds(word.get("start")), _optional_seconds(word.get("end")))
        )
    return complete_times(words, start, end)


def _optional_seconds(value: object) -> float | None:
    is_missing = value is None or (isinstance(value, float) and math.isnan(value))  # as WhisperX writes it
    return None if is_missing else parse_seconds(value)


def channel_number(label: str, all_labels: Collection[str]) -> int | None:
    """Return the channel, from 1, or None if the label names none. Numbers count from 0 if any is 0."""
    if not label.isdecimal():
        return _BY_NAME.get(label.lower())
    if len(label) > 2 or int(label) > _MAX_CHANNELS:
        return None
    return int(label) + 1 if "0" in all_labels or int(label) == 0 else int(label)
