"""Parse files of `<id> <value>` lines, which Kaldi folders and the MGB corpora share."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from klaam_pipeline.corpora.parsing.timestamps import parse_seconds
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.segment import AudioRef, Origin, Reason, Rejection, Row, RowError, Segment

# A letter beside a digit, or parts that are joined as in a name or a path.
_LOOKS_LIKE_ID = re.compile(r"[^\W\d]\d|\d[A-Za-z_]|\w[_/]\w|\w-\d|\w\.[a-z]{3}")
_CHANNELS = {"A": 1, "B": 2} | {str(index): index + 1 for index in range(64)}


@dataclass(frozen=True, slots=True)
class Entry:
    """What follows the id on one line."""

    value: str
    origin: Origin


@dataclass(frozen=True, slots=True)
class Span:
    """A part of a recording, in seconds. An end of None is the end of the recording."""

    recording: str
    start: float
    end: float | None
    channel: int | None = None  # from 1

    def in_audio(self, audio: AudioRef) -> AudioRef:
        """Return the recording's audio with this span's channel, unless wav.scp has chosen one."""
        return audio._replace(channel=audio.channel or self.channel) if self.channel else audio


def split_line(line: str) -> tuple[str, str]:
    """Return the id and the value, which may be empty, of a line that is not blank."""
    id, *value = line.split(maxsplit=1)
    return id, "".join(value)


def looks_like_id(token: str) -> bool:
    """Return whether a token is more like an utterance's id than like a word or a number."""
    return " " not in token and _LOOKS_LIKE_ID.search(token) is not None


def read_entries(source: Source, file: Path | None, rejections: list[Rejection]) -> dict[str, Entry]:
    """Return the entries by id, or none if there is no file. A repeated id is added to `rejections`."""
    entries: dict[str, Entry] = {}
    if file is None:
        return entries
    for origin, line in source.rows(file):
        id, value = split_line(line)
        if id in entries:
            message = f"{id} is also on line {entries[id].origin.line}; give each row a different id"
            rejections.append(origin.reject(id, Reason.DUPLICATE, message))
        else:
            entries[id] = Entry(value, origin)
    return entries


def read_transcripts(source: Source, file: Path, rejections: list[Rejection]) -> dict[str, Entry]:
    """Return `read_entries` for a file of transcripts, in their native script."""
    entries = read_entries(source, file, rejections)
    texts = source.in_native_script(file, [entry.value for entry in entries.values()])
    return {id: Entry(text, entry.origin) for (id, entry), text in zip(entries.items(), texts, strict=True)}


def parse_span(value: str) -> Span:
    """Parse what follows the id on a line of `segments`."""
    fields = value.split()
    if len(fields) not in (3, 4):
        raise RowError(f"has {len(fields) + 1} fields; write <id> <recording> <start> <end> [<channel>]")
    channel = None
    if len(fields) == 4:
        channel = _CHANNELS.get(fields[3].upper())
        if channel is None:
            raise RowError(f"its channel is {fields[3]!r}; give a number, counting from 0 as Kaldi does")
    end = parse_seconds(fields[2])
    # Kaldi writes -1 for the end of the recording.
    return Span(fields[0], parse_seconds(fields[1]), None if end == -1 else end, channel)


def join_spans(
    transcripts: dict[str, list[Entry]],
    spans: dict[str, Entry],
    split: str,
    span_in_id: Callable[[str], Span],
    locate: Callable[[str], AudioRef],
) -> Iterator[Row]:
    """Yield a row for each id's transcripts, with the times from `spans` or else from the id itself."""
    for id, entries in transcripts.items():
        origin = spans.get(id, entries[0]).origin
        try:
            span = parse_span(spans[id].value) if id in spans else span_in_id(id)
            yield Segment(
                id=id,
                origin=origin,
                split=split,
                recording=span.recording,
                audio=span.in_audio(locate(span.recording)),
                start=span.start,
                end=span.end,
                references=tuple(entry.value for entry in entries if entry.value) or ("",),
            )
        except RowError as error:
            yield error.at(origin, id)
    for id, entry in spans.items():
        if id not in transcripts:
            yield entry.origin.reject(id, Reason.NO_TEXT, f"{id} has no transcript; add one")


def span_from_id(id: str) -> Span:
    """Parse `<recording>_<start>_<end>` from the right, since YouTube's names contain _ too."""
    try:
        recording, start, end = id.rsplit("_", 2)
        return Span(recording, parse_seconds(start), parse_seconds(end))
    except ValueError:
        raise RowError(f"{id} is not in segments and does not end in _<start>_<end>; add its times") from None
