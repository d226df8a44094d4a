"""Parse NIST's STM and CTM files, whose lines begin with `<recording> <channel>`."""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from klaam_pipeline.corpora.parsing.columns import channel_number
from klaam_pipeline.corpora.parsing.timestamps import parse_seconds
from klaam_pipeline.corpora.parsing.word_times import SILENCES
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.segment import AudioRef, Origin, RowError

# Such as <o,f0,male>. Buckwalter words begin with < too, but hold no comma.
_STM_LABELS = re.compile(r"<(?:[oO]?|NA|[^<>]*,[^<>]*)>")
_UNKNOWN_SPEAKERS = ("unknown", "<na>", "-")

Lines = list[tuple[Origin, list[str]]]  # each line's fields


class StmLine(NamedTuple):
    """A transcribed span. Times are in seconds."""

    recording: str
    channel: str
    speaker: str
    start: float
    end: float
    text: str

    @property
    def is_ignored(self) -> bool:
        return self.text.lower() == "ignore_time_segment_in_scoring"


class CtmLine(NamedTuple):
    """A timed word. Times are in seconds."""

    recording: str
    channel: str
    start: float
    duration: float
    word: str  # empty for a silence


def is_comment(line: str) -> bool:
    return line.startswith(";;")


def parse_stm_line(fields: list[str]) -> StmLine:
    """Parse `<recording> <channel> <speaker> <start> <end> [<labels>] <text>`, or raise RowError."""
    if len(fields) < 5:
        raise RowError(
            f"has {len(fields)} fields; write <recording> <channel> <speaker> <start> <end> <text>"
        )
    recording, channel, speaker, start, end, *words = fields
    if words and _STM_LABELS.fullmatch(words[0]):
        words = words[1:]
    return StmLine(
        recording=recording,
        channel=channel,
        speaker="" if speaker.lower() in _UNKNOWN_SPEAKERS else speaker,
        start=parse_seconds(start),
        end=parse_seconds(end),
        text=" ".join(words),
    )


def parse_ctm_line(fields: list[str]) -> CtmLine:
    """Parse `<recording> <channel> <start> <duration> <word> [<confidence>]`, or raise RowError."""
    if len(fields) < 5:
        raise RowError(f"has {len(fields)} fields; write <recording> <channel> <start> <duration> <word>")
    recording, channel, start, duration, word = fields[:5]
    return CtmLine(
        recording=recording,
        channel=channel,
        start=parse_seconds(start),
        duration=parse_seconds(duration),
        word="" if word.lower() in SILENCES else word,
    )


def read_fields(source: Source, file: Path) -> Lines:
    """Return the fields of each line that is not a comment."""
    return [(origin, line.split()) for origin, line in source.rows(file) if not is_comment(line)]


def channel_numbers(lines: Lines) -> dict[tuple[str, str], int | None]:
    """Return the channel, from 1, for each recording and channel label. None stands for all channels."""
    labels_of: dict[str, set[str]] = defaultdict(set)
    for _, fields in lines:
        labels_of[fields[0]].update(fields[1:2])
    numbers = {}
    for recording, labels in labels_of.items():
        for label in labels:
            numbers[recording, label] = _channel_number(label, labels)
    return numbers


def _channel_number(label: str, all_labels: set[str]) -> int | None:
    if all_labels in ({"0"}, {"1"}):  # a lone 0 or 1 is how files say "the audio"
        return None
    return channel_number(label, all_labels)


def locator(source: Source, file: Path, lines: Lines) -> Callable[[str, str], AudioRef]:
    """Return a function that finds the audio of a recording and channel label."""
    numbers = channel_numbers(lines)

    @cache
    def locate(recording: str, label: str) -> AudioRef:
        return source.audio.at(recording, file)._replace(channel=numbers[recording, label])

    return locate


def split_of(source: Source, file: Path, lines: Lines) -> str:
    """Return the file's split. Its name does not count if it is the name of one of its recordings."""
    is_named_after_recording = any(fields[0] == file.stem for _, fields in lines)
    return source.split_of(file, by_name=not is_named_after_recording)
