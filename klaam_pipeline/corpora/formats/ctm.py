"""CTM: `<recording> <channel> <start> <duration> <word>`, as a corpus or as another's word times."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from klaam_pipeline.corpora.parsing import stm_ctm
from klaam_pipeline.corpora.parsing.timestamps import parse_seconds
from klaam_pipeline.corpora.parsing.word_grouping import SILENCES, group_words
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.segment import Origin, Reason, Rejection, Row, RowError, Segment, Word

_Tracks = dict[tuple[str, str], list[tuple[Origin, Word]]]  # by recording and channel


def find(source: Source) -> list[Path]:
    return source.with_suffix(".ctm")


def read(source: Source) -> Iterator[Row]:
    for file in find(source):
        lines = stm_ctm.read_fields(source, file)
        tracks, rejections = _tracks(source, file, lines)
        yield from rejections
        locate, split = stm_ctm.locator(source, file, lines), stm_ctm.split_of(source, file, lines)
        for (recording, channel), words in tracks.items():
            try:
                segments = list(group_words(words, split, recording, locate(recording, channel)))
            except RowError as error:
                yield from (error.at(origin) for origin, _ in words)
                continue
            yield from (_unless_holed(segment, words, rejections) for segment in segments)


def with_word_times(source: Source, files: list[Path], rows: Iterable[Row]) -> Iterator[Row]:
    """Give each segment the times of the words inside it, where they are as many as its own."""
    timed: dict[str, dict[int | None, list[Word]]] = defaultdict(dict)
    for file in files:
        lines = stm_ctm.read_fields(source, file)
        (tracks, rejections), channels = _tracks(source, file, lines), stm_ctm.channel_numbers(lines)
        yield from rejections
        for (recording, label), words in tracks.items():
            spoken = [word for _, word in words if word.text.lower() not in SILENCES]
            timed[recording][channels[recording, label]] = sorted(spoken, key=_middle)
    for row in rows:
        if isinstance(row, Segment) and not row.words:
            by_channel = timed.get(row.recording) or timed.get(row.audio.path.stem, {})
            spoken = by_channel.get(row.audio.channel) or next(iter(by_channel.values()), [])
            first, last = (
                bisect_left(spoken, time, key=_middle) for time in (row.start, row.end or math.inf)
            )
            row = replace(row, words=tuple(spoken[first:last]))
        yield row


def _middle(word: Word) -> float:
    return (word.start + word.end) / 2


def _tracks(source: Source, file: Path, lines: stm_ctm.Lines) -> tuple[_Tracks, list[Rejection]]:
    tracks: _Tracks = defaultdict(list)
    rejections = []
    texts = source.in_native_script(file, ["".join(fields[4:5]) for _, fields in lines])
    for (origin, fields), text in zip(lines, texts, strict=True):
        try:
            if len(fields) < 5:
                raise RowError(
                    f"has {len(fields)} fields; write <recording> <channel> <start> <duration> <word>"
                )
            start, duration = map(parse_seconds, fields[2:4])
            if min(start, duration) < 0:
                raise RowError("has a negative time; give a start and a duration", Reason.BAD_TIMES)
            spoken = "" if fields[4].lower() in SILENCES else text
            tracks[fields[0], fields[1]].append((origin, Word(spoken, start, round(start + duration, 6))))
        except RowError as error:
            rejections.append(error.at(origin))
    return tracks, rejections


def _unless_holed(segment: Segment, words: list[tuple[Origin, Word]], rejections: list[Rejection]) -> Row:
    """An utterance that lost a word to a bad line would have speech without its text."""
    own = set(segment.words) if rejections else set()
    lines = [origin.line for origin, word in words if word in own] if own else []
    hole = next((r.line for r in rejections if min(lines) < r.line < max(lines)), None)
    return (
        segment.reject(Reason.MALFORMED, f"lacks the word on line {hole}; mend that line")
        if hole
        else segment
    )
