"""CTM: `<recording> <channel> <start> <duration> <word>`, as a corpus or as the word times of another."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from klaam_pipeline.corpora.parsing import stm_ctm
from klaam_pipeline.corpora.parsing.word_times import SILENCES, group_words
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.segment import Origin, Reason, Rejection, Row, RowError, Segment, Word
from klaam_pipeline.text.buckwalter import is_buckwalter_file, to_arabic

SUFFIXES = (".ctm",)
_Track = list[tuple[Origin, Word]]  # the words of one channel of one recording
_WordsByChannel = dict[int | None, list[Word]]


def find(source: Source) -> list[Path]:
    return source.with_suffix(*SUFFIXES)


def read(source: Source) -> Iterator[Row]:
    for file in find(source):
        lines = stm_ctm.read_fields(source, file)
        tracks, rejections = _parse_tracks(source, file, lines)
        yield from rejections
        locate = stm_ctm.locator(source, file, lines)
        split = stm_ctm.split_of(source, file, lines)
        for (recording, label), track in tracks.items():
            try:
                segments = list(group_words(track, split, recording, locate(recording, label)))
            except RowError as error:
                yield from (error.at(origin) for origin, _ in track)
                continue
            for segment in segments:
                yield _reject_if_word_missing(segment, track, rejections)


def with_word_times(source: Source, files: list[Path], rows: Iterable[Row]) -> Iterator[Row]:
    """Yield `rows`, giving each segment without word times the words of the CTM `files` that lie in it."""
    recordings: dict[str, _WordsByChannel] = defaultdict(dict)
    for file in files:
        lines = stm_ctm.read_fields(source, file)
        tracks, rejections = _parse_tracks(source, file, lines)
        yield from rejections
        channels = stm_ctm.channel_numbers(lines)
        for (recording, label), track in tracks.items():
            words = [word for _, word in track if word.text.lower() not in SILENCES]
            recordings[recording][channels[recording, label]] = sorted(words, key=_middle)
    for row in rows:
        if isinstance(row, Segment) and not row.words:
            by_channel = recordings.get(row.recording) or recordings.get(row.audio.path.stem, {})
            row = replace(row, words=_words_inside(row, by_channel))
        yield row


def _words_inside(segment: Segment, by_channel: _WordsByChannel) -> tuple[Word, ...]:
    """Return the words whose middle is in the segment, from its channel or else from the first."""
    words = by_channel.get(segment.audio.channel) or next(iter(by_channel.values()), [])
    first = bisect_left(words, segment.start, key=_middle)
    end = bisect_left(words, segment.end or math.inf, key=_middle)
    return tuple(words[first:end])


def _middle(word: Word) -> float:
    return (word.start + word.end) / 2


def _parse_tracks(
    source: Source, file: Path, lines: stm_ctm.Lines
) -> tuple[dict[tuple[str, str], _Track], list[Rejection]]:
    """Return the words by recording and channel label, and a rejection for each bad line."""
    tracks: dict[tuple[str, str], _Track] = defaultdict(list)
    rejections = []
    words = (fields[4] for _, fields in lines if len(fields) > 4)
    is_buckwalter = is_buckwalter_file(file, words, source.options.script)
    for origin, fields in lines:
        try:
            line = stm_ctm.parse_ctm_line(fields)
            if line.start < 0 or line.duration < 0:
                raise RowError("has a negative time; give a start and a duration", Reason.BAD_TIMES)
        except RowError as error:
            rejections.append(error.at(origin))
            continue
        text = to_arabic(line.word) if is_buckwalter else line.word
        end = round(line.start + line.duration, 6)
        tracks[line.recording, line.channel].append((origin, Word(text, line.start, end)))
    return tracks, rejections


def _reject_if_word_missing(segment: Segment, track: _Track, rejections: list[Rejection]) -> Row:
    """Reject an utterance that lost a word to a bad line, since it would have speech without text."""
    if not rejections:
        return segment
    words = set(segment.words)
    line_numbers = [origin.line for origin, word in track if word in words]
    first_line = min(line_numbers)
    last_line = max(line_numbers)
    for rejection in rejections:
        if first_line < rejection.line < last_line:
            message = f"lacks the word on line {rejection.line}; mend that line"
            return segment.reject(Reason.MALFORMED, message)
    return segment
