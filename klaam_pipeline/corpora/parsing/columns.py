"""Rows with named columns, whatever file they come from."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.corpora.parsing.timestamps import parse_seconds, span_id
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.corpora.splits import canonical_split
from klaam_pipeline.errors import InputError
from klaam_pipeline.segment import AudioRef, Origin, Reason, Rejection, Row, RowError, Segment, Word
from klaam_pipeline.text.buckwalter import is_buckwalter_file, to_arabic

# Each field's usual names, best first, in lower case and without spaces or signs.
_USUAL_NAMES = {
    "audio": "audio audiofilepath audiopath audiofile path filepath file filename wav wavfilename "
    "wavpath الملف ملف الصوت",
    "text": "text sentence transcript transcription processedtext normalizedtext rawtranscription النص نص",
    "start": "start offset starttime segmentstart begin starts startsec startseconds startms البداية",
    "end": "end endtime segmentend stop ends endsec endseconds endms النهاية",
    "duration": "duration durations durationsec durationseconds durationms المدة",
    "id": "id uttid utteranceid segmentid segid",
    "speaker": "speaker speakerid clientid spk spkid المتحدث",
    "recording": "recording recordingid",
    "split": "split",
    "words": "words",
}
_SURROGATE = re.compile("[\ud800-\udfff]")

Record = Mapping[str, Any]
Locator = Callable[[Any], AudioRef]


def _bare(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


@cache
def match_columns(names: tuple[str, ...], options: CorpusOptions) -> dict[str, str]:
    """The column, among `names`, of each field that has one."""
    present = {_bare(name): name for name in reversed(names)}
    columns = {}
    for field, usual in _USUAL_NAMES.items():
        chosen = getattr(options, f"{field}_column", None)
        if found := [
            present[name] for name in ([_bare(chosen)] if chosen else usual.split()) if name in present
        ]:
            columns[field] = found[0]
    return columns


def has_audio_and_text(names: Iterable[str], options: CorpusOptions) -> bool:
    return {"audio", "text"} <= match_columns(tuple(names), options).keys()


def require_columns(
    file: Path, names: tuple[str, ...], options: CorpusOptions, *needed: str
) -> dict[str, str]:
    """As `match_columns`, where the `needed` fields and every column that an option names must be there."""
    columns = match_columns(names, options)
    for field in _USUAL_NAMES:
        if field not in columns and (field in needed or getattr(options, f"{field}_column", None)):
            found = ", ".join(names)[:300]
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
    """The rows of one file, in their native script.

    Audio that is stored with its row is `ready_cut`: its times say where it came from, unless an option
    names their columns.
    """
    locate = locate or cache(partial(source.audio.at, named_in=file))
    split, timed = source.split_of(file), not ready_cut or source.options.start_column is not None
    rows: list[Row] = []
    names: dict[str, None] = {}
    for item in records:
        if not isinstance(item, Rejection):
            names |= dict.fromkeys(item[1])
        rows.append(item if isinstance(item, Rejection) else to_row(source, *item, split, locate, timed))
    if names and "start" not in require_columns(file, tuple(names), source.options):
        rows = _without_untimed_spans(rows)
    return in_native_script(source, file, rows)


def _without_untimed_spans(rows: list[Row]) -> list[Row]:
    """Several transcripts of one file with no starts mean that the column of starts was not recognised."""
    texts = defaultdict(set)
    for row in rows:
        if isinstance(row, Segment):
            texts[row.audio].add(row.references)
    message = "shares its audio with other transcripts and has no start; name that column with --start_column"
    return [
        row.reject(Reason.BAD_TIMES, message)
        if isinstance(row, Segment) and len(texts[row.audio]) > 1
        else row
        for row in rows
    ]


def in_native_script(source: Source, file: Path, rows: list[Row]) -> Iterator[Row]:
    texts = [row.references[0] for row in rows if isinstance(row, Segment)]
    converts = is_buckwalter_file(file, texts, source.options.script)
    for row in rows:
        if converts and isinstance(row, Segment):
            words = tuple(replace(word, text=to_arabic(word.text)) for word in row.words)
            row = replace(row, references=tuple(map(to_arabic, row.references)), words=words)
        yield row


def to_row(
    source: Source, origin: Origin, record: Record, split: str, locate: Locator, timed: bool = True
) -> Row:
    id = ""
    try:
        columns = match_columns(tuple(record), source.options)
        fields = {
            field: value for field, name in columns.items() if (value := _value(field, record[name])) != ""
        }
        id = str(fields.get("id", ""))
        if "audio" not in fields:
            raise RowError("names no audio; fill it in, or name its column with --audio_column")
        start, end = _times(fields, columns) if timed else (0.0, None)
        if "split" in fields and not (split := canonical_split(str(fields["split"])) or ""):
            raise RowError(f"the split is {fields['split']!r}; use train, dev or test")
        audio = fields["audio"] if isinstance(fields["audio"], AudioRef) else locate(str(fields["audio"]))
        words = _words(fields.get("words")) if timed else ()
    except RowError as error:
        return error.at(origin, id)
    name = source.name_of(audio)
    recording = str(fields.get("recording", name))
    text, speaker = str(fields.get("text", "")), str(fields.get("speaker", ""))
    id = id or span_id(name if end is None else recording, start, end)
    return Segment(id, origin, split, recording, audio, start, end, (text,), speaker, words)


def _value(field: str, value: Any) -> Any:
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


def _times(fields: Record, columns: Mapping[str, str]) -> tuple[float, float | None]:
    times = {
        field: parse_seconds(fields[field])
        / (1000 if re.search(r"(?<![a-z])ms\W*$", columns[field].lower()) else 1)
        for field in ("start", "end", "duration")
        if field in fields
    }
    # A lost time must not stand for the start or the end of a long recording.
    if "start" not in times and ("end" in times or (times and "start" in columns)):
        raise RowError("has no start; give one, or no times at all for a whole file")
    if times.keys() == {"start"} and ("end" in columns or "duration" in columns):
        raise RowError("has no end; give one, or no times at all for a whole file")
    start = times.get("start", 0.0)
    return start, times.get("end", round(start + times["duration"], 6) if "duration" in times else None)


def _words(written: Any) -> tuple[Word, ...]:
    """Word times as Whisper and aligners write them. A `words` column of any other kind is not ours."""
    if not isinstance(written, list) or not all(
        isinstance(word, dict) and None not in (word.get("start"), word.get("end")) for word in written
    ):
        return ()
    return tuple(
        Word(
            start=parse_seconds(word["start"]),
            end=parse_seconds(word["end"]),
            text=str(_value("word", word.get("word", word.get("text")))),
        )
        for word in written
    )
